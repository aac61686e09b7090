"""Ops that read an image at fractional positions, which arrive as data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops import free_kernels
from nxrt.ops.arguments import choice, require_rank
from nxrt.ops.casts import widen
from nxrt.ops.convolution import with_bias, with_kernel
from nxrt.ops.interpolation import RADIUS, arithmetic_type, clamped_index, filter_weight, rounded_to
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim, product
from nxrt.shape.guards import require
from nxrt.shape.window import Window, slide, slide_loosely

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_FARTHEST = 2.0**62


def _reflected(at: Tensor, length: Dim, align_corners: bool) -> Tensor:
    low, span = (0.0, dim.maximum(length - 1, 1)) if align_corners else (-0.5, length)
    distance = abs(at - low)
    distance -= p.apply("floor", distance / (2 * span)) * (2 * span)
    return p.minimum(distance, 2 * span - distance) + low


def _corners(
    points: Sequence[Tensor], space: Sequence[Dim], mode: str, padding: str, align_corners: bool
) -> tuple[Tensor, Tensor | None]:
    """The pixels around each point and their weights, as `[corners, images, points]`.

    `points` holds a coordinate for each axis. A pixel is a row-major position, or the size of the
    image if it lies outside and counts as zero.
    """
    rank, radius = len(space), RADIUS.get(mode, 0)
    pixels, weights, inside = [], [], []
    for axis, (at, length) in enumerate(zip(points, space, strict=True)):
        if radius:
            taps = p.cast(p.iota(2 * radius, axis, rank + 2) + (1 - radius), at.dtype)
            whole = p.apply("floor", at) + taps
            weights.append(filter_weight(mode, taps - (at - p.apply("floor", at))))
        else:
            whole = p.apply("rint", at)
        if padding == "reflection":
            whole = p.apply("rint", _reflected(whole, length, align_corners))
        inside.append((whole >= 0) & (whole < length))
        pixels.append(clamped_index(whole, length) * product(space[axis + 1 :]))
    pixel = functools.reduce(operator.add, pixels)
    if padding == "zeros":
        pixel = p.where(functools.reduce(operator.and_, inside), pixel, product(space))
    shape = (max(2 * radius, 1) ** rank, *pixel.shape[-2:])
    pixel = buffered(p.reshape(pixel, shape), dense_axes=3)
    if not radius:
        return pixel, None
    return pixel, buffered(p.reshape(functools.reduce(operator.mul, weights), shape), dense_axes=3)


def _sample(
    x: Tensor,
    points: Sequence[Tensor],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Read `[images, channels, *space]` at `[images, points]`. The channels come out last."""
    (images, channels), space = x.shape[:2], x.shape[2:]
    pixels, weights = _corners(points, space, mode, padding, align_corners)
    # With the channels last, each corner is a run of memory. One more pixel holds the zeros.
    rows = p.move_axis(p.reshape(x, (images, channels, product(space))), 1, 2)
    rows = p.pad(rows, [(0, 0), (0, 1), (0, 0)], dense=True)
    values = p.take(rows, [p.iota(images, 0, 3), p.unsqueeze(pixels, [3]), p.iota(channels)])
    if weights is None:
        return p.squeeze(values, [0])
    return p.reduce("add", values * p.cast(p.unsqueeze(weights, [3]), x.dtype), [0], keep=False)


@op()
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_rank(x, 3)
    mode = choice("mode", _OLD_MODES.get(mode, mode), "nearest", *RADIUS)
    padding = choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    (images, channels), space, positions = x.shape[:2], x.shape[2:], grid.shape[1:-1]
    if grid.rank != x.rank:
        raise ShapeError(f"a grid of rank {grid.rank} does not suit an input of rank {x.rank}")
    require(dim.less(0, product(space)), "cannot sample an empty image of {}", space)
    grid = p.with_shape(grid, (images, *positions, len(space)), "the grid")
    grid = p.reshape(widen(grid), (images, product(positions), len(space)))
    points = []
    for axis, length in enumerate(space):
        unit = p.select(grid, 2, len(space) - 1 - axis) + 1
        at = unit * 0.5 * (length - 1) if align_corners else (unit * length - 1) * 0.5
        # ORT moves NaN, and what no integer could hold, to the image's first edge.
        at = p.where(abs(at) <= _FARTHEST, at, 0 if align_corners else -0.5)
        if padding == "border":
            # Past the filter's reach every sample is the border, however large the coordinate.
            at = p.clip(at, -1.5, p.full((), length, at.dtype) + 0.5)
        points.append(at)
    wide = x if mode == "nearest" else p.cast(x, arithmetic_type(x.dtype))
    y = _sample(wide, points, mode, padding, bool(align_corners))
    y = y if mode == "nearest" else rounded_to(y, x.dtype)
    return p.reshape(p.move_axis(y, 2, 1), (images, channels, *positions))


def _by_tap(x: Tensor, images: Dim, taps: Dim, positions: Dim) -> Tensor:
    """From `[images, taps, positions]`, in any shape, to `[images, positions * taps]`."""
    x = p.transpose(p.reshape(x, (images, taps, positions)), (0, 2, 1))
    return p.reshape(x, (images, positions * taps))


def _undeformed(windows: Sequence[Window], sizes: Sequence[Dim], axis: int, dtype: DType) -> Tensor:
    """Where a plain convolution reads along one axis, as `[*kernel, *positions]`."""
    window, rank = windows[axis], len(windows)
    start = p.iota(window.count, rank + axis, 2 * rank) * window.stride - window.before
    return p.cast(start + p.iota(sizes[axis], axis, 2 * rank) * window.dilation, dtype)


@op()
def DeformConv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: tuple[int, ...] = (),
    group: int = 1,
    kernel_shape: tuple[int, ...] = (),
    offset_group: int = 1,
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    weights = with_kernel(x, weights, kernel_shape)
    batch, space, wide = x.shape[0], x.shape[2:], x.dtype.compute
    channels, sizes = weights.shape[1] * group, weights.shape[2:]
    divides = dim.equal(channels % offset_group, 0) if min(group, offset_group) > 0 else 0
    require(divides, "{} channels do not divide into {} offset groups", channels, offset_group)
    windows = slide_loosely(space, sizes, strides, dilations, pads)
    counts = [window.count for window in windows]
    images, taps, positions = batch * offset_group, product(sizes), product(counts)
    offset = p.with_shape(offset, (batch, offset_group * taps * len(space), *counts), "offset")
    offset = p.reshape(p.cast(offset, wide), (images, *sizes, len(space), *counts))
    points = []
    for axis in range(len(space)):
        own = p.select(offset, 1 + len(space), axis)
        points.append(
            _by_tap(own + _undeformed(windows, sizes, axis, wide), images, taps, positions)
        )
    image = p.cast(p.with_shape(x, (batch, channels, *space), "the input"), wide)
    patches = _sample(p.reshape(image, (images, channels // offset_group, *space)), points)
    if mask is not None:
        mask = p.cast(p.with_shape(mask, (batch, offset_group * taps, *counts), "mask"), wide)
        patches *= p.unsqueeze(_by_tap(mask, images, taps, positions), [2])
    # What is left is a plain convolution whose window covers the taps of one position.
    patches = p.reshape(p.move_axis(patches, 2, 1), (batch, channels, positions, taps))
    filters = p.reshape(p.cast(weights, wide), (*weights.shape[:2], 1, taps))
    y = free_kernels.convolve(patches, filters, slide((positions, taps), (1, taps)), group)
    y = p.reshape(y, (*y.shape[:2], *counts))
    return p.cast(with_bias(y, None if bias is None else p.cast(bias, wide)), x.dtype)
