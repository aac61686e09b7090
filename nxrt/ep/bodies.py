"""Defers the building of partitions inside the bodies (subgraphs) of If, Loop and Scan nodes.

ORT offers a body, and has our part of it compiled, before it shows the node that owns the body.
If we then claim that node whole, the body's fused nodes are undone and never built.

An op such as SequenceMap is a function, which ORT expands after that. Its bodies are copied then,
and a fused node does not survive the copy. So they are claimed only when they are offered again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from nxrt.abi.backend import Compiled
from nxrt.abi.structs import Struct
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Initializer, Node

WAIT_KEY = "nxrt.bodies_wait"
"""If this config entry is "1", no body is claimed before the main graph has been seen."""
CLAIMED_TOO_SOON = "nxrt has claimed nodes inside the body of a function"
_SEARCHES = "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"
_KERNELS_WITH_BODIES = {
    *(("", name) for name in ("If", "Loop", "Scan")),
    *(("com.microsoft", name) for name in _SEARCHES),
}


class _Deferred:
    """Builds its partition when ORT asks for the state: only if the fused node survives."""

    def __init__(self, compute: int, build: Callable[[], Compiled]) -> None:
        self.compute, self._build = compute, functools.cache(build)

    @property
    def state(self) -> int:
        return self._build().state

    def attach(self, ep: Struct) -> None:
        if attach := getattr(self._build(), "attach", None):
            attach(ep)


def _copied(constant: Initializer) -> Initializer:
    values = constant.share() if constant.share else constant.read().copy()
    share = (lambda: values) if constant.share else None
    return dataclasses.replace(constant, read=lambda: values, share=share)


class Bodies:
    def __init__(self, waits: bool = False) -> None:
        self._waits = waits
        self._fused: dict[str, Graph] = {}
        """The deferred partitions by name. ORT uses that name as the fused node's op type."""

    def must_wait(self, graph: Graph) -> bool:
        """Whether ORT may yet copy this graph. It tells only of the innermost enclosing node."""
        if graph.parent_op is None:
            # Once it has offered the main graph, ORT expands the functions at every depth.
            self._waits = False
        if graph.parent_op is None or graph.parent_op in _KERNELS_WITH_BODIES:
            return self._waits
        if any(node.assigned_to and node.op_type in self._fused for node in graph.all_nodes()):
            raise NxrtError(
                f"{CLAIMED_TOO_SOON}, {graph.parent_op[1]}, that ORT did not show in time. Use "
                f"nxrt.session, or set the session's config entry {WAIT_KEY} to 1"
            )
        return True

    def defer(self, graph: Graph, compute: int, build: Callable[[Graph], Compiled]) -> Compiled:
        for each in graph.all_graphs():
            each.constants = {name: _copied(constant) for name, constant in each.constants.items()}
        name, fused = graph.name, self._fused
        fused[name] = graph
        return _Deferred(compute, lambda: build(fused.pop(name)))

    def restore(self, graph: Graph) -> Graph:
        """The graph with each fused node in its bodies replaced by the original nodes."""
        return _with_bodies(graph, self._fused.get)

    def absorb(self, graph: Graph) -> Graph:
        """`restore` for a claimed graph. The partitions deferred inside it are dropped."""
        return _with_bodies(graph, lambda name: self._fused.pop(name, None))


def _with_bodies(graph: Graph, find: Callable[[str], Graph | None]) -> Graph:
    return dataclasses.replace(graph, nodes=[_restored(node, find) for node in graph.nodes])


def _restored(node: Node, find: Callable[[str], Graph | None]) -> Node:
    bodies = {name: _unfused(body, node, find) for name, body in node.bodies.items()}
    return dataclasses.replace(node, attributes=node.attributes | bodies) if bodies else node


def _unfused(body: Graph, parent: Node, find: Callable[[str], Graph | None]) -> Graph:
    nodes: list[Node] = []
    types, constants = dict(body.types), dict(body.constants)
    for node in body.nodes:
        original = find(node.op_type) if node.assigned_to else None
        if original is None:
            nodes.append(_restored(node, find))
        else:
            nodes += original.nodes
            types.update(item for item in original.types.items() if item[0] not in body.types)
            constants.update(original.constants)
    outer = set(parent.implicit_inputs)
    own = {name: x for name, x in constants.items() if not (x.is_outer and name in outer)}
    return dataclasses.replace(body, nodes=nodes, types=types, constants=own)
