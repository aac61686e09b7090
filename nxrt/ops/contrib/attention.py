"""The `com.microsoft` attention ops of encoders and cross attention, and rotary embedding."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops import heads
from nxrt.ops.arguments import decline_given, expect_rank, require_both
from nxrt.ops.casts import widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require

_NEAR_LOWEST = -1e38
"""A penalty below this counts as the lowest float32, with which ORT hides a key."""


def _kept_keys(mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    """The key padding mask as bools, from ones and zeros or from each sequence's end and start."""
    if mask.rank == 1:
        sizes = batch, 2 * batch, 3 * batch + 2
        fits = dim.either(*(dim.equal(mask.size, size) for size in sizes))
        require(fits, "a mask of {} numbers fits no batch of {}", mask.size, batch)
        key, bounds = p.iota(keys, 3, 4), p.cast(mask, DType.int64)
        # Of the longest form, ORT's CPU kernel reads only the ends.
        kept = key < p.along(p.narrow(bounds, 0, 0, batch), 0, 4)
        if assume(dim.either(dim.equal(mask.size, batch), dim.less(2 * batch, mask.size))):
            return kept
        return kept & (key >= p.along(p.narrow(bounds, 0, batch, batch), 0, 4))
    if mask.rank not in (2, 3):
        raise Decline(f"a mask of rank {mask.rank} is not supported")
    if mask.rank == 2:
        return p.unsqueeze(p.broadcast_to(mask, (batch, keys)), [1, 2]) > 0
    return p.unsqueeze(p.with_shape(mask, (batch, queries, keys), "the mask"), [1]) > 0


def _causal_mask(queries: Dim, keys: Dim, past_length: Dim) -> Tensor:
    """In ORT the last query sees every key, even where there are more keys than queries."""
    query = p.iota(queries, 2, 4)
    return (p.iota(keys, 3, 4) <= query + past_length) | p.equal(query, queries - 1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None,
    past_length: Dim, scale: float, unidirectional: int, mask_filter_value: float,
) -> Tensor:  # fmt: skip
    (batch, _, queries, _), keys, wide = q.shape, k.shape[2], q.dtype.compute
    penalty = visible = None
    if mask is not None:
        kept = _kept_keys(mask, batch, queries, keys)
        penalty = p.where(kept, p.full((), 0, wide), mask_filter_value)
    if unidirectional == 1:
        visible = _causal_mask(queries, keys, past_length)
    # ORT hides later keys by the lowest finite logit, so they count if the earlier ones are no
    # higher. That keeps a query of left padding finite.
    may_see_later_keys = bias is not None or (mask is not None and mask_filter_value < _NEAR_LOWEST)
    if visible is not None and may_see_later_keys:
        earlier = p.full((), 0, wide) if penalty is None else penalty
        penalty = p.where(visible, earlier, heads.lowest_finite(wide))
    if bias is not None:
        penalty = widen(bias) if penalty is None else widen(bias) + penalty
    if visible is not None and penalty is not None and may_see_later_keys:
        visible |= buffered(p.reduce("larger", penalty, [-1]), 4) < _NEAR_LOWEST
    return heads.join_heads(
        heads.attend(q, k, v, scale=scale or None, bias=penalty, mask=visible).output
    )


def project(
    x: Tensor, weights: Tensor, bias: Tensor | None, qkv_hidden_sizes: tuple[int, ...]
) -> list[Tensor]:
    """Queries, keys and values, from one product."""
    expect_rank(weights, "weights", 2)
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    if len(sizes) != 3 or min(qkv_hidden_sizes, default=1) < 1:
        raise ShapeError(f"qkv_hidden_sizes must be 3 positive numbers, not {list(sizes)}")
    projected = p.matmul(x, p.with_shape(weights, (x.shape[-1], sum(sizes)), "weights"))
    if bias is not None:
        projected += p.with_shape(bias, projected.shape[-1:], "bias")
    return heads.pieces(projected, sizes)


@op(domain="com.microsoft")
def Attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    decline_given(
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length,
    )
    expect_rank(x, "input", 3)
    parts = project(x, weights, bias, qkv_hidden_sizes)
    q, k, v = (heads.split_heads(part, num_heads, "weights") for part in parts)
    present = None
    if k.shape[3] == v.shape[3]:
        present = p.concatenate([p.unsqueeze(k, [0]), p.unsqueeze(v, [0])], 0)
    if past is not None:
        if present is None:
            raise ShapeError("with a past, keys and values must be equally wide")
        present = heads.append_tokens(past, present, "past")
        k, v = (p.select(present, 0, i) for i in (0, 1))
    if mask_index is not None and mask_index.rank == 2:
        # ORT ignores a mask of one column that would need broadcasting.
        rows, columns = mask_index.shape
        is_whole = dim.both(dim.equal(rows, x.shape[0]), dim.equal(k.shape[2], 1))
        mask_index = p.maximum(mask_index, dim.both(dim.equal(columns, 1), 1 - is_whole))
    details = k.shape[2] - q.shape[2], scale, unidirectional, mask_filter_value
    return _attend(q, k, v, mask_index, attention_bias, *details), present


def _unpacked(x: Tensor, num_heads: int, count: int, name: str) -> list[Tensor]:
    """Splits `[batch, tokens, heads, count, width]` into `count` tensors, each by head."""
    x = p.move_axis(p.with_shape(x, (*x.shape[:2], num_heads, count, x.shape[4]), name), 2, 1)
    return [p.select(x, 3, i) for i in range(count)]


@op(domain="com.microsoft")
def MultiHeadAttention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    decline_given(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require_both(past_key, past_value, "past_key and past_value")
    # Keys and values that come by head are a cache, and have had their bias added.
    is_cached = key is not None and key.rank == 4
    if key is None and value is None and query.rank == 5:
        parts = _unpacked(query, num_heads, 3, "query")
    elif key is not None and value is None and key.rank == 5:
        parts = [heads.split_heads(query, num_heads, "query"), *_unpacked(key, num_heads, 2, "key")]
    elif key is not None and value is not None:
        parts = [heads.split_heads(query, num_heads, "query")]
        for x, name in ((key, "key"), (value, "value")):
            expect_rank(x, name, key.rank)
            parts.append(x if is_cached else heads.split_heads(x, num_heads, name))
    else:
        raise ShapeError("key and value must be given, or be packed in an input of rank 5")
    if bias is not None:
        sizes = [num_heads * part.shape[3] for part in parts]
        biases = heads.pieces(p.with_shape(bias, (sum(sizes),), "bias"), sizes)
        for i in range(1 if is_cached else 3):
            parts[i] += p.reshape(biases[i], (num_heads, 1, parts[i].shape[3]))
    k = heads.append_tokens(past_key, parts[1], "past_key")
    v = heads.append_tokens(past_value, parts[2], "past_value")
    details = k.shape[2] - parts[1].shape[2], scale, unidirectional, mask_filter_value
    return _attend(parts[0], k, v, key_padding_mask, attention_bias, *details), k, v


@op(domain="com.microsoft")
def RotaryEmbedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    decline_given(is_packed_batching=is_packed_batching, scale=scale != 1)
    expect_rank(x, "input", 3, 4)
    expect_rank(cos, "cos_cache", 2)
    by_head, (rows, columns) = x, cos.shape
    if x.rank == 3:
        count = num_heads or dim.maximum(x.shape[2] // dim.maximum(2 * columns, 1), 1)
        by_head = heads.split_heads(x, count, "input")
    batch, _, tokens, width = by_head.shape
    half = (rotary_embedding_dim or width) // 2
    is_wider = dim.both(dim.less(half, columns), dim.equal(columns, width // 2))
    fits = dim.either(dim.equal(columns, half), is_wider, dim.equal(width, 0))
    require(fits, "cos_cache rotates {} channels, not {}", 2 * columns, 2 * half)
    if not assume(dim.equal(columns, half)):
        # ORT reads the rows of a wider table as if they lay end to end at the narrower width.
        cos, sin = (
            p.reshape(p.narrow(p.reshape(t, (t.size,)), 0, 0, rows * half), (rows, half))
            for t in (cos, p.with_shape(sin, cos.shape, "sin_cache"))
        )
    if position_ids.rank < 2:
        require(dim.equal(position_ids.size, 1), "position_ids must be one offset, or a matrix")
        positions = p.reshape(position_ids, ()) + p.iota(tokens)
    else:
        positions = p.with_shape(position_ids, (batch, tokens), "position_ids")
    y = heads.rotate_at(by_head, positions, cos, sin, interleaved == 1)
    return p.with_shape(heads.join_heads(y) if x.rank == 3 else y, x.shape)
