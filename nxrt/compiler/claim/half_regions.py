"""Finds the regions of a float16 graph that must not be split between nxrt and ORT.

ORT's CPU provider keeps float16 values in float32 between nodes that compute, so a model may rely
on values past float16's range. On a partition's border they would be rounded, and overflow.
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
"""Data movement. ORT runs it in float16, unless all its neighbours compute in float32."""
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
"""Rounding their results to float16 cannot overflow, so a border may follow them."""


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

    widened = dict.fromkeys(filter(is_in_float32, graph.nodes))
    unbounded: set[str] = set()
    for node in widened:
        only_passes_on = node.op_type in _MOVING and unbounded.isdisjoint(node.reads)
        if not (only_passes_on or node.op_type in _WITHIN_RANGE):
            unbounded |= halves.intersection(node.outputs)
    return [region for region in edges.components([*widened], unbounded) if len(region) > 1]
