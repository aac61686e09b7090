"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.arguments import choice, counts_of
from nxrt.ops.interpolation import RADIUS, arithmetic_type, clamped_index, filter_weight, rounded_to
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
    """As a fraction. It is not always `new / old`."""
    region: tuple[Tensor, Tensor] | None = None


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
    if len(factors) != len(positions) or not all(2**-38 < factor < math.inf for factor in factors):
        raise ShapeError(f"it needs {len(positions)} positive scales, not {factors}")
    return [
        _Axis(d, x.shape[d], _scaled_length(x.shape[d], factor), factor.as_integer_ratio())
        for d, factor in zip(positions, factors, strict=True)
    ]


def _by_sizes(x: Tensor, positions: Sequence[int], sizes: Tensor, policy: str) -> list[_Axis]:
    olds = [x.shape[d] for d in positions]
    news = counts_of(sizes, "the sizes", len(positions))
    if (
        choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
        == "stretch"
    ):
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
    """Where each output lies in the input. The order of the arithmetic is ORT's, for the ties."""
    i, scale = p.cast(p.iota(axis.new), real), _scale(axis, real)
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
    centre = (i + 0.5) / scale
    if transform == "half_pixel_symmetric":
        adjustment = p.full((), axis.new, real) / (scale * axis.old)
        centre = p.full((), axis.old, real) / 2 * (1 - adjustment) + centre
    return (
        p.where(is_single, 0, centre - 0.5) if transform == "pytorch_half_pixel" else centre - 0.5
    )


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


def _taps(axis: _Axis, method: _Method, real: DType) -> tuple[Tensor, Tensor]:
    """The indices and the weights of the inputs of each output, as `[taps, outputs]`."""
    top, bottom = axis.scale
    radius: Dim = RADIUS[method.mode]
    if method.antialias:
        radius = dim.maximum(dim.ceil_divide(radius * bottom, dim.maximum(top, 1)), radius)
    at = _coordinates(axis, method.transform, real)
    if method.mode == "linear" and not method.antialias:
        at = p.minimum(p.maximum(at, 0), axis.old - 1)
    whole = p.apply("floor", at) + p.cast(p.iota(2 * radius, 0, 2) + (1 - radius), real)
    offset = (whole - at) * p.minimum(_scale(axis, real), 1) if method.antialias else whole - at
    weights = filter_weight(method.mode, offset, method.cubic_a)
    if method.exclude_outside:
        weights = p.where((whole >= 0) & (whole < axis.old), weights, 0)
    if method.antialias or method.exclude_outside:
        total = p.reduce("add", weights, [0])
        weights = weights / p.where(p.equal(total, 0), 1, total)
    return buffered(clamped_index(whole, axis.old), 2, 2), buffered(weights, 2, 2)


def _interpolate(x: Tensor, axis: _Axis, method: _Method) -> Tensor:
    indices, weights = _taps(axis, method, x.dtype)
    d, count = axis.position, indices.shape[0]
    if not method.antialias:
        terms = (
            p.take_along(x, {d: p.along(p.narrow(indices, 0, tap, 1), d, x.rank)})
            * p.along(p.narrow(weights, 0, tap, 1), d, x.rank)
            for tap in range(pin(count))
        )
        return functools.reduce(operator.add, terms)
    shape = (count, *(axis.new if other == d else 1 for other in range(x.rank)))
    samples = p.take_along(p.unsqueeze(x, [0]), {d + 1: p.reshape(indices, shape)})
    return p.reduce("add", samples * p.reshape(weights, shape), [0], keep=False)


def _pass_order(axis: _Axis) -> tuple[bool, int]:
    """Inner axes need indexed loads: do them while the tensor is smallest."""
    grows = typical(axis.new) >= typical(axis.old)
    return grows, -axis.position if grows else axis.position


def _resize(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    axes = [axis for axis in axes if axis.scale[0] != axis.scale[1] or axis.region is not None]
    for axis in axes:
        has_source = dim.either(dim.less(0, axis.old), dim.equal(axis.new, 0))
        require(has_source, "cannot resize the empty axis {} to {}", axis.position, axis.new)
    if not axes:
        return x
    if choice("mode", method.mode, "nearest", *RADIUS) == "nearest":
        return _nearest(x, axes, method)
    y = p.cast(x, arithmetic_type(x.dtype))
    for axis in sorted(axes, key=_pass_order):
        y = _interpolate(y, axis, method)
    return rounded_to(y, x.dtype)


def _with_regions(axes: Sequence[_Axis], roi: Tensor | None) -> list[_Axis]:
    if roi is None:
        raise ShapeError(f"{_CROP} needs the input roi")
    roi = p.with_shape(roi, [2 * len(axes)], "roi")
    edges = [p.reshape(p.narrow(roi, 0, i, 1), ()) for i in range(2 * len(axes))]
    return [
        _Axis(axis.position, axis.old, axis.new, axis.scale, (edges[i], edges[len(axes) + i]))
        for i, axis in enumerate(axes)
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
        return _resize(x, changes, method)
    changes = _with_regions(changes, roi)
    y = _resize(x, changes, method)
    real = DType.float32 if mode == "nearest" else arithmetic_type(x.dtype)
    filler = rounded_to(p.full((), extrapolation_value, DType.float32), x.dtype)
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
    return _resize(x, _by_scales(x, range(x.rank), factors), _Method(mode))
