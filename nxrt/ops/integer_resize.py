"""Interpolation of bytes and int32, in the arithmetic of ORT's Resize.

That arithmetic truncates, so one rounding error in another place would cost a whole level.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.cumulative import accumulate
from nxrt.ops.interpolation import RADIUS, clamped_index, filter_span, rounded_to, weighted_samples
from nxrt.ops.resize_axes import (
    Axis,
    Method,
    coordinates,
    has_channels_last,
    scale_of,
    tap_positions,
)
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape.dim import Dim

TYPES = DType.uint8, DType.int8, DType.int32
_LINEAR_BITS = 10
_FILTER_BITS = 22
"""How many fraction bits the fixed-point weights have."""
_MAX_UNROLLED = 64


def _neighbours(at: Tensor, length: Dim, is_fixed_point: bool) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of the input on each side of each coordinate."""
    at = p.clip(at, 0, length - 1)
    low = p.apply("floor", at)
    high = p.minimum(low + 1, length - 1)
    unit, dtype = (2**_LINEAR_BITS, DType.int32) if is_fixed_point else (1, at.dtype)
    at = p.apply("floor", at * unit) if is_fixed_point else at
    weights = (p.where(low < high, abs(at - other * unit), unit / 2) for other in (high, low))
    return [
        (buffered(clamped_index(whole, length), 1, 1), buffered(p.cast(weight, dtype), 1, 1))
        for whole, weight in zip((low, high), weights, strict=True)
    ]


def _multilinear(x: Tensor, axes: Sequence[Axis], transform: str) -> Tensor:
    """Linear interpolation between the corners around each point, on all axes in one pass."""
    # ORT interpolates a fixed set of axes, and those of scale 1 among them affect its rounding.
    channels_last = has_channels_last(x, axes)
    space = (1, 2) if channels_last else range(2 if x.rank > 3 else 0, x.rank)
    at = {d: p.cast(p.iota(x.shape[d]), DType.float32) for d in space if x.rank <= 5}
    at |= {axis.position: coordinates(axis, transform, DType.float32) for axis in axes}
    is_fixed_point, positions = channels_last and x.dtype.itemsize == 1, sorted(at)
    sides = (_neighbours(at[d], x.shape[d], is_fixed_point) for d in positions)
    terms = []
    for corner in itertools.product(*sides):
        indices, weights = (
            [p.along(vector, d, x.rank) for d, vector in zip(positions, vectors, strict=True)]
            for vectors in zip(*corner, strict=True)
        )
        weight = functools.reduce(operator.mul, reversed(weights))
        sample = p.take_along(x, dict(zip(positions, indices, strict=True)))
        terms.append(weight * p.cast(sample, weight.dtype))
    total = functools.reduce(operator.add, terms)
    if is_fixed_point:
        return p.cast(total / 2 ** (2 * _LINEAR_BITS), x.dtype)
    return p.cast(p.cast(total, DType.int32), x.dtype)


def _sum_in_order(rows: Tensor, first: Tensor | None = None) -> Tensor:
    """Adds `first` and a matrix's rows one by one, to round as ORT does. A `Reduce` would not."""
    count = rows.shape[0]
    if not isinstance(count, int) or count > _MAX_UNROLLED:
        sums = accumulate("add", rows if first is None else p.concatenate([first, rows], 0), 0)
        return p.narrow(sums, 0, sums.shape[0] - 1, 1)
    terms = [p.narrow(rows, 0, i, 1) for i in range(count)]
    return functools.reduce(operator.add, terms if first is None else [first, *terms])


def _filter(mode: str, offset: Tensor, a: float) -> Tensor:
    """`filter_weight`, with ORT's rounding errors."""
    x, factor = abs(offset), p.full((), a, offset.dtype)
    if mode == "linear":
        return p.maximum(1 - x, 0)
    near = ((factor + 2) * x - (factor + 3)) * x * x + 1
    return p.where(x < 1, near, p.where(x < RADIUS[mode], (((x - 5) * x + 8) * x - 4) * a, 0))


def _half_away(x: Tensor) -> Tensor:
    """The nearest whole number. A half goes away from zero."""
    whole = p.apply("floor", abs(x))
    return p.apply("copysign", p.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _filtered(x: Tensor, axis: Axis, method: Method) -> Tensor:
    """One pass of an antialiased or cubic resize, rounded to integers as Pillow does."""
    d, last, mode = axis.position, x.shape[axis.position] - 1, method.mode
    at = coordinates(axis, method.transform, DType.float32)
    scale = scale_of(axis, at.dtype) if method.antialias else p.full((), 1, at.dtype)
    whole = tap_positions(at, axis, method)
    offset = (whole - (at + 0.5) + 0.5) * p.minimum(1 / (1 / scale), 1)
    low, high = filter_span(mode, at, scale)
    weights = p.where((whole >= low) & (whole <= high), _filter(mode, offset, method.cubic_a), 0)
    beyond = [(0, whole < 0), (last, whole > last)]
    inside = (whole >= 0) & (whole <= last)
    if method.exclude_outside:
        weights, beyond = p.where(inside, weights, 0), []
    total = _sum_in_order(weights)
    # The weights beyond an edge join the edge's own before they are rounded.
    for edge, is_beyond in beyond:
        is_edge = p.equal(whole, edge)
        own = p.reduce("add", p.where(is_edge, weights, 0), [0])
        weights = p.where(is_edge, _sum_in_order(p.where(is_beyond, weights, 0), own), weights)
    weights = p.where(inside, weights, 0) * (1 / p.where(p.equal(total, 0), 1, total))
    indices = buffered(clamped_index(whole, x.shape[d]), 2, 2)
    if x.dtype is DType.int32:
        # Stored, the products are rounded. In registers they would fuse with the additions.
        terms = buffered(weighted_samples(x, d, indices, buffered(weights, 2, 2)))
        return rounded_to(_half_away(p.reduce("add", terms, [0], keep=False)), x.dtype)
    weights = buffered(p.cast(_half_away(weights * 2**_FILTER_BITS), DType.int32), 2, 2)
    sums = p.reduce("add", weighted_samples(x, d, indices, weights), [0], keep=False)
    least = -128 if x.dtype is DType.int8 else 0
    levels = p.apply("right_shift", sums + 2 ** (_FILTER_BITS - 1), _FILTER_BITS)
    return p.cast(p.clip(levels, least, least + 255), x.dtype)


def interpolate(x: Tensor, axes: Sequence[Axis], method: Method) -> Tensor:
    if method.mode == "linear" and not method.antialias:
        return _multilinear(x, axes, method.transform)
    for axis in sorted(axes, key=lambda axis: -axis.position):
        x = _filtered(x, axis, method)
    return x
