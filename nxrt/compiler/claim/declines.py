"""What claiming decides, and a memory of it across all the graphs that ORT offers to a session."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from nxrt.graph import Graph, Node, ValueType

if TYPE_CHECKING:
    from nxrt.primitives.tensor import Tensor

NodeKey = tuple[str, str, tuple[str | None, ...]]


class Declined(NamedTuple):
    node: Node
    reason: str


@dataclass
class Claims:
    partitions: list[list[Node]]
    declined: list[Declined]
    types: dict[str, ValueType]
    """What we know of each value that enters a partition: often more than the model declares."""
    values: dict[str, Tensor] = field(default_factory=dict)
    """The primitives of each value, for a device that cannot run them all. Never cached."""

    def entering(self) -> Iterator[tuple[Node, str]]:
        """Each claimed node with each value that it reads from outside its partition."""
        for nodes in self.partitions:
            made = {name for node in nodes for name in node.outputs}
            yield from ((node, name) for node in nodes for name in node.reads if name not in made)


def key_of(node: Node) -> NodeKey:
    """Identifies a node across offers, in each of which it is a new object."""
    return node.op_type, node.name, node.outputs


class Declines:
    """ORT offers bodies before their parent, and all of them again after inlining functions."""

    def __init__(self) -> None:
        self._reasons: dict[NodeKey, str] = {}

    def has(self, node: Node) -> bool:
        return key_of(node) in self._reasons

    def update(self, graph: Graph, claims: Claims) -> list[Declined]:
        """Records the reasons in `claims`. Gives each node now left to ORT, in bodies too."""
        for each in claims.declined:
            if not each.node.assigned_to:
                self._reasons[key_of(each.node)] = each.reason
        return list(self._left(graph, {node for nodes in claims.partitions for node in nodes}))

    def _left(self, graph: Graph, claimed: set[Node]) -> Iterator[Declined]:
        for node in graph.nodes:
            if node not in claimed and key_of(node) in self._reasons:
                yield Declined(node, self._reasons[key_of(node)])
                for value in node.attributes.values():
                    if isinstance(value, Graph):
                        yield from self._left(value, claimed)
