"""ONNX's Attention and RotaryEmbedding."""

from __future__ import annotations

import itertools
import math

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops import heads
from nxrt.ops.arguments import expect_rank, require_both
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import broadcast_shapes


def _by_head(x: Tensor, count: int | None, name: str) -> Tensor:
    expect_rank(x, name, 3, 4)
    if x.rank == 4:
        return x
    if not count:
        raise ShapeError(f"{name} has rank 3, so the number of heads must be given")
    return heads.split_heads(x, count, name)


def _covering(mask: Tensor, keys: Dim, version: int) -> Tensor:
    """Fits a mask's last axis to the keys. Missing columns hide keys; version 23 broadcasts 1."""
    expect_rank(mask, "attn_mask", 1, 2, 3, 4)
    length = mask.shape[-1]
    if assume(dim.equal(length, keys)):
        return p.with_shape(mask, (*mask.shape[:-1], keys))
    if version == 23 and assume(dim.equal(length, 1)):
        return p.with_shape(mask, (*mask.shape[:-1], 1))
    if version > 23 and assume(dim.less(keys, length)):
        return p.narrow(mask, -1, 0, keys)
    require(dim.less(length, keys), "attn_mask covers {} keys but there are {}", length, keys)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * (mask.rank - 1) + [(0, keys - length)]
    return p.pad(mask, widths, False if mask.dtype is DType.bool_ else -math.inf)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Broadcasts the batches, and V's heads, as the specification's function body does."""
    batch = q.shape[0]
    masks = mask.shape[0] if mask is not None and mask.rank == 4 else 1
    pairs = (k.shape[0], batch), (v.shape[0], batch), (v.shape[1], k.shape[1])
    is_plain = dim.either(dim.equal(masks, 1), dim.equal(masks, batch))
    if assume(dim.both(is_plain, *itertools.starmap(dim.equal, pairs))):
        return [q, k, v]
    [batch] = broadcast_shapes(*(x.shape[:1] for x in (q, k, v)), (masks,))
    counts = q.shape[1], k.shape[1], k.shape[1]
    return [
        p.broadcast_to(x, (batch, count, *x.shape[2:]))
        for x, count in zip((q, k, v), counts, strict=True)
    ]


def _reach(size: int, name: str) -> int | None:
    if size < -1:
        raise ShapeError(f"{name} must be -1 or more, not {size}")
    return None if size < 0 else size


def _has_ort_kernel(node: Node, query: Tensor, mask: Tensor | None) -> bool:
    """Whether ORT has a kernel for this node. If not, it runs the specification's function body."""
    is_plain_mask = mask is None or mask.dtype in (DType.bool_, query.dtype)
    return node.version < 25 and query.dtype in (DType.float32, DType.float16) and is_plain_mask


@op(since=23)
def Attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_both(past_key, past_value, "past_key and past_value")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise ShapeError("nonpad_kv_seqlen cannot be given with past_key")
    stage = qk_matmul_output_mode if any(node.outputs[3:]) else 0
    if stage not in range(4):
        raise ShapeError(f"qk_matmul_output_mode must be 0 to 3, not {stage}")
    if not query.rank == key.rank == value.rank:
        raise ShapeError("Q, K and V must have the same rank")
    q = _by_head(query, q_num_heads, "Q")
    k = heads.append_tokens(past_key, _by_head(key, kv_num_heads, "K"), "past_key")
    v = heads.append_tokens(past_value, _by_head(value, kv_num_heads, "V"), "past_value")
    queries, keys = q.shape[2], k.shape[2]

    bias = mask = unpadded = None
    if attn_mask is not None and attn_mask.dtype is DType.bool_:
        mask = _covering(attn_mask, keys, node.version)
    elif attn_mask is not None:
        bias = _covering(p.cast(attn_mask, query.dtype.compute), keys, node.version)
    past, hiding_bias = 0 if past_key is None else past_key.shape[2], -math.inf
    offset: Tensor | Dim = past
    if _has_ort_kernel(node, query, attn_mask):
        # ORT's kernel applies no causal mask to a single query that follows a past.
        offset = dim.select(dim.both(dim.equal(queries, 1), dim.less(0, past)), keys, past)
        hiding_bias = heads.lowest_finite(query.dtype)
        scale = None if scale is None or math.isnan(scale) else scale
        operands = [q, k, v]
    else:
        operands, softcap = _broadcast(q, k, v, attn_mask), abs(softcap)
    if nonpad_kv_seqlen is not None:
        lengths = p.broadcast_to(nonpad_kv_seqlen, operands[0].shape[:1])
        offset, unpadded = lengths - queries, p.iota(keys, 3, 4) < p.along(lengths, 0, 4)
    before = _reach(left_window_size, "left_window_size")
    after = 0 if is_causal == 1 else _reach(right_window_size, "right_window_size")
    result = heads.attend(
        *operands,
        scale=scale,
        softcap=softcap,
        bias=bias,
        mask=heads.all_of(mask, unpadded, heads.visible_keys(queries, keys, offset, before, after)),
        may_be_empty=any(x is not None for x in (attn_mask, unpadded, before)),
        hiding_bias=hiding_bias,
        precision=DType.float64 if softmax_precision == DType.float64.value else None,
    )
    # Like ONNX's reference, mode 0 shows the scores before any cap.
    stages = result.scaled, result.capped, result.masked, result.weights
    y = heads.join_heads(result.output) if query.rank == 3 else result.output
    return y, k, v, stages[stage]


@op(since=23)
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    by_head = _by_head(x, num_heads, "X")
    rotated = rotary_embedding_dim or by_head.shape[3]
    expect_rank(cos, "cos_cache", 3 if position_ids is None else 2)
    cos = p.with_shape(cos, (*cos.shape[:-1], rotated // 2), "cos_cache")
    if position_ids is None:
        y = heads.rotate(by_head, cos, sin, interleaved == 1)
    else:
        y = heads.rotate_at(by_head, position_ids, cos, sin, interleaved == 1)
    return p.with_shape(heads.join_heads(y) if x.rank == 3 else y, x.shape)
