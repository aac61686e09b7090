"""What the attention ops share. Tensors here are `[batch, heads, tokens, width]`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.arguments import expect_rank
from nxrt.ops.normalization import softmax
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require


def share(total: Dim, count: Dim, what: str) -> Dim:
    """`total / count`, which must be whole."""
    problem = f"cannot divide {what}, {{}}, among {{}} heads"
    require(dim.less(0, count), problem, total, count)
    require(dim.equal(total % count, 0), problem, total, count)
    return total // count


def split_heads(x: Tensor, heads: Dim, name: str) -> Tensor:
    """From `[batch, tokens, heads * width]` to `[batch, heads, tokens, width]`."""
    expect_rank(x, name, 3)
    width = share(x.shape[2], heads, f"the width of {name}")
    return p.move_axis(p.reshape(x, (*x.shape[:2], heads, width)), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return p.reshape(p.move_axis(x, 1, 2), (batch, tokens, heads * width))


def pieces(x: Tensor, sizes: Sequence[Dim], axis: int = -1) -> list[Tensor]:
    """Splits an axis into consecutive parts. The caller makes sure that their sizes fit."""
    starts = itertools.accumulate(sizes, initial=0)
    return [p.narrow(x, axis, start, size) for size, start in zip(sizes, starts, strict=False)]


def append_tokens(past: Tensor | None, x: Tensor, name: str) -> Tensor:
    if past is None:
        return x
    expect_rank(past, name, x.rank)
    past = p.with_shape(past, (*x.shape[:-2], past.shape[-2], x.shape[-1]), name)
    return p.concatenate([past, x], -2)


def lowest_finite(dtype: DType) -> float:
    """What exporters and ORT's kernels put in a mask in place of minus infinity."""
    return float(np.finfo(dtype.storage).min)


def default_scale(width: Dim, dtype: DType) -> Tensor | float:
    if isinstance(width, int):
        return 1 / math.sqrt(max(width, 1))
    return 1 / p.apply("sqrt", p.cast(p.full((), dim.maximum(width, 1), DType.int64), dtype))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates each pair of channels. A pair is an axis, so one pass over `x` writes both."""
    half = cos.shape[3]
    members, pairs = (4, (half, 2)) if interleaved else (3, (2, half))
    own = p.cast(p.reshape(p.narrow(x, 3, 0, 2 * half), (*x.shape[:3], *pairs)), cos.dtype)
    cos, sin = (p.unsqueeze(table, [members]) for table in (cos, sin))
    sign = p.cast(2 * p.iota(2, members, 5) - 1, cos.dtype)
    turned = own * cos + p.narrow(own, members, 1, 2, -1) * (sin * sign)
    return p.reshape(p.cast(turned, x.dtype), (*x.shape[:3], 2 * half))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of the first `2 * half` channels. Tables are `[batch, tokens, half]`."""
    batch, _, tokens, width = x.shape
    half, wide = cos.shape[-1], x.dtype.compute
    problem = "cannot rotate {} of a head's {} channels"
    require(dim.at_most(2 * half, width), problem, 2 * half, width)
    cos, sin = (
        p.unsqueeze(p.broadcast_to(p.cast(table, wide), (batch, tokens, half)), [1])
        for table in (cos, p.with_shape(sin, cos.shape, "sin_cache"))
    )
    rest = p.narrow(x, 3, 2 * half, dim.maximum(width - 2 * half, 0))
    return p.with_shape(p.concatenate([_turned(x, cos, sin, interleaved), rest], 3), x.shape)


def table_rows(table: Tensor, positions: Tensor, name: str) -> Tensor:
    """`table[positions]`, failing the run for a position outside the table."""
    expect_rank(table, name, 2)
    index = p.cast(p.unsqueeze(positions, [-1]), DType.int64)
    index = p.check(index, (index >= 0) & (index < table.shape[0]), f"an index is outside {name}")
    return p.take(table, [index, p.iota(table.shape[1])])


def rotate_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`rotate`, with `cos` and `sin` looked up at `positions` in tables of `[positions, half]`."""
    rows = table_rows(cos, positions, "cos_cache"), table_rows(sin, positions, "sin_cache")
    return rotate(x, *rows, interleaved)


def visible_keys(
    queries: Dim, keys: Dim, offset: Tensor | Dim, before: int | None, after: int | None
) -> Tensor | None:
    """A mask that shows each query the keys from `before` positions back to `after` forward.

    None is no bound. `offset` is the first query's position: a size, or a tensor over the batch.
    """
    start = p.along(offset, 0, 4) if isinstance(offset, Tensor) else offset
    distance = p.iota(queries, 2, 4) + start - p.iota(keys, 3, 4)
    return all_of(
        None if before is None else distance <= before,
        None if after is None else distance >= -after,
    )


def all_of(*masks: Tensor | None) -> Tensor | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


@dataclass(frozen=True)
class Attended:
    """The output, and each stage of the scores. A stage costs nothing unless it is used."""

    output: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def _grouped(x: Tensor, heads: Dim, groups: Dim) -> Tensor:
    """Splits the query heads of a mask or a bias into `[key heads, groups]`."""
    x = p.reshape(x, (*(1,) * (4 - x.rank), *x.shape))
    split: tuple[Dim, Dim] = (1, 1)
    if x.shape[1] != 1:
        x, split = p.broadcast_to(x, (x.shape[0], heads * groups, *x.shape[2:])), (heads, groups)
    return p.reshape(x, (x.shape[0], *split, *x.shape[2:]))


def _fitted(x: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    """Broadcasts to `shape`, but leaves the axes of a fixed size 1 as they are."""
    whole = p.broadcast_to(x, shape)
    own = (1,) * (len(shape) - x.rank) + x.shape
    return p.crop(whole, [1 if n == 1 else m for n, m in zip(own, shape, strict=True)])


def _softmax_with_sinks(logits: Tensor, sinks: Tensor) -> Tensor:
    peak = p.maximum(p.reduce("larger", logits, [-1]), sinks)
    powers = p.apply("exp_nonpositive", logits - peak)
    return powers / (p.reduce("add", powers, [-1]) + p.apply("exp_nonpositive", sinks - peak))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    may_be_empty: bool = False,
    hiding_bias: Tensor | float = -math.inf,
    precision: DType | None = None,
) -> Attended:
    """Scaled dot-product attention, in the form that the compiler runs in tiles.

    Neighbouring query heads may share a key head. `bias` and the bool `mask` broadcast to the
    scores. `sinks` holds a logit for each head that only adds to the softmax's denominator.
    If `may_be_empty`, a query that sees no key gives zeros; otherwise it gives NaN.
    A key counts as unseen if its bias is `hiding_bias` or less.
    """
    batch, query_heads, queries, width = query.shape
    _, heads, keys, _ = key.shape
    groups, wide = share(query_heads, heads, "the query heads"), precision or query.dtype.compute
    key = p.with_shape(key, (batch, heads, keys, width), "the key")
    value = p.with_shape(value, (batch, heads, keys, value.shape[3]), "the value")
    shape = (batch, query_heads, queries, keys)
    bias, mask = (
        x if x is None else _grouped(_fitted(x, shape), heads, groups) for x in (bias, mask)
    )
    q = p.reshape(p.cast(query, wide), (batch, heads, groups, queries, width))
    k, v = (p.unsqueeze(p.cast(x, wide), [2]) for x in (key, value))

    factor = default_scale(width, wide) if scale is None else scale
    scaled = p.matmul(q, p.move_axis(k, 3, 4)) * factor
    capped = p.apply("tanh", scaled * (1 / softcap)) * softcap if softcap > 0 else scaled
    masked = capped if bias is None else capped + p.cast(bias, wide)
    masked = masked if mask is None else p.where(mask, masked, -math.inf)
    if sinks is None:
        weights = softmax(masked, [-1])
    else:
        sinks = p.with_shape(p.cast(sinks, wide), (query_heads,), "head_sink")
        weights = _softmax_with_sinks(masked, p.reshape(sinks, (heads, groups, 1, 1)))
    output = p.matmul(weights, v)
    if may_be_empty:
        visible = all_of(mask, None if bias is None else ~(bias <= hiding_bias))
        if visible is not None:
            sees = buffered(p.reduce("maximum", p.cast(visible, DType.uint8), [-1]), 5) > 0
            output, weights = p.where(sees, output, 0), p.where(sees, weights, 0)
    stages = (output, scaled, capped, masked, weights)
    return Attended(*(p.cast(p.reshape(x, (*shape[:3], x.shape[4])), query.dtype) for x in stages))
