"""Pooling over regions of interest. How much work a region takes depends on the data."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops.arguments import choice
from nxrt.ops.interpolation import clamped_index
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.guards import assume, require

_MAX_SAMPLES = 1 << 28
"""In one bin. Without a limit, one wild coordinate would stall the run."""


def _pool_regions(
    operation: calls.AlignRegions | calls.MaxRegions,
    x: Tensor,
    images: Tensor,
    tables: list[Tensor],
    bins: tuple[int, ...],
) -> Tensor:
    batch, channels, height, width = x.shape
    images = p.check(images, (images > -1) & (images < batch), "a batch index is out of range")
    has_pixels = dim.less(0, height * width)
    if dim.varies(has_pixels):
        require(has_pixels, "cannot sample an empty image of {}", x.shape[2:])
    elif not assume(has_pixels):
        return p.full((images.size, channels, *bins), 0, x.dtype)
    pixels = p.move_axis(p.cast(x, x.dtype.compute), 1, -1)
    result = pixels.dtype, (images.size, *bins, channels)
    [y] = p.call(operation, [pixels, p.cast(images, DType.int64), *tables], [result])
    return p.cast(p.move_axis(y, -1, 1), x.dtype)


def _corners(x: Tensor, rois: Tensor, columns: int, bins: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The first and the last corner of each region, as `[regions, (y, x)]`."""
    if (x.rank, rois.rank) != (4, 2) or len(bins) != 2 or min(bins) < 1:
        raise ShapeError(
            "it needs an input of rank 4, rois of rank 2, and two positive output sizes"
        )
    rois = p.cast(p.with_shape(rois, (rois.shape[0], columns), "rois"), x.dtype.compute)
    return p.narrow(rois, 1, columns - 3, 2, -1), p.narrow(rois, 1, columns - 1, 2, -1)


@op()
def RoiAlign(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    bins, transform = (output_height, output_width), coordinate_transformation_mode
    choice("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    shift = 0.5 if node.version >= 16 and transform == "half_pixel" else 0.0
    first, last = (corner * spatial_scale - shift for corner in _corners(x, rois, 4, bins))
    extent = last - first if shift else p.maximum(last - first, 1)
    size = extent / p.constant(bins, extent.dtype)
    samples = p.maximum(p.apply("ceil", size), 0)
    if sampling_ratio > 0:
        samples = p.full(size.shape, sampling_ratio, size.dtype)
    rows, columns = (p.maximum(p.narrow(samples, 1, axis, 1), 1) for axis in (0, 1))
    is_modest = rows * columns <= _MAX_SAMPLES
    samples = p.check(samples, is_modest, "a region is too large or not a number")
    images = p.with_shape(batch_indices, rois.shape[:1], "batch_indices")
    largest = choice("mode", mode.lower(), "avg", "max") == "max"
    return _pool_regions(calls.AlignRegions(largest), x, images, [first, size, samples], bins)


@op()
def MaxRoiPool(
    x: Tensor, rois: Tensor, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0
) -> Tensor:
    scaled = (corner * spatial_scale for corner in _corners(x, rois, 5, pooled_shape))
    first, last = (p.apply("copysign", p.apply("floor", abs(at) + 0.5), at) for at in scaled)
    extent, edges = p.maximum(last - first + 1, 1), []
    for axis, count in enumerate(pooled_shape):
        origin, size = p.narrow(first, 1, axis, 1), p.narrow(extent, 1, axis, 1) / count
        bins = p.cast(p.iota(count), size.dtype)
        for edge in (p.apply("floor", bins * size), p.apply("ceil", (bins + 1) * size)):
            edges.append(clamped_index(origin + edge, x.shape[2 + axis] + 1))
    images = p.cast(p.squeeze(p.narrow(rois, 1, 0, 1), [1]), first.dtype)
    return _pool_regions(calls.MaxRegions(), x, images, edges, pooled_shape)
