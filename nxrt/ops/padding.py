"""Ops that grow or crop a tensor at its borders."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.arguments import choice, counts_of, scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import normalize_axes, normalize_axis

Widths = Sequence[tuple[Dim, Dim]]
Strip = tuple[Dim, Dim, int]
"""A run along an axis: where it starts in the input, its length, and its step."""

_MAX_STRIP_AXES = 2
"""Borders on `n` axes take `3**n` copies. On more axes, one indexed load is cheaper to build."""


def _strips(length: Dim, before: Dim, after: Dim, mode: str) -> list[Strip]:
    left, right, step = {
        "edge": (0, length - 1, 0),
        "reflect": (before, length - 2, -1),
        "wrap": (length - before, 0, 1),
    }[mode]
    strips = (left, before, step), (0, length, 1), (right, after, step)
    return [strip for i, strip in enumerate(strips) if i == 1 or strip[1] != 0]


def _by_strips(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """Pads by joining views of `x`. No border may be wider than one copy of its axis."""
    strips = [_strips(n, *width, mode) for n, width in zip(x.shape, widths, strict=True)]

    def block(cell: tuple[int, ...]) -> Tensor:
        starts, shape, steps = zip(
            *(row[i] for row, i in zip(strips, cell, strict=True)), strict=True
        )
        return p.view(x, shape, [{axis: step} for axis, step in enumerate(steps)], starts)

    return p.join_blocks([[length for _, length, _ in row] for row in strips], block)


def _source_index(index: Tensor, length: Dim, mode: str) -> Tensor:
    """The index in range whose element fills the place `index`, which may lie outside."""
    if mode == "edge":
        return p.clip(index, 0, length - 1)
    period = dim.maximum(length if mode == "wrap" else 2 * length - 2, 1)
    index = p.apply("fmod", index, period)
    index = p.where(index < 0, index + period, index)
    return index if mode == "wrap" else p.minimum(index, period - index)


def _extend(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """Pads in the "edge", "reflect" or "wrap" mode."""
    grown = {axis: width for axis, width in enumerate(widths) if width != (0, 0)}
    within: Dim = 1
    for axis, width in grown.items():
        length, widest = x.shape[axis], dim.maximum(*width)
        has_source = dim.either(dim.less(0, length), dim.equal(widest, 0))
        require(has_source, f"mode {mode!r} cannot pad the empty axis {axis}")
        if mode != "edge":
            within = dim.both(within, dim.at_most(widest, length - (mode == "reflect")))
    if len(grown) <= _MAX_STRIP_AXES and assume(within):
        return _by_strips(x, widths, mode) if grown else x
    indices = {
        d: _source_index(p.iota(x.shape[d] + before + after, d, x.rank) - before, x.shape[d], mode)
        for d, (before, after) in grown.items()
    }
    return p.take_along(x, indices)


def _pad(
    x: Tensor, pads: Sequence[Dim], axes: Sequence[int], mode: str, value: Tensor | float
) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{len(pads)} pads do not suit {len(axes)} axes")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    # As in ORT, an axis that is named twice takes the later pads.
    for i, axis in enumerate(axes):
        widths[normalize_axis(axis, x.rank)] = pads[i], pads[len(axes) + i]
    problem = "pads {} remove more than a shape of {} holds", pads, x.shape
    shape = [length + sum(width) for length, width in zip(x.shape, widths, strict=True)]
    require(dim.both(*(dim.at_most(0, length) for length in shape)), *problem)
    if choice("mode", mode, "constant", "reflect", "edge", "wrap") == "constant":
        return p.pad_or_crop(x, widths, value)
    kept = [
        length + dim.minimum(before, 0) + dim.minimum(after, 0)
        for length, (before, after) in zip(x.shape, widths, strict=True)
    ]
    # An empty result needs nothing to copy from.
    has_sources = (dim.less(0, n) for n, width in zip(kept, widths, strict=True) if width != (0, 0))
    is_copied = dim.either(dim.both(*has_sources), dim.both(*(dim.less(0, n) for n in shape)))
    if not dim.varies(is_copied) and not assume(is_copied):
        return p.full([dim.maximum(length, 0) for length in shape], 0, x.dtype)
    for axis, (before, _) in enumerate(widths):
        require(dim.at_most(0, kept[axis]), *problem)
        x = p.narrow(x, axis, -dim.minimum(before, 0), kept[axis])
    return _extend(x, [(dim.maximum(a, 0), dim.maximum(b, 0)) for a, b in widths], mode)


@op("Pad", since=2)
def pad_by_attributes(
    x: Tensor, *, pads: tuple[int, ...], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(x, pads, range(x.rank), mode, p.full((), value, x.dtype))


@op(since=11)
def Pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    filler = 0 if value is None or value.size == 0 else scalar(value, "constant_value")
    positions = range(x.rank) if axes is None else p.ints_of(axes)
    return _pad(x, p.dims_of(pads), positions, mode, filler)


@op()
def CenterCropPad(x: Tensor, shape: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    axes = normalize_axes(axes or range(x.rank), x.rank)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, length in zip(axes, counts_of(shape, "the shape", len(axes)), strict=True):
        growth = length - x.shape[axis]
        before = dim.maximum(growth, 0) // 2 - dim.maximum(-growth, 0) // 2
        widths[axis] = before, growth - before
    return p.pad_or_crop(x, widths)
