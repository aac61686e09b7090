"""GroupQueryAttention: a decoder's attention, over a cache that may be updated in place."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops import heads
from nxrt.ops.arguments import decline_given, expect_rank, require_both, required, size_of
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require

_ROWS_PER_ITEM = 256


def extend_cache(past: Tensor, new: Tensor, starts: Tensor, ends: Tensor, used: Dim) -> Tensor:
    """A cache with room for `used` rows: `past` up to `starts`, `new` up to `ends`, then zeros.

    The bounds hold one int64 for each batch entry, which the caller has checked. A `past` that
    has room already keeps its rows from `used` on, and is not copied if a run binds it and the
    result to one buffer.
    """
    batch, count, held, width = past.shape
    grows = assume(dim.less(held, used))
    tokens = p.move_axis(new, 1, 2)
    [present] = p.call(
        "cache:extend",
        [past, tokens, starts, ends] if grows else [past, tokens, tokens, starts, ends],
        [(past.dtype, (batch, count, used, width) if grows else past.shape)],
        [count, held, new.shape[2], used, width],
        items=batch * count * dim.ceil_divide(used, _ROWS_PER_ITEM),
        cycles=dim.minimum(used if grows else new.shape[2], _ROWS_PER_ITEM) * width // 2,
        options={"grows": grows, "block": _ROWS_PER_ITEM, "lanes": 32 // past.dtype.itemsize},
        updates=int(not grows),
    )
    return present


def _split_inputs(
    query: Tensor, key: Tensor | None, value: Tensor | None, query_heads: int, key_heads: int
) -> list[Tensor]:
    if key is None and value is None:
        packed = heads.split_heads(query, query_heads + 2 * key_heads, "query")
        return heads.pieces(packed, (query_heads, key_heads, key_heads), axis=1)
    if key is None or value is None:
        raise ShapeError("key and value must be given together")
    q, k = heads.split_heads(query, query_heads, "query"), heads.split_heads(key, key_heads, "key")
    # A layer that shares another's cache brings no keys of its own.
    shape = (
        q.shape[0],
        key_heads,
        q.shape[2] if assume(dim.equal(k.shape[2], q.shape[2])) else 0,
        q.shape[3],
    )
    v = heads.split_heads(value, key_heads, "value")
    return [q, p.with_shape(k, shape, "key"), p.with_shape(v, shape, "value")]


def _cache(past: Tensor | None, new: Tensor, name: str) -> Tensor:
    if past is None:
        return p.narrow(p.full(new.shape, 0, new.dtype), 2, 0, 0)
    if past.dtype is not new.dtype:
        raise Decline(f"a {name} of type {past.dtype} is not supported")
    expect_rank(past, name, 4)
    p.with_shape(past, (*new.shape[:2], past.shape[2], new.shape[3]), name)
    # In its own terms, so that the copy to the present is seen to move nothing.
    return past


def _token_range(
    seqlens_k: Tensor, query_seqlens: Tensor | None, batch: Dim, tokens: Dim, total: Dim
) -> tuple[Tensor, Tensor]:
    """For each batch entry, the position of its first query and the end of its sequence."""
    require(dim.equal(seqlens_k.size, batch), "seqlens_k must hold {} numbers", batch)
    ends = p.cast(p.reshape(seqlens_k, (batch,)), DType.int64) + 1
    problem = "seqlens_k must be at least 0 and less than total_sequence_length"
    ends = p.check(ends, (ends > 0) & (ends <= total), problem)
    counts = p.minimum(ends, tokens)
    if query_seqlens is not None:
        given = p.cast(p.with_shape(query_seqlens, (batch,), "query_seqlens"), DType.int64)
        counts = p.check(given, (given >= 0) & (given <= counts), "query_seqlens is out of range")
    return ends - counts, ends


def _positions(
    position_ids: Tensor | None, starts: Tensor, ends: Tensor, tokens: Dim, is_prompt: Dim
) -> Tensor:
    if position_ids is None:
        # Padding stays at the last real position, which the tables must hold anyway.
        return p.minimum(p.along(starts, 0, 2) + p.iota(tokens), p.along(ends, 0, 2) - 1)
    given = p.with_shape(position_ids, (starts.size, tokens), "position_ids")
    # A first prompt counts on from the first element alone, as the schema says.
    counted = p.view(given, given.shape, [{}, {}]) + p.iota(tokens)
    return p.where(p.full((), is_prompt, DType.int64) > 0, counted, given)


def _used_bias(bias: Tensor, total: Dim) -> Tensor:
    expect_rank(bias, "attention_bias", 4)
    require(dim.at_most(total, bias.shape[3]), "attention_bias must cover {} keys", total)
    return p.narrow(bias, 3, 0, total)


@op(domain="com.microsoft")
def GroupQueryAttention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    # These four only matter beside something that is declined.
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 1e-6,
    k_norm_epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    decline_given(
        k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight,
        qk_output=qk_output, sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE",
    )  # fmt: skip
    require_both(past_key, past_value, "past_key and past_value")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise Decline(
            f"local_window_size={local_window_size} with causal={causal} is not supported"
        )
    heads.share(num_heads, kv_num_heads, "the query heads")
    q, k, v = _split_inputs(query, key, value, num_heads, kv_num_heads)
    past_key, past_value = _cache(past_key, k, "past_key"), _cache(past_value, v, "past_value")
    p.with_shape(past_value, past_key.shape, "past_value")
    batch, _, tokens, _ = q.shape
    name = "total_sequence_length"
    total = size_of(required(total_sequence_length, name), name, 1)
    lengths = required(seqlens_k, "seqlens_k")
    starts, ends = _token_range(lengths, query_seqlens, batch, tokens, total)

    if do_rotary:
        tables = required(cos, "cos_cache"), required(sin, "sin_cache"), bool(rotary_interleaved)
        is_prompt = dim.equal(tokens, total) if query_seqlens is None else 0
        positions = _positions(position_ids, starts, ends, tokens, is_prompt)
        q, k = (x if x.shape[2] == 0 else heads.rotate_at(x, positions, *tables) for x in (q, k))
    kept, held = ends if k.shape[2] == 0 else starts, past_key.shape[2]
    kept = p.check(kept, kept <= held, "past_key holds fewer tokens than seqlens_k says")
    keys = extend_cache(past_key, k, kept, ends, total)
    values = extend_cache(past_value, v, kept, ends, total)

    before = local_window_size - 1 if local_window_size > 0 else None
    in_view = heads.visible_keys(tokens, total, starts, before, 0 if causal else None)
    if head_sink is None and smooth_softmax == 1:
        head_sink = p.full((num_heads,), 0, q.dtype)
    result = heads.attend(
        q,
        *(p.narrow(cache, 2, 0, total) for cache in (keys, values)),
        scale=scale or None,
        softcap=softcap,
        bias=None if attention_bias is None else _used_bias(attention_bias, total),
        mask=heads.all_of(p.iota(total, 3, 4) < p.along(ends, 0, 4), in_view),
        sinks=head_sink,
        may_be_empty=before is not None,
    )
    return heads.join_heads(result.output), keys, values
