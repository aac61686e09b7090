"""Marks the nodes that ORT offers but cannot fuse correctly, mostly in older releases."""

from __future__ import annotations

from nxrt.abi.api import ort
from nxrt.graph import Graph, Node

_NAMES_FUSED_NODES_APART = 25
"""Before this release, the fused nodes of two graphs get one name, and the model is refused."""
_PASSES_OUTER_VALUES = 27
"""Before this release, a fused node lacks the inputs that only the bodies in it read."""
_SAVES_OUTER_TYPES = 31
"""Before this release, a value that only bodies read is saved without its type."""


def _release() -> int:
    return int(ort.GetVersionString().split(b".")[1])


def mark_obstacles(graph: Graph) -> None:
    release = _release()
    # That format keeps no graph's name. ORT does not update a body's owner there after fusing.
    may_be_ort_format = graph.is_subgraph and not graph.name
    outer_constants = {name for name, each in graph.constants.items() if each.is_outer}
    for node in graph.nodes:
        outer = set(node.implicit_inputs).difference(node.inputs)
        if graph.is_subgraph and release < _NAMES_FUSED_NODES_APART:
            node.obstacle = f"nodes in a body need ORT 1.{_NAMES_FUSED_NODES_APART} or newer"
        elif may_be_ort_format and not outer_constants.isdisjoint(node.reads):
            node.obstacle = "in ORT's format, a fused node in a body cannot take an outer weight"
        elif release < _PASSES_OUTER_VALUES and not all(name in graph.constants for name in outer):
            node.obstacle = (
                f"a body that reads outer values needs ORT 1.{_PASSES_OUTER_VALUES} or newer"
            )


def mark_unsaveable(graph: Graph, claimed: set[Node]) -> bool:
    """Marks claimed nodes whose result a compiled model could not type. True if any."""
    wordy = [x for x in claimed if any(y and graph.types[y].holds_strings for y in x.outputs)]
    for node in wordy:
        node.obstacle = "an EPContext node can give no strings: nxrt.compile takes labels apart"
    return _mark_untyped(graph, claimed) or bool(wordy)


def _mark_untyped(graph: Graph, claimed: set[Node]) -> bool:
    if _release() >= _SAVES_OUTER_TYPES:
        return False
    left = [node for node in graph.nodes if node not in claimed]
    untyped = {name for node in left for name in node.implicit_inputs}
    untyped.difference_update(graph.outputs, *(node.inputs for node in left))
    # ORT cannot infer the type of an EPContext node's result, so the model would not load.
    culprits = [node for node in claimed if not untyped.isdisjoint(node.outputs)]
    reason = f"compiling a result that only a body reads needs ORT 1.{_SAVES_OUTER_TYPES}"
    for node in culprits:
        node.obstacle = reason
    return bool(culprits)
