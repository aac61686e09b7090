"""Profitability: leaves to ORT each connected component of claimable nodes that would run slower.

Both sides are in bytes of memory traffic, at typical sizes:

    gain = ORT's overhead per node + intermediates that fusion removes + a share of the products
    loss = tensors on the border that must be copied or re-laid out, or that break a fusion of ORT's
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from nxrt.graph import Graph, Node
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.shape.dim import product, typical

_NODE_BYTES = 8 << 10
"""ORT's overhead for running one node."""
_TERMS_PER_BYTE = 40
"""A product gains about a tenth of its time: a byte's worth for this many multiply-adds."""
_JOINED_BY_ORT = frozenset(
    {
        *("AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
        *("DequantizeLinear", "QLinearConv", "QuantizeLinear"),
    }
)
"""ORT fuses these with their neighbours, or keeps a layout of its own between them."""
_FREE_IN_ORT = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
"""ORT aliases their output to their input, whereas a partition's output is always a copy."""


class Edges:
    def __init__(self, graph: Graph) -> None:
        self.outputs = set(graph.outputs)
        self.producer = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.reads:
                self.readers[name].append(node)

    def neighbours(self, node: Node) -> Iterator[tuple[str, Node]]:
        yield from ((name, self.producer[name]) for name in node.reads if name in self.producer)
        yield from ((name, x) for name in node.outputs if name for x in self.readers[name])

    def components(
        self, nodes: Sequence[Node], through: Container[str] | None = None
    ) -> Iterator[list[Node]]:
        """The connected components of `nodes`, joined by any value or only by those `through`."""
        unseen = set(nodes)
        for first in filter(unseen.__contains__, nodes):
            unseen.remove(first)
            found = [first]
            for node in found:
                for name, other in self.neighbours(node):
                    if other in unseen and (through is None or name in through):
                        unseen.remove(other)
                        found.append(other)
            yield found


def _primitives(node: Node, values: Mapping[str, Tensor]) -> list[Tensor]:
    results = (values[name] for name in filter(None, node.outputs) if name in values)
    return walk(results, stop=lambda x: x.origin is not node)


def _terms(x: Tensor) -> int:
    if isinstance(x, t.Conv):
        return typical(x.size * product(x.inputs[1].shape[1:]))
    return typical(x.size * x.source.shape[-1]) if isinstance(x, t.MatMul) else 0


def _losing_border(nodes: list[Node], edges: Edges, values: Mapping[str, Tensor]) -> Node | None:
    """If a component loses more than it gains, ORT's node at its costliest border."""
    members, gain = set(nodes), (len(nodes) - 1) * _NODE_BYTES
    losses: dict[str, tuple[int, Node]] = {}
    own = {node: _primitives(node, values) for node in nodes}
    convolves = any(isinstance(x, t.Conv) for tensors in own.values() for x in tensors)
    for node, tensors in own.items():
        gain += sum(map(_terms, tensors)) // _TERMS_PER_BYTE
        only_renames = node.op_type in _FREE_IN_ORT
        passes_through = only_renames and edges.producer.get(node.reads[0]) not in members
        for name in filter(None, node.outputs):
            stays = name not in edges.outputs and members.issuperset(edges.readers[name])
            if stays and name in values and not (only_renames or convolves):
                gain += 2 * values[name].typical_bytes
        for name, other in edges.neighbours(node):
            if other in members or name not in values:
                continue
            x = values[name]
            copies = passes_through and name in node.outputs
            if copies or other.op_type in _JOINED_BY_ORT or (convolves and x.rank > 2):
                losses[name] = 2 * x.typical_bytes, other
    if sum(size for size, _ in losses.values()) <= gain:
        return None
    return max(losses.values(), key=lambda pair: pair[0])[1]


def unprofitable_nodes(
    graph: Graph, declined: Container[Node], values: Mapping[str, Tensor]
) -> dict[Node, str]:
    edges, reasons = Edges(graph), {}
    for nodes in edges.components([node for node in graph.nodes if node not in declined]):
        # A forest or an SVM gains more than any border costs.
        if any(x.user_lowering or x.op_type.startswith(("TreeEnsemble", "SVM")) for x in nodes):
            continue
        if (other := _losing_border(nodes, edges, values)) is not None:
            reason = (
                f"it would lose more at its border with ORT's {other.op_type} than it gains: "
                "set claim=all to take it anyway"
            )
            reasons.update(dict.fromkeys(nodes, reason))
    return reasons
