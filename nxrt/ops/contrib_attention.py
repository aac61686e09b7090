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
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require


def _kept_keys(mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    """From a mask of ones and zeros, or from where each sequence ends and perhaps starts."""
    if mask.rank == 1:
        key, bounds = p.iota(keys, 3, 4), p.cast(mask, DType.int64)
        if assume(dim.equal(mask.size, batch)):
            return key < p.along(p.with_shape(bounds, (batch,)), 0, 4)
        problem = "a mask of {} numbers for a batch of {} is not supported"
        require(dim.equal(mask.size, 2 * batch), problem, mask.size, batch)
        ends, starts = (p.along(p.narrow(bounds, 0, at, batch), 0, 4) for at in (0, batch))
        return (key < ends) & (key >= starts)
    if mask.rank not in (2, 3):
        raise Decline(f"a mask of rank {mask.rank} is not supported")
    if mask.rank == 2:
        return p.unsqueeze(p.broadcast_to(mask, (batch, keys)), [1, 2]) > 0
    return p.unsqueeze(p.with_shape(mask, (batch, queries, keys), "the mask"), [1]) > 0


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None,
    past_length: Dim, scale: float, unidirectional: int, mask_filter_value: float,
) -> Tensor:  # fmt: skip
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    bias = None if bias is None else widen(bias)
    if mask is not None:
        kept = _kept_keys(mask, batch, queries, keys)
        penalty = p.where(kept, p.full((), 0, q.dtype.compute), mask_filter_value)
        bias = penalty if bias is None else bias + penalty
    # In ORT a lone query sees every key.
    offset = dim.select(dim.equal(queries, 1), keys, past_length)
    visible = heads.visible_keys(queries, keys, offset, None, 0 if unidirectional else None)
    return heads.join_heads(
        heads.attend(q, k, v, scale=scale or None, bias=bias, mask=visible).output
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
        k, v = (p.squeeze(p.narrow(present, 0, i, 1), [0]) for i in (0, 1))
    details = k.shape[2] - q.shape[2], scale, unidirectional, mask_filter_value
    return _attend(q, k, v, mask_index, attention_bias, *details), present


def _unpacked(x: Tensor, num_heads: int, count: int, name: str) -> list[Tensor]:
    """From `[batch, tokens, heads, count, width]`."""
    x = p.move_axis(p.with_shape(x, (*x.shape[:2], num_heads, count, x.shape[4]), name), 2, 1)
    return [p.squeeze(p.narrow(x, 3, i, 1), [3]) for i in range(count)]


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
    by_head, rotated = x, 2 * cos.shape[1]
    if x.rank == 3:
        count = num_heads if rotary_embedding_dim else x.shape[2] // rotated
        by_head = heads.split_heads(x, count, "input")
    wanted = rotary_embedding_dim or by_head.shape[3]
    require(dim.equal(rotated, wanted), "cos_cache rotates {} channels, not {}", rotated, wanted)
    batch, _, tokens, _ = by_head.shape
    if position_ids.rank < 2:
        require(dim.equal(position_ids.size, 1), "position_ids must be one offset, or a matrix")
        positions = p.reshape(position_ids, ()) + p.iota(tokens)
    else:
        positions = p.with_shape(position_ids, (batch, tokens), "position_ids")
    y = heads.rotate_at(by_head, positions, cos, sin, bool(interleaved))
    return p.with_shape(heads.join_heads(y) if x.rank == 3 else y, x.shape)
