"""The CPU provider of one session: claims nodes, then compiles the partitions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from nxrt import target
from nxrt.abi.backend import Compiled
from nxrt.compiler.arena import Arena
from nxrt.compiler.declines import Declines
from nxrt.compiler.partition import Declined, find_claims
from nxrt.graph import Graph, ValueType
from nxrt.options import Options
from nxrt.runtime import cache
from nxrt.runtime.bodies import Bodies
from nxrt.runtime.partition import Partition, executor_kernels
from nxrt.runtime.planner import Planner
from nxrt.runtime.slots import RunSlots


class Provider:
    def __init__(
        self, options: Options, session_config: Mapping[str, str], log: Callable[[str], None]
    ) -> None:
        self._options, self._log = options, log
        self._target = dataclasses.replace(
            target.host(), rounds_products=options.precision == "bf16"
        )
        self._slots, self._arena = RunSlots(), Arena()
        self._types: dict[tuple[str, str], ValueType] = {}
        """What lowering found out about each partition's inputs, by reading op and name."""
        self._bodies, self._is_in_body = Bodies(), False
        self.keeps_plans = False
        """Set by a profiler before `compile`: each variant is then planned, and keeps its waves."""
        self.refusal = options.refusal
        self._declines = Declines()
        self.declined: list[Declined] = []
        self.partitions: list[Partition] = []

    def claim(self, graph: Graph) -> list[list[int]]:
        graph, self._is_in_body = self._bodies.restore(graph), graph.is_subgraph
        claims = find_claims(graph, self._options.claim == "all", self.refusal)
        self.declined = self._declines.update(graph, claims)
        for each in claims.declined:
            if not each.node.assigned_to:
                self._log(f"nxrt declined {each.node.label}: {each.reason}")
        for node in (node for nodes in claims.partitions for node in nodes):
            self._types.update({(node.label, name): claims.types[name] for name in node.reads})
        positions = {node: position for position, node in enumerate(graph.nodes)}
        return [[positions[node] for node in nodes] for nodes in claims.partitions]

    def compile(self, graphs: Sequence[Graph]) -> list[Compiled]:
        graphs = [self.with_types(self._bodies.absorb(graph)) for graph in graphs]
        self._types.clear()
        if self._is_in_body:
            compute, _ = cache.addresses(executor_kernels(), self._target).values()
            return [self._bodies.defer(graph, compute, self._build) for graph in graphs]
        return [self._build(graph) for graph in graphs]

    def _build(self, graph: Graph) -> Partition:
        planner = Planner(graph, self._target, self._arena, self.keeps_plans)
        first = planner.plan_ahead()
        planner.keep_constants()
        self.partitions.append(Partition(planner, self._slots, first))
        return self.partitions[-1]

    def with_types(self, graph: Graph) -> Graph:
        """ORT often knows less about a value than the nodes that produce it told us."""
        inputs = set(graph.inputs)
        known = {
            name: self._types[node.label, name]
            for node in graph.nodes
            for name in node.reads
            if name in inputs and (node.label, name) in self._types
        }
        return dataclasses.replace(graph, types=graph.types | known)
