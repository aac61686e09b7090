"""The `com.microsoft` attention ops for sequences that are packed without padding.

Queries, keys and values here are `[tokens, heads, width]`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Node
from nxrt.ops import heads
from nxrt.ops.arguments import decline_given, expect_rank, require_both, required
from nxrt.ops.casts import widen
from nxrt.ops.contrib.attention import project
from nxrt.ops.contrib.ragged import Sequences, ragged
from nxrt.ops.normalization import RMSNormalization
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require
from nxrt.target import MAX_HEAD_SIZE

_UNBOUNDED = 2**31 - 1
_OFFSETS = "cumulative_sequence_length"


@dataclass(frozen=True)
class _Pages:
    """Where each sequence's keys lie in a cache, in int64 that is safe to index with."""

    table: Tensor
    size: Dim
    pasts: Tensor


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, *,
    bias: Tensor | None = None, pages: _Pages | None = None, sinks: Tensor | None = None,
    softcap: float = 0.0, before: int = _UNBOUNDED, after: int = _UNBOUNDED,
) -> Tensor:  # fmt: skip
    """`[tokens, heads * width]`. `bias` is `[batch or 1, heads or 1, longest, longest]`."""
    (tokens, query_heads, depth), (count, width), batch = q.shape, v.shape[-2:], sequences.batch
    for size in (depth, width):
        fits = dim.both(dim.less(0, size), dim.at_most(size, MAX_HEAD_SIZE))
        require(fits, f"a head has {{}} channels but must have 1 to {MAX_HEAD_SIZE}", size)
    group = heads.share(query_heads, count, "the query heads")
    scaled = widen(q) * (scale or heads.default_scale(depth, DType.float32))
    rows = p.move_axis(p.reshape(scaled, (tokens, count, group, depth)), 1, 0)
    turned = p.full((1,) * 4, 0, DType.float32) if bias is None else p.move_axis(widen(bias), 2, 3)
    layout = pages or _Pages(p.along(sequences.starts, 0, 2), 1, p.full((batch,), 0, DType.int64))
    sinks = p.full((query_heads,), -math.inf, DType.float32) if sinks is None else sinks
    page_size = pages.size if pages else None
    [y] = p.call(
        calls.RaggedAttention(page_size, bias is not None, max(softcap, 0.0), before, after),
        [rows, k, v, sequences.offsets, layout.pasts, layout.table, sinks, turned],
        [(DType.float32, (count, tokens, group, width))],
    )
    return p.reshape(p.cast(p.move_axis(y, 0, 1), q.dtype), (tokens, query_heads * width))


def _by_head(x: Tensor, count: Dim, name: str) -> Tensor:
    expect_rank(x, name, 2)
    return p.reshape(x, (x.shape[0], count, heads.share(x.shape[1], count, f"the width of {name}")))


def _attend_packed(
    parts: list[Tensor], token_offset: Tensor, offsets: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    q, k, v = parts
    k, v = p.with_shape(k, q.shape, "key"), p.with_shape(v, (*q.shape[:2], v.shape[2]), "value")
    sequences = ragged(offsets, q.shape[0], _OFFSETS)
    expect_rank(token_offset, "token_offset", 2)
    batch, tokens, longest = sequences.batch, sequences.tokens, token_offset.shape[1]
    token_offset = p.with_shape(token_offset, (batch, longest), "token_offset")
    require(dim.at_most(tokens, batch * longest), "token_offset has no room for {} tokens", tokens)
    given = p.narrow(p.reshape(token_offset, (batch * longest,)), 0, 0, tokens)
    places = sequences.places
    agrees = p.equal(p.cast(given, DType.int64), sequences.owners * longest + places)
    faults = p.reduce("add", p.cast(~(agrees & (places < longest)), DType.int64), [0])
    problem = f"token_offset must describe the sequences of {_OFFSETS}, padded on the right"
    checked = p.check(sequences.offsets, p.equal(faults, 0), problem)
    if bias is not None:
        expect_rank(bias, "attention_bias", 4)
        bias = p.with_shape(bias, (*bias.shape[:2], longest, longest), "attention_bias")
        p.broadcast_to(bias, (batch, q.shape[1], longest, longest))
    return _attend(q, k, v, Sequences(checked, batch, tokens), scale, bias=bias)


@op(domain="com.microsoft")
def PackedAttention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    token_offset: Tensor,
    cumulative_sequence_length: Tensor,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0.0,
) -> Tensor:
    expect_rank(x, "input", 2)
    parts = [_by_head(y, num_heads, "weights") for y in project(x, weights, bias, qkv_hidden_sizes)]
    return _attend_packed(parts, token_offset, cumulative_sequence_length, attention_bias, scale)


@op(domain="com.microsoft")
def PackedMultiHeadAttention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    token_offset: Tensor | None = None,
    cumulative_sequence_length: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    # The op has no mask for this to fill.
    mask_filter_value: float = -10000.0,
) -> Tensor:
    require_both(key, value, "key and value")
    if key is None or value is None:
        expect_rank(query, "packed QKV", 4)
        packed = p.with_shape(query, (query.shape[0], num_heads, 3, query.shape[3]), "packed QKV")
        parts = [p.squeeze(x, [2]) for x in heads.pieces(packed, (1, 1, 1), 2)]
    else:
        named = {"query": query, "key": key, "value": value}
        parts = [_by_head(x, num_heads, name) for name, x in named.items()]
    if bias is not None:
        sizes = [num_heads * x.shape[2] for x in parts]
        biases = heads.pieces(p.with_shape(bias, (sum(sizes),), "bias"), sizes)
        parts = [x + p.reshape(b, x.shape[1:]) for x, b in zip(parts, biases, strict=True)]
    offsets = required(token_offset, "token_offset"), required(cumulative_sequence_length, _OFFSETS)
    return _attend_packed(parts, *offsets, attention_bias, scale)


def _checked_pages(
    table: Tensor, past_seqlens: Tensor, cache: Tensor, sequences: Sequences
) -> _Pages:
    expect_rank(table, "block_table", 2)
    (blocks, size), most = cache.shape[:2], table.shape[1]
    require(dim.less(0, size), "the blocks of key_cache cannot be empty")
    table = p.cast(p.with_shape(table, (sequences.batch, most), "block_table"), DType.int64)
    pasts = sequences.per_sequence(past_seqlens, "past_seqlens")
    ends = pasts + sequences.lengths
    fits = (pasts >= 0) & (ends <= dim.minimum(most * size, _UNBOUNDED))
    pasts = p.check(pasts, fits, "past_seqlens is negative, or a sequence outgrows block_table")
    is_spare = p.iota(most) * size >= p.along(ends, 0, 2)
    is_sound = is_spare | ((table >= -1) & (table < blocks))
    table = p.check(table, is_sound, "block_table names a block that the cache does not have")
    return _Pages(buffered(table, 2, 2), size, buffered(pasts, 1, 1))


def _slots(
    mapping: Tensor | None, positions: Tensor, pages: _Pages, cache: Tensor, sequences: Sequences
) -> Tensor:
    """The row of the cache that each token goes to, or a negative number."""
    if mapping is None:
        page = p.apply("divide", positions, pages.size)
        return (p.take(pages.table, [sequences.owners, page]) - page) * pages.size + positions
    slots = p.cast(p.with_shape(mapping, (sequences.tokens,), "slot_mapping"), DType.int64)
    is_sound = (slots >= -1) & (slots < dim.product(cache.shape[:2]))
    return p.check(slots, is_sound, "slot_mapping names a slot that the cache does not have")


def _stored(cache: Tensor, new: Tensor, slots: Tensor, name: str) -> Tensor:
    if cache.dtype is not new.dtype:
        raise Decline(f"a {name} of type {cache.dtype} is not supported")
    p.with_shape(cache, (*cache.shape[:2], *new.shape[1:]), name)
    return p.call(calls.FillSlots(), [cache, new, slots], [(new.dtype, cache.shape)], updates=1)[0]


def _rotated(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, first: int
) -> Tensor:
    fits = dim.at_most(first, x.shape[2]) * (first >= 0)
    require(fits, "rotary_offset {} is outside a head of {} channels", first, x.shape[2])
    kept, rest = heads.pieces(p.unsqueeze(p.move_axis(x, 0, 1), [0]), (first, x.shape[2] - first))
    turned = heads.rotate_at(rest, p.along(positions, 1, 2), cos, sin, interleaved)
    return p.move_axis(p.squeeze(p.concatenate([kept, turned], 3), [0]), 1, 0)


@op(domain="com.microsoft")
def PagedAttention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    cumulative_sequence_length: Tensor | None = None,
    past_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    head_sink: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    # Only hints, for sizing the launches on a GPU.
    attention_metadata: Tensor | None = None,
    *,
    node: Node,
    num_heads: int,
    kv_num_heads: int,
    is_causal: int = 1,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    plain = "", query.dtype.name
    decline_given(
        kv_cache_layout=kv_cache_layout != "SEPARATE", v_head_size=v_head_size,
        k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE",
        k_cache_dtype=k_cache_dtype not in plain, v_cache_dtype=v_cache_dtype not in plain,
        k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    if len(node.outputs) < 3 or not all(node.outputs):
        raise Decline("nxrt never writes to an input: add key_cache_out and value_cache_out")
    if local_window_size == 0:
        raise ShapeError("local_window_size must be positive, or -1 for no window")
    require_both(key, value, "key and value")
    require_both(q_norm_weight, k_norm_weight, "q_norm_weight and k_norm_weight")
    heads.share(num_heads, kv_num_heads, "the query heads")
    if key is None or value is None:
        packed = _by_head(query, num_heads + 2 * kv_num_heads, "packed QKV")
        q, k, v = heads.pieces(packed, (num_heads, kv_num_heads, kv_num_heads), 1)
    else:
        q = _by_head(query, num_heads, "query")
        k, v = (
            p.with_shape(
                _by_head(x, kv_num_heads, name), (q.shape[0], kv_num_heads, q.shape[2]), name
            )
            for x, name in ((key, "key"), (value, "value"))
        )
    keys, values = required(key_cache, "key_cache"), required(value_cache, "value_cache")
    expect_rank(keys, "key_cache", 4)
    p.with_shape(values, keys.shape, "value_cache")
    sequences = ragged(required(cumulative_sequence_length, _OFFSETS), q.shape[0], _OFFSETS)
    given = required(block_table, "block_table"), required(past_seqlens, "past_seqlens")
    pages = _checked_pages(*given, keys, sequences)
    positions = buffered(p.take(pages.pasts, [sequences.owners]) + sequences.places, 1)

    if q_norm_weight is not None and k_norm_weight is not None:
        q, k = (
            RMSNormalization(x, p.with_shape(gain, x.shape[2:], name), epsilon=qk_norm_epsilon)
            for x, gain, name in (
                (q, q_norm_weight, "q_norm_weight"),
                (k, k_norm_weight, "k_norm_weight"),
            )
        )
    if do_rotary:
        tables = required(cos, "cos_cache"), required(sin, "sin_cache"), bool(rotary_interleaved)
        q, k = (_rotated(x, positions, *tables, rotary_offset) for x in (q, k))
    slots = _slots(slot_mapping, positions, pages, keys, sequences)
    keys, values = _stored(keys, k, slots, "key_cache"), _stored(values, v, slots, "value_cache")
    # A sink too low to count still gives zeros to a query whose pages are all unmapped.
    sinks = p.full((num_heads,), float(np.finfo(np.float32).min), DType.float32)
    if head_sink is not None:
        sinks = p.maximum(sinks, widen(p.with_shape(head_sink, (num_heads,), "head_sink")))
    y = _attend(
        q, keys, values, sequences, scale, pages=pages, sinks=sinks, softcap=softcap,
        before=min(local_window_size - 1, _UNBOUNDED) if local_window_size > 0 else _UNBOUNDED,
        after=0 if is_causal else _UNBOUNDED,
    )  # fmt: skip
    return y, keys, values
