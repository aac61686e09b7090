"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops import integer_resize
from nxrt.ops.arguments import choice, counts_of
from nxrt.ops.interpolation import (
    RADIUS,
    arithmetic_type,
    clamped_index,
    filter_span,
    filter_weight,
    rounded_to,
    weighted_samples,
)
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.evaluate import numbers_of
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical
from nxrt.shape.guards import MAX_SIZE, assume, pin, require
from nxrt.shape.rules import normalize_axes

_CROP = "tf_crop_and_resize"
_CENTRED = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"
_TRANSFORMS = *_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP
_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_TIE = 1e-6
"""As in ORT, a coordinate this near to a half counts as one."""


@dataclass(frozen=True)
class _Axis:
    position: int
    old: Dim
    new: Dim
    scale: tuple[Dim, Dim]
    """A numerator and a denominator. It is not always `new / old`."""
    region: tuple[Tensor, Tensor] | None = None
    is_copied: Dim = 0
    """Whether ORT skips the axis, whatever its scale."""

    @property
    def is_still(self) -> Dim:
        return dim.either(self.is_copied, dim.equal(*self.scale))


@dataclass(frozen=True)
class _Method:
    mode: str
    transform: str = "asymmetric"
    rounding: str = ""
    """Empty before opset 11: down when enlarging and up when shrinking, as in ORT."""
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75


def _scaled_length(length: Dim, scale: float) -> Dim:
    """`floor(length * scale)`, with the product rounded to float32 as ORT's is."""
    numerator, denominator = scale.as_integer_ratio()
    exact = length * numerator
    if 1 in (numerator, denominator) and denominator < MAX_SIZE:
        return exact // denominator
    if not isinstance(length, int) and denominator < MAX_SIZE:
        # Rounding reaches the next whole number from between 2**-25 and 2**-24 of it below.
        low, high = ((exact + exact // 2**bits) // denominator for bits in (25, 24))
        if assume(dim.equal(low, high)):
            return low
    return int(np.float32(pin(length)) * np.float32(scale))


def _by_scales(x: Tensor, positions: Sequence[int], scales: Sequence[Dim | float]) -> list[_Axis]:
    factors = [scale if isinstance(scale, float) else float(pin(scale)) for scale in scales]
    if len(factors) != len(positions) or not all(0 < factor < math.inf for factor in factors):
        raise ShapeError(f"it needs {len(positions)} positive scales, not {factors}")
    # Any smaller scale empties its axis just the same, but its fraction would not fit an int64.
    factors = [max(factor, 2.0**-37) for factor in factors]
    return [
        _Axis(d, x.shape[d], _scaled_length(x.shape[d], factor), factor.as_integer_ratio())
        for d, factor in zip(positions, factors, strict=True)
    ]


def _by_sizes(x: Tensor, positions: Sequence[int], sizes: Tensor, policy: str) -> list[_Axis]:
    olds = [x.shape[d] for d in positions]
    news = counts_of(sizes, "the sizes", len(positions))
    choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        axes = []
        for d, old, new in zip(positions, olds, news, strict=True):
            # The batch and the channels hardly ever change.
            same = new == old or (d < min(2, x.rank - 2) and assume(dim.equal(new, old)))
            axes.append(_Axis(d, old, old, (1, 1)) if same else _Axis(d, old, new, (new, old)))
        return axes
    top, bottom = news[0], olds[0]
    for new, old in zip(news[1:], olds[1:], strict=True):
        sides = new * bottom, top * old
        better = dim.less(*(sides if policy == "not_larger" else sides[::-1]))
        top, bottom = dim.select(better, new, top), dim.select(better, old, bottom)
    return [
        _Axis(d, old, (2 * top * old + bottom) // dim.maximum(2 * bottom, 1), (top, bottom))
        for d, old in zip(positions, olds, strict=True)
    ]


def _scale(axis: _Axis, real: DType) -> Tensor:
    top, bottom = axis.scale
    if isinstance(top, int) and isinstance(bottom, int) and bottom:
        return p.full((), top / bottom, real)
    return p.full((), top, real) / bottom


def _coordinates(axis: _Axis, transform: str, real: DType) -> Tensor:
    """Each output's coordinate in the input. As in ORT, an axis of scale 1 maps to itself."""
    i = p.cast(p.iota(axis.new), real)
    if axis.is_still == 1:
        return i
    moved = _transformed(i, axis, transform)
    if axis.is_still == 0:
        return moved
    return p.where(p.equal(p.full((), axis.is_still, DType.int64), 1), i, moved)


def _transformed(i: Tensor, axis: _Axis, transform: str) -> Tensor:
    """The `coordinate_transformation_mode`, in ORT's order of operations, so that ties agree."""
    real, scale = i.dtype, _scale(axis, i.dtype)
    is_single = p.equal(p.full((), axis.new, DType.int64), 1)
    gaps = dim.maximum(axis.new - 1, 1)
    if axis.region is not None:
        start, end = (p.cast(edge, real) for edge in axis.region)
        spread = start * (axis.old - 1) + i * (end - start) * (axis.old - 1) / gaps
        return p.where(is_single, 0.5 * (start + end) * (axis.old - 1), spread)
    if transform == "align_corners":
        return i * (axis.old - 1) / gaps
    if transform not in _CENTRED:
        return (i if transform == "asymmetric" else i + 0.5) / scale
    if transform == "half_pixel_symmetric":
        adjustment = p.full((), axis.new, real) / (scale * axis.old)
        offset = p.full((), axis.old, real) / 2 * (1 - adjustment)
        offset, i, scale = (p.cast(term, DType.float64) for term in (offset, i, scale))
        return p.cast(offset + (i + 0.5) / scale - 0.5, real)
    at = (i + 0.5) / scale - 0.5
    return p.where(is_single, 0, at) if transform == "pytorch_half_pixel" else at


def _repeats(axis: _Axis, method: _Method) -> bool:
    """Whether picking the nearest input just repeats each one."""
    top, bottom = axis.scale
    factor = dim.exact_quotient(top, bottom)
    if not isinstance(factor, int) or axis.new != axis.old * factor:
        return False
    if method.transform in _CENTRED:
        return method.rounding.startswith("round")
    return method.transform == "asymmetric" and method.rounding in ("", "floor")


def _nearest_index(axis: _Axis, method: _Method) -> Tensor:
    at, rounding = _coordinates(axis, method.transform, DType.float32), method.rounding
    if not rounding:
        rounding = "ceil" if pin(axis.scale[0]) < pin(axis.scale[1]) else "floor"
    whole = p.apply("ceil" if rounding == "ceil" else "floor", at)
    if rounding.startswith("round"):
        half = 0.5 + _TIE if rounding == "round_prefer_floor" else 0.5 - _TIE
        whole = p.where(at - whole >= half, whole + 1, whole)
    return buffered(clamped_index(whole, axis.old), dense_axes=1)


def _nearest(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    if all(_repeats(axis, method) for axis in axes):
        factors: list[Dim] = [1] * x.rank
        for axis in axes:
            factors[axis.position] = axis.scale[0] // axis.scale[1]
        pairs = list(zip(x.shape, factors, strict=True))
        copies = p.view(x, [n for pair in pairs for n in pair], [{2 * d: 1} for d in range(x.rank)])
        return p.reshape(copies, [size * factor for size, factor in pairs])
    return p.take_along(
        x, {a.position: p.along(_nearest_index(a, method), a.position, x.rank) for a in axes}
    )


def _around(at: Tensor, axis: _Axis, method: _Method) -> Tensor:
    """The whole numbers that the filter may reach from each coordinate, as `[taps, outputs]`."""
    top, bottom = axis.scale
    radius: Dim = RADIUS[method.mode]
    if method.antialias:
        radius = dim.maximum(dim.ceil_divide(radius * bottom, dim.maximum(top, 1)), radius)
    return p.apply("floor", at) + p.cast(p.iota(2 * radius, 0, 2) + (1 - radius), at.dtype)


def _taps(axis: _Axis, method: _Method, real: DType) -> tuple[Tensor, Tensor]:
    """The indices and the weights of the inputs of each output, as `[taps, outputs]`."""
    at = _coordinates(axis, method.transform, real)
    if method.mode == "linear" and not method.antialias:
        at = p.clip(at, 0, axis.old - 1)
    whole = _around(at, axis, method)
    offset = (whole - at) * p.minimum(_scale(axis, real), 1) if method.antialias else whole - at
    weights = filter_weight(method.mode, offset, method.cubic_a)
    if method.exclude_outside:
        weights = p.where((whole >= 0) & (whole < axis.old), weights, 0)
    if method.antialias or method.exclude_outside:
        total = p.reduce("add", weights, [0])
        weights = weights / p.where(p.equal(total, 0), 1, total)
    # A weight of 0 still spreads NaN, and makes one of an infinity. Do so no more than ORT does.
    if method.antialias:
        first, last = filter_span(method.mode, at, _scale(axis, real))
        whole = p.clip(whole, first, last)
    elif method.mode == "linear":
        weights = p.where(at < axis.old - 1, weights, 0.5)
    return buffered(clamped_index(whole, axis.old), 2, 2), buffered(weights, 2, 2)


def _interpolate(x: Tensor, axis: _Axis, method: _Method) -> Tensor:
    indices, weights = _taps(axis, method, x.dtype)
    d, count = axis.position, indices.shape[0]
    if method.antialias:
        return p.reduce("add", weighted_samples(x, d, indices, weights), [0], keep=False)
    terms = (
        p.take_along(x, {d: p.along(p.narrow(indices, 0, tap, 1), d, x.rank)})
        * p.along(p.narrow(weights, 0, tap, 1), d, x.rank)
        for tap in range(pin(count))
    )
    return functools.reduce(operator.add, terms)


def _has_channels_last(x: Tensor, axes: Sequence[_Axis]) -> bool:
    """Whether ORT takes the layout to be NHWC, which it infers from the axes that are scaled."""
    return x.rank == 4 and {axis.position for axis in axes} in ({1}, {1, 2})


def _interpolate_integers(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    real = DType.float32
    if method.antialias or method.mode == "cubic":
        for axis in sorted(axes, key=lambda axis: -axis.position):
            at = _coordinates(axis, method.transform, real)
            scale = _scale(axis, real) if method.antialias else p.full((), 1, real)
            shape = method.mode, method.cubic_a, method.exclude_outside
            whole = _around(at, axis, method)
            x = integer_resize.filtered(x, axis.position, at, whole, scale, *shape)
        return x
    # ORT weighs a fixed set of axes, and those among them that are still affect its rounding.
    moved = {axis.position: _coordinates(axis, method.transform, real) for axis in axes}
    channels_last = _has_channels_last(x, axes)
    space = (1, 2) if channels_last else range(2 if x.rank > 3 else 0, x.rank)
    still = {d: p.cast(p.iota(x.shape[d]), real) for d in space if x.rank <= 5}
    return integer_resize.multilinear(x, still | moved, channels_last)


def _pass_order(axis: _Axis) -> tuple[bool, int]:
    """A sort key. Shrinking goes first, and inner axes, which gather, see the smallest tensor."""
    grows = typical(axis.new) >= typical(axis.old)
    return grows, -axis.position if grows else axis.position


def _moving(x: Tensor, axes: Sequence[_Axis], method: _Method) -> list[_Axis]:
    """The axes that may need work.

    ORT copies a tensor whose shape does not change, whatever the scales and the region. With
    antialiasing, and for cubic interpolation with the channels last, it does so for each axis.
    """
    unchanged = dim.both(*(dim.equal(axis.old, axis.new) for axis in axes))
    if not dim.varies(unchanged):
        if not assume(1 - unchanged):
            return []
        unchanged = 0
    axes = [axis for axis in axes if axis.is_still != 1]
    by_axis = method.antialias or (method.mode == "cubic" and _has_channels_last(x, axes))
    marked = (
        dataclasses.replace(axis, is_copied=dim.equal(axis.old, axis.new) if by_axis else unchanged)
        for axis in axes
    )
    return [axis for axis in marked if axis.is_still != 1]


def _resize(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    """`axes` are those from `_moving`."""
    is_empty = dim.equal(dim.product(axis.new for axis in axes), 0)
    for axis in axes:
        has_source = dim.either(dim.less(0, axis.old), is_empty)
        require(has_source, "cannot resize the empty axis {} to {}", axis.position, axis.new)
    if not axes:
        return x
    if choice("mode", method.mode, "nearest", *RADIUS) == "nearest":
        return _nearest(x, axes, method)
    # ORT has no plain cubic kernel for int32, so there the specification holds.
    is_on_ort = method.mode != "cubic" or method.antialias or x.dtype is not DType.int32
    if x.dtype in integer_resize.TYPES and is_on_ort:
        return _interpolate_integers(x, axes, method)
    y = p.cast(x, arithmetic_type(x.dtype))
    for axis in sorted(axes, key=_pass_order):
        y = _interpolate(y, axis, method)
    return rounded_to(y, x.dtype)


def _with_regions(x: Tensor, axes: Sequence[_Axis], roi: Tensor | None) -> list[_Axis]:
    count, places = len(axes), list(range(len(axes)))
    if roi is None:
        roi = p.constant([0] * count + [1] * count, DType.float32)
    elif not assume(dim.equal(roi.size, 2 * count)):
        # ORT also takes a region for every axis of the input.
        count, places = x.rank, [axis.position for axis in axes]
    roi = p.with_shape(roi, [2 * count], "roi")
    edges = [p.select(roi, 0, i) for i in range(2 * count)]
    return [
        dataclasses.replace(axis, region=(edges[i], edges[count + i]))
        for i, axis in zip(places, axes, strict=True)
    ]


@op(since=11)
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMS
    )
    rounding = choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    method = _Method(
        mode, transform, rounding, bool(antialias), bool(exclude_outside), cubic_coeff_a
    )
    positions = normalize_axes(axes or range(x.rank), x.rank)
    scales, sizes = (
        None if given is None or given.size == 0 else given for given in (scales, sizes)
    )
    if scales is not None and sizes is None:
        changes = _by_scales(x, positions, numbers_of(scales))
    elif sizes is not None and scales is None:
        changes = _by_sizes(x, positions, sizes, keep_aspect_ratio_policy)
    else:
        raise ShapeError("it needs either scales or sizes")
    if transform != _CROP:
        return _resize(x, _moving(x, changes, method), method)
    changes = _moving(x, _with_regions(x, changes, roi), method)
    y = _resize(x, changes, method)
    real, filler = DType.float32, p.full((), extrapolation_value, DType.float32)
    if x.dtype in integer_resize.TYPES:
        filler = p.cast(p.cast(filler, DType.int32), x.dtype)
    else:
        real = real if mode == "nearest" else arithmetic_type(x.dtype)
        filler = rounded_to(filler, x.dtype)
    for axis in changes:
        at = p.along(_coordinates(axis, transform, real), axis.position, x.rank)
        y = p.where((at < 0) | (at > axis.old - 1), filler, y)
    return y


@op("Resize", since=10)
@op(since=7)
def Upsample(
    x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: tuple[float, ...] = ()
) -> Tensor:
    factors = scales if given is None else numbers_of(given)
    method = _Method(mode)
    return _resize(x, _moving(x, _by_scales(x, range(x.rank), factors), method), method)
