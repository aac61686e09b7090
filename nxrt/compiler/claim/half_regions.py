"""Finds the regions of a float16 graph that no partition's border may cross.

ORT's CPU provider passes float32 from one computing node to the next, so such a value may lie past
float16's range. At a border it would have to be real float16, and could overflow.
"""

from __future__ import annotations

from nxrt.compiler.claim.profitability import Edges
from nxrt.dtypes import DType
from nxrt.graph import Graph, Node

_MOVING = frozenset(
    {
        *("Compress", "Concat", "Dropout", "Expand", "Flatten", "Gather", "GatherElements"),
        *("GatherND", "Identity", "Reshape", "ScatterElements", "ScatterND", "Slice", "Split"),
        *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
"""ORT runs these in float16, unless all their neighbours compute."""
_NOT_COMPUTING = frozenset(
    {"EyeLike", "NonZero", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}
)
_WITHIN_RANGE = frozenset(
    {
        *("Cast", "CastLike", "ConstantOfShape", "Cos", "DequantizeLinear", "Erf", "GRU"),
        *("GroupNormalization", "HardSigmoid", "InstanceNormalization", "LayerNormalization"),
        *("LSTM", "RandomNormal", "RandomUniform", "RMSNormalization", "Sigmoid", "Sign", "Sin"),
        *("SimplifiedLayerNormalization", "Softmax", "Tanh"),
    }
)
"""Their results lose no more than a last digit to float16."""


def _computes(node: Node) -> bool:
    is_special = node.bodies or node.user_lowering or "Sequence" in node.op_type
    return not (is_special or node.op_type in _MOVING or node.op_type in _NOT_COMPUTING)


def half_regions(graph: Graph) -> list[list[Node]]:
    """The groups of nodes that are joined by values which ORT would keep in float32."""
    halves = {name for name, known in graph.types.items() if known.dtype is DType.float16}
    if not halves:
        return []
    edges = Edges(graph)

    def is_in_float32(node: Node) -> bool:
        others = (other for name, other in edges.neighbours(node) if name in halves)
        return _computes(node) or (node.op_type in _MOVING and all(map(_computes, others)))

    pending = set(filter(is_in_float32, graph.nodes))
    unbounded: set[str] = set()
    for node in graph.nodes:
        only_passes_on = node.op_type in _MOVING and unbounded.isdisjoint(node.reads)
        if node in pending and not (only_passes_on or node.op_type in _WITHIN_RANGE):
            unbounded |= halves.intersection(node.outputs)
    regions = []
    for first in graph.nodes:
        if first in pending:
            pending.remove(first)
            region = [first]
            for node in region:
                for name, other in edges.neighbours(node):
                    if name in unbounded and other in pending:
                        pending.remove(other)
                        region.append(other)
            regions.append(region)
    return [region for region in regions if len(region) > 1]
