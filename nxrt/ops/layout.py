"""Ops that move elements or describe shapes."""

from __future__ import annotations

import itertools

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.graph import Node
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
)


@op()
def Identity(x: Tensor) -> Tensor:
    return x


@op()
def Shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return p.sizes(x.shape[start:end])


@op(since=5)
def Reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return p.reshape(x, resolve_reshape(x.shape, p.dims_of(shape), bool(allowzero)))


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
    chosen = axes if given is None else p.ints_of(given)
    ones = (d for d, size in enumerate(x.shape) if not assume(1 - dim.equal(size, 1)))
    return p.squeeze(x, chosen or list(ones))


@op()
def Expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = p.dims_of(shape)
    require(dim.both(*(dim.at_most(0, size) for size in wanted)), "cannot expand to {}", wanted)
    return p.broadcast_to(x, broadcast_shapes(x.shape, tuple(dim.maximum(n, 0) for n in wanted)))


@op(since=4)
def Concat(*parts: Tensor, axis: int) -> Tensor:
    return p.concatenate(parts, axis)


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
    for axis, start, end, step in zip(
        normalize_axes(axes, x.rank), starts, ends, steps, strict=True
    ):
        first, length = resolve_slice(x.shape[axis], start, end, step)
        x = p.narrow(
            x, axis, first, length, dim.select(dim.less(1, length), step, 1) if step != 1 else 1
        )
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
