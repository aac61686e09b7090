"""The geometry of a Resize: each axis's new length, and where each output lies in the input."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.arguments import choice, counts_of
from nxrt.ops.interpolation import RADIUS
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import MAX_SIZE, assume, require
from nxrt.shape.reals import Real

CENTRED = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"
TRANSFORMS = *CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"


@dataclass(frozen=True)
class Axis:
    """An axis of the input, with its length before and after."""

    position: int
    old: Dim
    new: Dim
    scale: tuple[Dim, Dim] | Real
    """A numerator and a denominator, or a run's float that is not 1. Not always `new / old`."""
    region: tuple[Tensor, Tensor] | None = None
    is_copied: Dim = 0
    """Whether ORT skips the axis, whatever its scale."""

    @property
    def is_identity(self) -> Dim:
        is_one = 0 if isinstance(self.scale, Real) else dim.equal(*self.scale)
        return dim.either(self.is_copied, is_one)

    @property
    def shrinks(self) -> Dim:
        return self.scale < 1 if isinstance(self.scale, Real) else dim.less(*self.scale)


@dataclass(frozen=True)
class Method:
    """Resize's attributes. The defaults are those of Upsample."""

    mode: str
    transform: str = "asymmetric"
    rounding: str = ""
    """Empty before opset 11: down when enlarging and up when shrinking, as in ORT."""
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75


def _scaled_length(length: Dim, scale: Real) -> Dim:
    """`floor(length * scale)`, with the product rounded to float32 as ORT's is."""
    if isinstance(known := scale.simplest(), float):
        numerator, denominator = known.as_integer_ratio()
        if 1 in (numerator, denominator):
            return length * numerator // denominator
    scaled = (Real.of(length).rounded(DType.float32) * scale).rounded(DType.float32)
    require(scaled < MAX_SIZE, "a length of {} is too large for a scale of {}", length, scale)
    return dim.clamp(scaled.truncated(), 0, MAX_SIZE)


def _by_scale(x: Tensor, position: int, scale: Real) -> Axis:
    old, is_one = x.shape[position], dim.equal(scale.bits, Real.of(1).bits)
    # ORT picks its method by the axes that are scaled. The batch and the channels hardly ever are.
    if assume(is_one) if position < min(2, x.rank - 2) else not assume(1 - is_one):
        return Axis(position, old, old, (1, 1))
    # Any smaller scale empties its axis just the same, but its fraction would not fit an int64.
    scale = scale.maximum(2.0**-37)
    known = scale.simplest()
    fraction = known.as_integer_ratio() if isinstance(known, float) else scale
    return Axis(position, old, _scaled_length(old, scale), fraction)


def by_scales(
    x: Tensor, positions: Sequence[int], scales: Sequence[Dim | float | Real]
) -> list[Axis]:
    factors = [Real.of(scale) for scale in scales]
    are_positive = (dim.both(factor > 0, factor < math.inf) for factor in factors)
    are_valid = dim.both(int(len(factors) == len(positions)), *are_positive)
    require(are_valid, "it needs {} positive scales, not {}", len(positions), factors)
    return [_by_scale(x, d, factor) for d, factor in zip(positions, factors, strict=True)]


def by_sizes(x: Tensor, positions: Sequence[int], sizes: Tensor, policy: str) -> list[Axis]:
    olds = [x.shape[d] for d in positions]
    news = counts_of(sizes, "the sizes", len(positions))
    choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        axes = []
        for d, old, new in zip(positions, olds, news, strict=True):
            # The batch and the channels hardly ever change.
            same = new == old or (d < min(2, x.rank - 2) and assume(dim.equal(new, old)))
            axes.append(Axis(d, old, old, (1, 1)) if same else Axis(d, old, new, (new, old)))
        return axes
    # All axes take one scale: the least or the greatest of `new / old`.
    top, bottom = news[0], olds[0]
    for new, old in zip(news[1:], olds[1:], strict=True):
        sides = new * bottom, top * old
        better = dim.less(*(sides if policy == "not_larger" else sides[::-1]))
        top, bottom = dim.select(better, new, top), dim.select(better, old, bottom)
    return [
        Axis(d, old, (2 * top * old + bottom) // dim.maximum(2 * bottom, 1), (top, bottom))
        for d, old in zip(positions, olds, strict=True)
    ]


def scale_of(axis: Axis, real: DType) -> Tensor:
    if isinstance(axis.scale, Real):
        return p.full((), axis.scale, real)
    top, bottom = axis.scale
    if isinstance(top, int) and isinstance(bottom, int) and bottom:
        return p.full((), top / bottom, real)
    return p.full((), top, real) / bottom


def coordinates(axis: Axis, transform: str, real: DType) -> Tensor:
    """Each output's coordinate in the input. As in ORT, an axis of scale 1 maps to itself."""
    i = p.cast(p.iota(axis.new), real)
    if axis.is_identity == 1:
        return i
    moved = _transformed(i, axis, transform)
    if axis.is_identity == 0:
        return moved
    return p.where(p.equal(p.full((), axis.is_identity, DType.int64), 1), i, moved)


def _transformed(i: Tensor, axis: Axis, transform: str) -> Tensor:
    """The `coordinate_transformation_mode`, in ORT's order of operations, so that ties agree."""
    real, scale = i.dtype, scale_of(axis, i.dtype)
    is_single = p.equal(p.full((), axis.new, DType.int64), 1)
    gaps = dim.maximum(axis.new - 1, 1)
    if axis.region is not None:
        start, end = (p.cast(edge, real) for edge in axis.region)
        spread = start * (axis.old - 1) + i * (end - start) * (axis.old - 1) / gaps
        return p.where(is_single, 0.5 * (start + end) * (axis.old - 1), spread)
    if transform == "align_corners":
        return i * (axis.old - 1) / gaps
    if transform not in CENTRED:
        return (i if transform == "asymmetric" else i + 0.5) / scale
    if transform == "half_pixel_symmetric":
        adjustment = p.full((), axis.new, real) / (scale * axis.old)
        offset = p.full((), axis.old, real) / 2 * (1 - adjustment)
        offset, i, scale = (p.cast(term, DType.float64) for term in (offset, i, scale))
        return p.cast(offset + (i + 0.5) / scale - 0.5, real)
    at = (i + 0.5) / scale - 0.5
    return p.where(is_single, 0, at) if transform == "pytorch_half_pixel" else at


def tap_positions(at: Tensor, axis: Axis, method: Method) -> Tensor:
    """The whole numbers that the filter may reach from each coordinate, as `[taps, outputs]`."""
    radius: Dim = RADIUS[method.mode]
    if method.antialias and isinstance(axis.scale, Real):
        radius = dim.maximum((Real.of(radius) / axis.scale).ceiling(), radius)
    elif method.antialias and isinstance(axis.scale, tuple):
        top, bottom = axis.scale
        radius = dim.maximum(dim.ceil_divide(radius * bottom, dim.maximum(top, 1)), radius)
    return p.apply("floor", at) + p.cast(p.iota(2 * radius, 0, 2) + (1 - radius), at.dtype)


def has_channels_last(x: Tensor, axes: Sequence[Axis]) -> bool:
    """Whether ORT takes the layout to be NHWC, which it infers from the axes that are scaled."""
    return x.rank == 4 and {axis.position for axis in axes} in ({1}, {1, 2})


def changing_axes(x: Tensor, axes: Sequence[Axis], method: Method) -> list[Axis]:
    """Drops the axes that Resize is known to leave as they are.

    ORT copies a tensor whose shape does not change, whatever the scales and the region. With
    antialiasing, and for cubic interpolation with the channels last, it does so for each axis.
    """
    unchanged = dim.both(*(dim.equal(axis.old, axis.new) for axis in axes))
    if not dim.varies(unchanged):
        if not assume(1 - unchanged):
            return []
        unchanged = 0
    axes = [axis for axis in axes if axis.is_identity != 1]
    by_axis = method.antialias or (method.mode == "cubic" and has_channels_last(x, axes))
    marked = (
        dataclasses.replace(axis, is_copied=dim.equal(axis.old, axis.new) if by_axis else unchanged)
        for axis in axes
    )
    return [axis for axis in marked if axis.is_identity != 1]


def with_regions(x: Tensor, axes: Sequence[Axis], roi: Tensor | None) -> list[Axis]:
    """Gives each axis its start and end from `roi`, for "tf_crop_and_resize"."""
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
