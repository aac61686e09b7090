"""The provider of one session, for any device: it claims nodes, and the device builds them.

To add a device, write a class that fits `Device`, and list it in `sessions.py`. Its passes go in
`compiler/pipeline.py`, and its source writer extends `compiler/spelling.py`.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from nxrt import custom_ops
from nxrt.abi import backend
from nxrt.abi.backend import Compiled, Export
from nxrt.compiler.claim.declines import Declined
from nxrt.ep import samples, settings
from nxrt.ep.bodies import WAIT_KEY, Bodies
from nxrt.ep.claiming import Claimer
from nxrt.graph import Graph, Node, ValueType
from nxrt.options import Options


class Device(Protocol):
    """What a kind of processor supplies. Each session has one of its own."""

    options: Options

    @property
    def partitions(self) -> Sequence[Compiled]:
        """All that `build` has given."""

    @property
    def export(self) -> Export | None:
        """The compiled model that `build` wrote, if the session asks for one."""

    def warm_up(self, graph: Graph) -> None:
        """Starts, without waiting, on what `build` is likely to need for a graph on offer."""

    def refusals(self, graph: Graph) -> Mapping[Node, str]:
        """The nodes that this device cannot run although they lower, each with the reason."""

    def build(self, graphs: Sequence[Graph], user_ops: custom_ops.Snapshot) -> Sequence[Compiled]:
        """Makes each partition ready to run. `user_ops` is for the graphs of a compiled model."""

    def shared_compute(self) -> int | None:
        """The address of the `Compute` that all partitions share, or None.

        A partition inside a body is then built late, and only if its If, Loop or Scan stays with
        ORT. A device that gives None must refuse those three ops.
        """


class Provider:
    def __init__(
        self, device: Device, session_config: Mapping[str, str], log: Callable[[str], None]
    ) -> None:
        self.device, self._config = device, session_config
        self._name = session_config[backend.NAME_KEY]
        self._exports = settings.exports(session_config) or samples.REHEARSAL_KEY in session_config
        self._types: dict[tuple[str, str], ValueType] = {}
        """The inferred type of each value that a claimed node reads, by node label and name."""
        self._final: set[str] = set()
        """The model's outputs that no node reads outside the partition that computes them."""
        self._bodies, self._is_in_body = Bodies(session_config.get(WAIT_KEY) == "1"), False
        self._user_ops = custom_ops.Snapshot(replaces=device.options.replacements == "use")
        self._claimer = Claimer(self._name, device.options.claim == "all", self._exports, log)
        self.may_warm_up = False
        """Not set for a tool, which may only want to know the claims."""
        self._left_by_model: list[Node] = []
        self.refusal: Callable[[Node], str | None] = device.options.refusal
        if reason := settings.reason_to_claim_nothing(session_config):
            logging.getLogger("nxrt").warning("nxrt leaves this model to ORT. %s", reason)
            self.refusal = lambda node: None if custom_ops.needs_nxrt(node) else reason

    @property
    def partitions(self) -> Sequence[Compiled]:
        return self.device.partitions

    @property
    def export(self) -> Export | None:
        return self.device.export

    @property
    def declined(self) -> list[Declined]:
        return self._claimer.declined(self._left_by_model)

    def claim(self, graph: Graph) -> list[list[int]]:
        """The positions of the nodes in each partition. An EPContext node is one by itself."""
        self._is_in_body = graph.is_subgraph
        free = {node: position for position, node in enumerate(graph.nodes) if not node.assigned_to}
        stored = [[free.pop(node)] for node in list(free) if backend.is_context(node, self._name)]
        if self._exports and (graph.is_subgraph or self.export):
            # ORT writes EPContext nodes for the main graph only, and from one `Compile` only.
            return []
        if self._bodies.must_wait(graph):
            return stored
        is_compiled = stored or self._config[backend.MODEL_COMPATIBILITY_KEY]
        if is_compiled and not (free and self.device.options.claim == "all"):
            if stored:
                self._left_by_model = list(free)
            return stored
        nodes = list(graph.nodes)
        for [position] in stored:
            nodes[position] = dataclasses.replace(nodes[position], assigned_to=self._name)
        return stored + self._claim_source(dataclasses.replace(graph, nodes=nodes))

    def _claim_source(self, graph: Graph) -> list[list[int]]:
        graph = self._user_ops.attach(self._bodies.restore(graph))
        if self.may_warm_up:
            self.may_warm_up = False
            self.device.warm_up(graph)
        refused = self.device.refusals(graph)
        claims = self._claimer.claim(graph, lambda node: self.refusal(node) or refused.get(node))
        self._types = {(node.label, name): claims.types[name] for node, name in claims.entering()}
        self._final = set() if graph.is_subgraph else _final_outputs(graph, claims.partitions)
        positions = {node: position for position, node in enumerate(graph.nodes)}
        return [[positions[node] for node in nodes] for nodes in claims.partitions]

    def compile(self, graphs: Sequence[Graph]) -> Sequence[Compiled]:
        graphs = [self.with_types(self._bodies.absorb(graph)) for graph in graphs]
        is_stored = any(backend.is_context(graph.nodes[0], self._name) for graph in graphs)
        if self._is_in_body and not is_stored and (compute := self.device.shared_compute()):
            return [self._bodies.defer(graph, compute, self._build) for graph in graphs]
        return self.device.build(graphs, self._user_ops)

    def _build(self, graph: Graph) -> Compiled:
        return self.device.build([graph], self._user_ops)[0]

    def with_types(self, graph: Graph) -> Graph:
        """The graph to plan, with the input types that claiming inferred. ORT often knows less."""
        settings.force_float32(graph, self._config)
        inputs = set(graph.inputs)
        known = {
            name: self._types[node.label, name]
            for node in graph.nodes
            for name in node.reads
            if name in inputs and (node.label, name) in self._types
        }
        final = graph.final_outputs or tuple(name for name in graph.outputs if name in self._final)
        graph = dataclasses.replace(graph, types=graph.types | known, final_outputs=final)
        return self._user_ops.attach(graph)


def _final_outputs(graph: Graph, partitions: Sequence[Sequence[Node]]) -> set[str]:
    homes = {node: number for number, nodes in enumerate(partitions) for node in nodes}
    makers = {name: number for node, number in homes.items() for name in node.outputs}
    reads = ((name, homes.get(node)) for node in graph.nodes for name in node.reads)
    return set(graph.outputs) - {name for name, home in reads if home != makers.get(name)}
