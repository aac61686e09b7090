"""Sliding windows: reductions that read their input without a padded copy, and im2col."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.primitives import tensor as t
from nxrt.primitives.operations import identity_of
from nxrt.primitives.tensor import Tensor
from nxrt.shape.dim import Dim, Shape, product, typical

_FEWEST_LANES = 4
_MOST_TERMS = 8192
"""A window is summed serially. A longer one stays a plain reduction, which is more accurate."""


class PlanarSum(t.Reduce):
    """A convolution's sum over channels and taps. Like a product, it gets a kernel of its own."""


class Windowed(Tensor):
    """Pooling or depthwise convolution: reduces `patches` of the first input, times the second.

    Positions in the padding are skipped, not read.
    """

    op: str
    axes: tuple[int, ...]
    patches: t.View
    padding: t.Assemble | None
    """`patches` and `padding` give only the geometry: the data comes from `inputs`."""
    slid: tuple[tuple[int, int], ...]
    """Each axis of the input that a window slides along, with that window's axis."""

    @property
    def margins(self) -> list[tuple[Dim, Dim]]:
        """The padding before and after each axis of the input."""
        if self.padding is None:
            return [(0, 0)] * self.source.rank
        sizes = zip(self.padding.corners[0], self.source.shape, self.padding.shape, strict=True)
        return [(before, whole - before - size) for before, size, whole in sizes]

    def can_skip_padding(self, strides: Shape) -> bool:
        """Whether a contiguous axis is unpadded, so that a vector is all inside or all outside."""
        axes = zip(self.source.shape, strides, self.margins, strict=True)
        return self.padding is None or any(
            stride == 1 and typical(size) >= _FEWEST_LANES and margin == (0, 0)
            for size, stride, margin in axes
        )

    @functools.cached_property
    def on_padded_copy(self) -> Windowed:
        assert self.padding is not None
        if (in_two := _outer_axes_first(self)) is not None:
            return in_two
        copy = dataclasses.replace(self.padding, inputs=(self.source, *self.padding.inputs[1:]))
        return dataclasses.replace(self, inputs=(copy, *self.inputs[1:]), padding=None)


def _outer_axes_first(x: Windowed) -> Windowed | None:
    """Separable pooling: reduce the outer axes in place, then pad and reduce the last one."""
    *outer, (last, window) = x.slid
    terms, (before, after) = dict(x.patches.steps[last]), x.margins[last]
    if not outer or len(x.inputs) > 1 or len(terms) != 2 or (before, after) == (0, 0):
        return None
    [position] = terms.keys() - {window}
    filler, rank = identity_of(x.op, x.patches.dtype), x.patches.rank
    margins = [(0, 0) if d == last else margin for d, margin in enumerate(x.margins)]
    sizes = dict(enumerate(x.patches.shape)) | {position: x.source.shape[last], window: 1}
    steps = [{position: 1} if d == last else dict(row) for d, row in enumerate(x.patches.steps)]
    offsets = [0 if d == last else offset for d, offset in enumerate(x.patches.offsets)]
    columns = p.view(p.pad(x.source, margins, filler), [*sizes.values()], steps, offsets)
    if (first := windowed(x.op, columns, [axis for _, axis in outer])) is None:
        return None
    padded = p.pad(
        first, [(before, after) if d == position else (0, 0) for d in range(rank)], filler
    )
    rows = p.view(
        padded,
        [x.patches.shape[d] if d == window else size for d, size in enumerate(x.shape)],
        [terms if d == position else {} if d == window else {d: 1} for d in range(rank)],
        [x.patches.offsets[last] if d == position else 0 for d in range(rank)],
    )
    assert isinstance(rows, t.View)
    return Windowed(x.dtype, x.shape, (padded,), x.op, (window,), rows, None, ((position, window),))


def _is_padding(x: Tensor, value: float) -> bool:
    if not isinstance(x, t.Assemble) or isinstance(x.source, t.Fill) or 0 in x.source.shape:
        return False
    return all(isinstance(piece, t.Fill) and piece.value == value for piece in x.inputs[1:])


def windowed(
    op: str, patches: Tensor, axes: Sequence[int], weights: Tensor | None = None
) -> Tensor | None:
    """Reduces `patches` as a `Windowed`, if they are padded, weighted or overlapping windows."""
    if not isinstance(patches, t.View) or not axes:
        return None
    if op == "add" and typical(product(patches.shape[axis] for axis in axes)) > _MOST_TERMS:
        return None
    source = patches.source
    padding = source if _is_padding(source, identity_of(op, patches.dtype)) else None
    assert padding is None or isinstance(padding, t.Assemble)
    slid = tuple((d, a) for d, terms in enumerate(patches.steps) for a, _ in terms if a in axes)
    if sorted(a for _, a in slid) != sorted(axes) or len(dict(slid)) != len(slid):
        return None
    shape = tuple(1 if d in axes else size for d, size in enumerate(patches.shape))
    inputs = source if padding is None else source.source, *([] if weights is None else [weights])
    result = Windowed(patches.dtype.compute, shape, inputs, op, tuple(axes), patches, padding, slid)
    if any(margin != (0, 0) and d not in dict(slid) for d, margin in enumerate(result.margins)):
        return None
    is_worth_it = padding is not None or weights is not None or _windows_overlap(result)
    return result if is_worth_it else None


def _windows_overlap(x: Windowed) -> bool:
    for d, window in x.slid:
        steps = {axis: typical(step) for axis, step in x.patches.steps[d]}
        reach = steps.pop(window) * typical(x.patches.shape[window])
        if any(0 < step < reach for step in steps.values()):
            return True
    return False


def im2col(
    x: t.Conv, image: Tensor, weights: Tensor, padding: Tensor | float = 0
) -> tuple[Tensor, Tensor]:
    """The operands of `x` as those of a matrix product for each group. The patches are a view.

    Patches are `[n, *space, *window, groups, channels]`, and weights `[groups, depth, filters]`.
    With channels last and the padding in place, each patch is a few runs of memory.
    """
    image, weights = p.move_axis(image, 1, -1), p.move_axis(weights, 1, -1)
    patches = p.sliding_windows(image, 1, x.windows, padding, dense=True)
    filters, *window, channels = weights.shape
    matrices = p.reshape(weights, (x.groups, filters // x.groups, product(window) * channels))
    patches = p.reshape(patches, (*patches.shape[:-1], x.groups, channels))
    return patches, p.move_axis(matrices, 1, 2)
