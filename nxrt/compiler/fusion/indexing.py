"""Loop axes, and indices as affine functions of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape

_serials = itertools.count()


class Axis:
    """A loop counter. A reshape may split it into an outer and an inner part."""

    def __init__(self, size: Dim) -> None:
        self.size = size
        self.parts: tuple[Axis, Axis] | None = None
        self.serial = next(_serials)

    def leaves(self) -> list[Axis]:
        """The unsplit axes that it consists of, outermost first, without those of size 1."""
        if self.parts is None:
            return [] if self.size == 1 else [self]
        return [leaf for part in self.parts for leaf in part.leaves()]

    def index(self) -> Affine:
        return flatten([Affine(((leaf, 1),)) for leaf in self.leaves()], sizes(self.leaves()))


def sizes(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def count(parts: Iterable[Axis | Loop]) -> Dim:
    """The number of iterations of these axes or loops, nested in one another."""
    return dim.product(part.size for part in parts)


def row_major(axes: Sequence[Axis]) -> Affine:
    """The position in a dense array that has these axes."""
    return flatten([axis.index() for axis in axes], sizes(axes))


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    return [leaf for axis in axes for leaf in axis.leaves()]


@dataclass(frozen=True)
class Affine:
    """An affine index: `offset + sum(axis * step for axis, step in terms)`."""

    terms: tuple[tuple[Axis, Dim], ...] = ()
    offset: Dim = 0

    def step(self, axis: Axis) -> Dim:
        return next((step for own, step in self.terms if own is axis), 0)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.terms)


Index = tuple[Affine, ...]


def combine(parts: Iterable[tuple[Affine, Dim]], offset: Dim = 0) -> Affine:
    """`offset` plus the sum of each index times its factor."""
    steps: dict[Axis, Dim] = {}
    for part, factor in parts:
        offset = offset + part.offset * factor
        for axis, step in part.terms:
            steps[axis] = steps.get(axis, 0) + step * factor
    terms = sorted(steps.items(), key=lambda term: term[0].serial)
    return Affine(tuple(term for term in terms if term[1] != 0), offset)


def flatten(index: Sequence[Affine], shape: Sequence[Dim]) -> Affine:
    """The row-major position of an index."""
    return combine((part, dim.product(shape[d + 1 :])) for d, part in enumerate(index))


def reshape_groups(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """Pairs up runs of axes that hold the same elements: [6, 4] to [2, 3, 4] has two pairs."""
    start = 0, 0
    for i in range(1, len(before)):
        held = dim.product(before[start[0] : i])
        for j in range(start[1], len(after) + 1):
            if held != 0 and dim.product(after[start[1] : j]) == held:
                yield slice(start[0], i), slice(start[1], j)
                start = i, j
                break
    yield slice(start[0], None), slice(start[1], None)


class AxisSplit(Exception):
    """An axis was just split: indices built from it are stale."""


def unflatten(position: Affine, shape: Shape) -> Index | None:
    """Delinearization: the inverse of `flatten`, or None if it would need a division at run time.

    An axis that spans several dimensions is split: `i < 6` into [2, 3] becomes `3 * i0 + i1`.
    """
    index: list[Affine] = []
    for d in reversed(range(len(shape))):
        size = shape[d]
        if size == 1 or all(outer == 1 for outer in shape[:d]):
            index.append(Affine() if size == 1 else position)
            continue
        if size == 0:
            return None
        inner, outer = [], []
        for axis, step in position.terms:
            if (quotient := dim.exact_quotient(step, size)) is not None:
                outer.append((axis, quotient))
                continue
            inner_size = dim.exact_quotient(size, step)
            if inner_size is not None and dim.bounds(inner_size)[0] >= 0:
                outer_size = dim.exact_quotient(axis.size, inner_size)
                if outer_size is not None and outer_size not in (0, 1):
                    axis.parts = Axis(outer_size), Axis(inner_size)
                    raise AxisSplit
            inner.append((axis, step))
        if not inner and (rows := dim.exact_quotient(position.offset + 1, size)) is not None:
            index.append(Affine((), size - 1))
            position = Affine(tuple(outer), rows - 1)
            continue
        carried = dim.exact_quotient(position.offset, size)
        if carried is None:
            carried = position.offset // size if isinstance(size, int) else 0
        offset = position.offset - carried * size
        last = offset + sum((axis.size - 1) * step for axis, step in inner)
        is_natural = all(dim.bounds(x)[0] >= 0 for x in (offset, *(step for _, step in inner)))
        if not (is_natural and dim.known_at_most(last + 1, size)):
            return None
        index.append(Affine(tuple(inner), offset))
        position = Affine(tuple(outer), carried)
    return tuple(reversed(index))


@dataclass(frozen=True)
class Loop:
    """Adjacent axes, coalesced into one loop because every access is linear across them."""

    axes: tuple[Axis, ...]

    @property
    def size(self) -> Dim:
        return dim.product(sizes(self.axes))

    def step(self, index: Affine) -> Dim:
        return index.step(self.axes[-1])


def merge_axes(axes: Iterable[Axis], indices: Sequence[Affine]) -> list[Loop]:
    loops: list[Loop] = []
    for axis in axes:
        if loops and all(loops[-1].step(i) == i.step(axis) * axis.size for i in indices):
            loops[-1] = Loop((*loops[-1].axes, axis))
        else:
            loops.append(Loop((axis,)))
    return loops


def axes_of(loops: Iterable[Loop]) -> list[Axis]:
    return [axis for loop in loops for axis in loop.axes]


def outermost_first(axes: Sequence[Axis], position: Affine) -> list[Axis]:
    return sorted(axes, key=lambda axis: -abs(dim.typical(position.step(axis))))
