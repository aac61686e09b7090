"""Resize and Upsample.

Interpolation is separable, so it makes one pass for each axis:

    y[i] = sum(weights[tap, i] * x[indices[tap, i]] for tap in range(taps))
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops import integer_resize, resize_axes
from nxrt.ops.arguments import choice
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
from nxrt.ops.resize_axes import Axis, Method, coordinates, scale_of
from nxrt.primitives import Tensor
from nxrt.primitives.evaluate import numbers_of
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import typical
from nxrt.shape.guards import assume, pin, require
from nxrt.shape.rules import normalize_axes

_ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_TIE = 1e-6
"""As in ORT, a coordinate this near to a half counts as one."""


def _repeats(axis: Axis, method: Method) -> int | None:
    """If picking the nearest input just repeats each one: how often."""
    factor = dim.exact_quotient(*axis.scale) if isinstance(axis.scale, tuple) else None
    if not isinstance(factor, int) or axis.new != axis.old * factor:
        return None
    if method.transform in resize_axes.CENTRED:
        return factor if method.rounding.startswith("round") else None
    return factor if method.transform == "asymmetric" and method.rounding in ("", "floor") else None


def _nearest_index(axis: Axis, method: Method) -> Tensor:
    at, rounding = coordinates(axis, method.transform, DType.float32), method.rounding
    if not rounding:
        rounding = "floor" if assume(1 - axis.shrinks) else "ceil"
    whole = p.apply("ceil" if rounding == "ceil" else "floor", at)
    if rounding.startswith("round"):
        half = 0.5 + _TIE if rounding == "round_prefer_floor" else 0.5 - _TIE
        whole = p.where(at - whole >= half, whole + 1, whole)
    return buffered(clamped_index(whole, axis.old), dense_axes=1)


def _nearest(x: Tensor, axes: Sequence[Axis], method: Method) -> Tensor:
    counts = {a.position: n for a in axes if (n := _repeats(a, method)) is not None}
    if len(counts) == len(axes):
        factors = [counts.get(d, 1) for d in range(x.rank)]
        pairs = list(zip(x.shape, factors, strict=True))
        copies = p.view(x, [n for pair in pairs for n in pair], [{2 * d: 1} for d in range(x.rank)])
        return p.reshape(copies, [size * factor for size, factor in pairs])
    return p.take_along(
        x, {a.position: p.along(_nearest_index(a, method), a.position, x.rank) for a in axes}
    )


def _taps(axis: Axis, method: Method, real: DType) -> tuple[Tensor, Tensor]:
    """The indices and the weights of the inputs of each output, as `[taps, outputs]`."""
    at = coordinates(axis, method.transform, real)
    if method.mode == "linear" and not method.antialias:
        at = p.clip(at, 0, axis.old - 1)
    whole = resize_axes.tap_positions(at, axis, method)
    offset = (whole - at) * p.minimum(scale_of(axis, real), 1) if method.antialias else whole - at
    weights = filter_weight(method.mode, offset, method.cubic_a)
    if method.exclude_outside:
        weights = p.where((whole >= 0) & (whole < axis.old), weights, 0)
    if method.antialias or method.exclude_outside:
        total = p.reduce("add", weights, [0])
        weights = weights / p.where(p.equal(total, 0), 1, total)
    # A weight of 0 still turns a NaN or an infinity into NaN, so read only what ORT reads.
    if method.antialias:
        first, last = filter_span(method.mode, at, scale_of(axis, real))
        whole = p.clip(whole, first, last)
    elif method.mode == "linear":
        weights = p.where(at < axis.old - 1, weights, 0.5)
    return buffered(clamped_index(whole, axis.old), 2, 2), buffered(weights, 2, 2)


def _interpolate(x: Tensor, axis: Axis, method: Method) -> Tensor:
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


def _pass_order(axis: Axis) -> tuple[bool, int]:
    """A sort key. Shrinking goes first, and inner axes, which gather, see the smallest tensor."""
    grows = typical(axis.new) >= typical(axis.old)
    return grows, -axis.position if grows else axis.position


def _resize(x: Tensor, axes: Sequence[Axis], method: Method) -> Tensor:
    """Resamples `x` along each of `axes`, which `changing_axes` has picked."""
    is_empty = dim.equal(dim.product(axis.new for axis in axes), 0)
    for axis in axes:
        has_source = dim.either(dim.less(0, axis.old), is_empty)
        require(has_source, "cannot resize the empty axis {} to {}", axis.position, axis.new)
    if not axes:
        return x
    if choice("mode", method.mode, "nearest", *RADIUS) == "nearest":
        return _nearest(x, axes, method)
    # ORT has no plain cubic kernel for int32, so there the specification holds.
    has_ort_kernel = method.mode != "cubic" or method.antialias or x.dtype is not DType.int32
    if x.dtype in integer_resize.TYPES and has_ort_kernel:
        return integer_resize.interpolate(x, axes, method)
    y = p.cast(x, arithmetic_type(x.dtype))
    for axis in sorted(axes, key=_pass_order):
        y = _interpolate(y, axis, method)
    return rounded_to(y, x.dtype)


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
    transform = coordinate_transformation_mode
    choice("coordinate_transformation_mode", transform, *resize_axes.TRANSFORMS)
    rounding = choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    method = Method(
        mode, transform, rounding, bool(antialias), bool(exclude_outside), cubic_coeff_a
    )
    positions = normalize_axes(axes or range(x.rank), x.rank)
    scales, sizes = (None if t is None or t.size == 0 else t for t in (scales, sizes))
    if scales is not None and sizes is None:
        changes = resize_axes.by_scales(x, positions, numbers_of(scales))
    elif sizes is not None and scales is None:
        changes = resize_axes.by_sizes(x, positions, sizes, keep_aspect_ratio_policy)
    else:
        raise ShapeError("it needs either scales or sizes")
    is_crop = transform == "tf_crop_and_resize"
    changes = resize_axes.with_regions(x, changes, roi) if is_crop else changes
    changes = resize_axes.changing_axes(x, changes, method)
    y = _resize(x, changes, method)
    if not is_crop:
        return y
    real, filler = DType.float32, p.full((), extrapolation_value, DType.float32)
    if x.dtype in integer_resize.TYPES:
        filler = p.cast(p.cast(filler, DType.int32), x.dtype)
    else:
        real = real if mode == "nearest" else arithmetic_type(x.dtype)
        filler = rounded_to(filler, x.dtype)
    for axis in changes:
        at = p.along(coordinates(axis, transform, real), axis.position, x.rank)
        y = p.where((at < 0) | (at > axis.old - 1), filler, y)
    return y


@op("Resize", since=10)
@op(since=7)
def Upsample(
    x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: tuple[float, ...] = ()
) -> Tensor:
    factors = scales if given is None else numbers_of(given)
    changes, method = resize_axes.by_scales(x, range(x.rank), factors), Method(mode)
    return _resize(x, resize_axes.changing_axes(x, changes, method), method)
