"""Ops that move elements or describe shapes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops.arguments import choice, counts_of, require_rank, scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import (
    broadcast_shapes,
    normalize_axes,
    normalize_axis,
    resolve_reshape,
    resolve_slice,
    with_size,
)


@op("OptionalGetElement")  # The optional values that nxrt takes are plain tensors, or omitted.
@op()
def Identity(x: Tensor) -> Tensor:
    return x


@op()
def OptionalHasElement(x: Tensor | None = None) -> Tensor:
    return p.full((), x is not None, DType.bool_)


@op()
def Shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return p.sizes(x.shape[start:end])


@op()
def Size(x: Tensor) -> Tensor:
    return p.reshape(p.sizes([x.size]), ())


@op(since=5)
def Reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return p.reshape(x, resolve_reshape(x.shape, p.dims_of(shape), allowzero == 1))


@op()
def Flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return p.reshape(x, (dim.product(x.shape[:axis]), dim.product(x.shape[axis:])))


@op()
def Transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return p.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op()
def Unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: tuple[int, ...] = ()) -> Tensor:
    return p.unsqueeze(x, axes if given is None else p.ints_of(given))


@op()
def Squeeze(x: Tensor, given: Tensor | None = None, *, axes: tuple[int, ...] = ()) -> Tensor:
    listed = axes if given is None else p.ints_of(given)
    chosen = sorted({normalize_axis(axis, x.rank) for axis in listed})
    ones = (d for d, size in enumerate(x.shape) if not assume(1 - dim.equal(size, 1)))
    return p.squeeze(x, chosen or list(ones))


@op()
def Expand(x: Tensor, shape: Tensor) -> Tensor:
    return p.broadcast_to(x, broadcast_shapes(x.shape, counts_of(shape, "the shape")))


@op(since=6)
def Tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = counts_of(repeats, "the repeats", x.rank)
    pairs = list(zip(counts, x.shape, strict=True))
    copies = p.view(x, [n for pair in pairs for n in pair], [{2 * d + 1: 1} for d in range(x.rank)])
    return p.reshape(copies, [count * size for count, size in pairs])


@op()
def DepthToSpace(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, block = _divided(channels, blocksize**2), (blocksize, blocksize)
    if choice("mode", mode, "DCR", "CRD") == "DCR":
        x = p.move_axis(p.reshape(x, (batch, *block, depth, height, width)), 3, 1)
    else:
        x = p.reshape(x, (batch, depth, *block, height, width))
    x = p.transpose(x, (0, 1, 4, 2, 5, 3))
    return p.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@op()
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, *space = _image_shape(x, blocksize)
    height, width = (_divided(length, blocksize) for length in space)
    x = p.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    order = (3, 5, 1) if choice("mode", mode, "DCR", "CRD") == "DCR" else (1, 3, 5)
    x = p.transpose(x, (0, *order, 2, 4))
    return p.reshape(x, (batch, channels * blocksize**2, height, width))


def _image_shape(x: Tensor, blocksize: int) -> tuple[Dim, ...]:
    if x.rank != 4 or blocksize < 1:
        raise ShapeError(f"it needs rank 4 and a positive block size, not {x.rank} and {blocksize}")
    return x.shape


def _divided(size: Dim, divisor: int) -> Dim:
    require(dim.equal(size % divisor, 0), "{} is no multiple of {}", size, divisor)
    return size // divisor


@op()
def Trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_rank(x, 2)
    height, width = x.shape[-2:]
    shift = p.full((), 0, DType.int64) if k is None else scalar(k, "k")
    edge = p.iota(height, 0, 2) + p.minimum(p.maximum(shift, -height), width)
    # Twice as many int32 indices fit a vector.
    fits = dim.less(height + width, 2**31)
    integer = DType.int32 if not dim.varies(fits) and assume(fits) else DType.int64
    column, edge = p.cast(p.iota(width, 1, 2), integer), p.cast(edge, integer)
    return p.where(column >= edge if upper else column <= edge, x, 0)


def _fit_together(parts: Sequence[Tensor], axis: int) -> Dim:
    """The condition that the parts have the same shape, but for `axis`."""
    first = parts[0]
    if any(part.rank != first.rank for part in parts):
        return 0
    others = [d for d in range(first.rank) if d != normalize_axis(axis, first.rank)]
    return dim.both(*(dim.equal(part.shape[d], first.shape[d]) for part in parts for d in others))


@op(since=4)
def Concat(*parts: Tensor, axis: int) -> Tensor:
    """As in ORT, the shape of an empty part need not suit the others."""
    fits = _fit_together(parts, axis)
    if dim.varies(fits) or assume(fits):
        return p.concatenate(parts, axis)
    filled = [part for part in parts if assume(dim.less(0, part.size))]
    shape = (filled or parts)[0].shape
    axis = normalize_axis(axis, len(shape))

    def suited(part: Tensor) -> Tensor:
        if part in filled or part.rank <= axis:
            return part
        # An empty part still adds its length, for which ORT leaves elements unset.
        wanted = with_size(shape, axis, part.shape[axis])
        return p.full(wanted, 0, part.dtype) if assume(dim.equal(dim.product(wanted), 0)) else part

    return p.concatenate(list(map(suited, parts)), axis)


@op(since=2)
def Split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: tuple[int, ...] = (),
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    length, count = x.shape[normalize_axis(axis, x.rank)], len(node.outputs)
    parts: list[Dim] = list(split) if given is None else p.dims_of(given)
    if not parts:
        share = dim.ceil_divide(length, count)
        parts = [share] * (count - 1) + [length - share * (count - 1) if num_outputs else share]
    fits = dim.both(dim.equal(sum(parts), length), *(dim.at_most(0, part) for part in parts))
    require(fits * (len(parts) == count), "cannot split {} into {}", length, parts)
    starts = itertools.accumulate(parts, initial=0)
    return [p.narrow(x, axis, s, dim.maximum(n, 0)) for n, s in zip(parts, starts, strict=False)]


def _slice(
    x: Tensor, starts: list[Dim], ends: list[Dim], axes: list[int], steps: list[Dim]
) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError("starts, ends, axes and steps differ in length")
    positions = normalize_axes(axes, x.rank)
    for axis, start, end, step in zip(positions, starts, ends, steps, strict=True):
        first, length = resolve_slice(x.shape[axis], start, end, step)
        x = p.narrow(x, axis, first, length, dim.select(dim.less(1, length), step, 1))
    return x


@op("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: tuple[int, ...], ends: tuple[int, ...], axes: tuple[int, ...] = ()
) -> Tensor:
    return _slice(x, list(starts), list(ends), list(axes), [])


@op(since=10)
def Slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    strides = [] if steps is None else p.dims_of(steps)
    bounds = p.dims_of(starts), p.dims_of(ends)
    return _slice(x, *bounds, [] if axes is None else p.ints_of(axes), strides)
