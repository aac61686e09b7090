"""GroupQueryAttention: a decoder's attention, over a cache that may be updated in place."""

from __future__ import annotations

import functools
import math

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Node
from nxrt.ops import heads
from nxrt.ops.arguments import (
    decline_given,
    expect_rank,
    require_both,
    require_rank,
    required,
    size_of,
)
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.primitives.tensor import Constant, Input
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require

_MAX_LENGTHS_READ = 256


def extend_cache(
    past: Tensor, new: Tensor, starts: Tensor, ends: Tensor, used: Dim, keeps_padding: bool
) -> Tensor:
    """A cache with room for `used` rows: `past` up to `starts`, `new` up to `ends`, then zeros.

    The bounds hold one int64 for each batch entry, which the caller has checked. If it
    `keeps_padding`, the rows of `new` beyond `ends` come before the zeros. If a run binds the past
    and the result to one buffer, nothing is copied, and the rows from `used` on are left alone.
    """
    batch, count, held, width = past.shape
    grows = assume(dim.less(held, used))
    # An empty view gives the kernel the address of the past, and lets the result lie there too.
    sources = [past] if grows else [past, p.narrow(past, 0, 0, 0)]
    [present] = p.call(
        calls.ExtendCache(used, grows, keeps_padding),
        [*sources, p.move_axis(new, 1, 2), starts, ends],
        [(past.dtype, (batch, count, used, width) if grows else past.shape)],
        updates=int(not grows),
    )
    return present


def _evicted(count: Tensor, held: Dim, window: int) -> Tensor:
    """How many of `count` tokens have left a windowed cache. It evicts all its slack at once."""
    step = dim.maximum(held - window + 1, 1)
    return p.maximum(count - held + (step - 1), 0) / step * step


def _extend_windows(
    pairs: list[tuple[Tensor, Tensor]], starts: Tensor, ends: Tensor, used: Dim, window: int
) -> tuple[list[Tensor], list[Tensor], Tensor, Dim]:
    """For caches that hold only the latest tokens, from the past and the new rows of each.

    Gives the presents, the caches to attend to, the position of their first row, and their length.
    """
    held, tokens = pairs[0][0].shape[2], pairs[0][1].shape[2]
    require(dim.at_most(window, held), "past_key must have room for a window of {}", window)
    before, after = _evicted(starts, held, window), _evicted(ends, held, window)
    if assume(dim.less(0, dim.equal(tokens, 1) + dim.at_most(used, held))):
        # No query needs a row that this step evicts, so it can work in place.
        used, presents = dim.minimum(used, held), []
        bounds = [starts - after, ends - after, after - before]
        for past, new in pairs:
            sources = [past, p.narrow(past, 0, 0, 0), p.move_axis(new, 1, 2), *bounds]
            presents += p.call(calls.ExtendWindow(used), sources, [(past.dtype, past.shape)], 1)
        return presents, presents, after, used
    used, bounds = held + tokens, [starts - before, ends - before]
    staged = [extend_cache(past, new, bounds[0], bounds[1], used, True) for past, new in pairs]
    rows = p.minimum(p.iota(held, 2, 4) + p.along(after - before, 0, 4), used - 1)
    return [p.take_along(x, {2: rows}) for x in staged], staged, before, used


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


def _longest_sequence(seqlens_k: Tensor, total: Dim, held: Dim) -> Dim:
    """In a cache with room to spare, ORT lets `seqlens_k` pass `total_sequence_length`.

    The lengths then set a size, so they must be there when a run starts. They are read only where
    that splits no partition and takes no variant for each size of the batch.
    """
    if not isinstance(seqlens_k, Input | Constant) or assume(dim.less(held, total)):
        return total
    if isinstance(seqlens_k.size, int) and seqlens_k.size <= _MAX_LENGTHS_READ:
        lengths = p.dims_of(seqlens_k)
    elif isinstance(seqlens_k, Input) and assume(dim.equal(seqlens_k.size, 1)):
        lengths = [seqlens_k.element(0)]
    else:
        return total
    last = functools.reduce(dim.maximum, lengths, total - 1)
    return dim.maximum(total, dim.minimum(last + 1, held))


def _token_range(
    seqlens_k: Tensor, query_seqlens: Tensor | None, tokens: Dim, used: Dim, is_prompt: Dim
) -> tuple[Tensor, Tensor]:
    """For each batch entry, the position of its first query and the end of its sequence."""
    ends = p.cast(seqlens_k, DType.int64) + 1
    problem = "seqlens_k must be at least 0 and less than total_sequence_length"
    ends = p.check(ends, (ends > 0) & (ends <= used), problem)
    counts = p.minimum(ends, dim.select(is_prompt, used, tokens))
    if query_seqlens is not None:
        given = p.cast(p.with_shape(query_seqlens, ends.shape, "query_seqlens"), DType.int64)
        counts = p.check(given, (given >= 0) & (given <= counts), "query_seqlens is out of range")
    return ends - counts, ends


def _positions(
    position_ids: Tensor | None, starts: Tensor, ends: Tensor, tokens: Dim, is_prompt: Dim,
    table_rows: Dim,
) -> Tensor:  # fmt: skip
    positions = places = p.along(starts, 0, 2) + p.iota(tokens)
    if position_ids is not None:
        require_rank(position_ids, 2)
        batch, length = position_ids.shape[:2]
        fits = dim.both(dim.equal(batch, starts.size), dim.at_most(places.size, position_ids.size))
        require(fits, "position_ids has shape {} but must cover {}", (batch, length), places.shape)
        # ORT takes the first numbers of a longer buffer, whatever the length of its rows.
        flat = p.reshape(position_ids, (position_ids.size,))
        given = p.reshape(p.narrow(flat, 0, 0, places.size), places.shape)
        # A first prompt counts on from the first element alone, as the schema says.
        counted = p.view(flat, places.shape, [{}]) + p.iota(tokens)
        positions = p.where(p.full((), is_prompt, DType.int64) > 0, counted, given)
    in_table = p.maximum(p.minimum(positions, table_rows - 1), 0)
    return p.where(places < p.along(ends, 0, 2), positions, in_table)


def _visible_keys(
    starts: Tensor, ends: Tensor, tokens: Dim, used: Dim, causal: int, window: int, slides: bool
) -> Tensor:
    """The window of a padding query either `slides` off its sequence, or stops at the end."""
    key, end = p.iota(used, 3, 4), p.along(ends, 0, 4)
    query = p.along(starts, 0, 4) + p.iota(tokens, 2, 4)
    visible = key <= p.minimum(query, end - 1) if causal else key < end
    if window > 0:
        visible &= key > (query if slides else p.minimum(query, end - 1)) - window
    return visible


def _hiding_bias(total: Dim) -> Tensor:
    """ORT tiles no single key, so no bias hides that one: nothing compares as less than NaN."""
    lowest = p.full((), heads.lowest_finite(DType.float32), DType.float32)
    return p.where(p.full((), total, DType.int64) > 1, lowest, math.nan)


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
    node: Node,
) -> tuple[Tensor, Tensor, Tensor]:
    decline_given(
        k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight,
        qk_output=qk_output, k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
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
    if sliding_window_cache:
        decline_given(attention_bias=attention_bias, query_seqlens=query_seqlens)
        if local_window_size < 0 or k.shape[2] == 0:
            raise Decline("sliding_window_cache needs a local_window_size, and keys of its own")
    name = "total_sequence_length"
    total = size_of(required(total_sequence_length, name), name, 1)
    seqlens_k, held = required(seqlens_k, "seqlens_k"), past_key.shape[2]
    require(dim.equal(seqlens_k.size, batch), "seqlens_k must hold {} numbers", batch)
    lengths, used = p.reshape(seqlens_k, (batch,)), _longest_sequence(seqlens_k, total, held)
    is_prompt = dim.equal(tokens, total) if query_seqlens is None else 0
    if causal and query_seqlens is None:
        # A first prompt starts at 0 and sees only itself, whatever `seqlens_k` says of the rest.
        used = used if k.shape[2] == 0 else dim.select(is_prompt, total, used)
        is_beyond = (lengths >= used) & (lengths < is_prompt * held)
        lengths = p.where(is_beyond, used - 1, lengths)
    starts, ends = _token_range(lengths, query_seqlens, tokens, used, is_prompt)

    if do_rotary == 1:
        cos, sin = required(cos, "cos_cache"), required(sin, "sin_cache")
        expect_rank(cos, "cos_cache", 2)
        positions = _positions(position_ids, starts, ends, tokens, is_prompt, cos.shape[0])
        tables = cos, sin, rotary_interleaved == 1
        q, k = (x if x.shape[2] == 0 else heads.rotate_at(x, positions, *tables) for x in (q, k))
    pairs = [(past_key, k), (past_value, v)]
    if sliding_window_cache:
        presents, caches, first, used = _extend_windows(
            pairs, starts, ends, used, local_window_size
        )
        starts, ends = starts - first, ends - first
    else:
        kept = ends if k.shape[2] == 0 else starts
        kept = p.check(kept, kept <= held, "past_key holds fewer tokens than seqlens_k says")
        presents = caches = [
            extend_cache(past, new, kept, ends, used, keeps_padding=query_seqlens is None)
            for past, new in pairs
        ]

    if head_sink is None and smooth_softmax == 1:
        head_sink = p.full((num_heads,), 0, q.dtype)
    # ORT has a tiled kernel for this case, in which a query that sees no key gives zeros.
    is_tiled = q.dtype is DType.float32 and head_sink is None and not softcap
    is_tiled &= any(node.outputs[1:])
    visible = _visible_keys(starts, ends, tokens, used, causal, local_window_size, is_tiled)
    may_be_empty = is_tiled and (local_window_size > 0 or attention_bias is not None)
    if query_seqlens is not None:
        visible &= p.iota(tokens, 2, 4) < p.along(ends - starts, 0, 4)
    result = heads.attend(
        q,
        *(p.narrow(cache, 2, 0, used) for cache in caches),
        scale=scale or None,
        softcap=softcap,
        bias=None if attention_bias is None else _used_bias(attention_bias, used),
        mask=visible,
        sinks=head_sink,
        may_be_empty=may_be_empty or query_seqlens is not None,
        hiding_bias=_hiding_bias(total) if is_tiled else -math.inf,
    )
    return heads.join_heads(result.output), presents[0], presents[1]
