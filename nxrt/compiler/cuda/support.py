"""Finds the nodes that the GPU must decline, because a primitive of theirs has no kernel."""

from __future__ import annotations

from collections.abc import Mapping

from nxrt.compiler.claim.declines import NodeKey, key_of
from nxrt.compiler.claim.partition import find_claims
from nxrt.compiler.cuda.caches import updates_cache
from nxrt.compiler.cuda.calls import STAND_INS
from nxrt.graph import Graph, Node
from nxrt.primitives import tensor as t
from nxrt.primitives.blocks import BlockMatMul, Dequantized
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.sub_byte import SubByteValue
from nxrt.primitives.tensor import Tensor, walk

# By exact class: a primitive that is added later is declined until it is listed here.
_PRIMITIVES = {
    *(t.Input, t.Constant, t.Fill, t.Iota, t.View, t.Reshape, t.Map, t.Reduce, t.Take),
    *(t.Assemble, t.Buffered, t.MatMul, t.Conv, t.Scores, t.Attention, t.Result, BlockMatMul),
    *(Dequantized, SubByteValue),
}


def _obstacle(x: Tensor) -> str | None:
    is_known = type(x) is t.Call and (type(x.operation) in STAND_INS or updates_cache(x.operation))
    if type(x) not in _PRIMITIVES and not is_known:
        return "its kernel is written for the CPU alone"
    if isinstance(x, t.Map) and x.op not in OPERATIONS:
        return "its function is compiled for the CPU alone"
    return None


def refusals(graph: Graph) -> dict[NodeKey, str | None]:
    """The reason for each node that lowers but cannot run on the GPU."""
    claims = find_claims(graph, True)
    reasons = {node: _refusal(claims.values, node) for part in claims.partitions for node in part}
    for node in graph.nodes:
        if node.bodies:
            reasons[node] = "it has no CUDA form: ORT runs control flow, and the GPU its bodies"
    return {key_of(node): reason for node, reason in reasons.items()}


def _refusal(values: Mapping[str, Tensor], node: Node) -> str | None:
    results = [values.get(name) for name in node.outputs if name]
    read = [values.get(name) for name in node.reads]
    if any(x is None or (isinstance(x, t.Input) and x not in read) for x in results):
        return "it has no CUDA form until a run supplies its control inputs: make them constant"
    own = walk([x for x in results if x is not None], stop=lambda x: x.origin is not node)
    return next((f"it has no CUDA form: {why}" for x in own if (why := _obstacle(x))), None)
