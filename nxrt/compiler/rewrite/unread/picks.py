"""Which rows of a tensor a Slice or a Gather picks, and where those rows lie in another tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nxrt import primitives as p
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import before_views, unrepeated
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape, product
from nxrt.shape.rules import dense_strides, with_size


@dataclass(frozen=True)
class Pick:
    """`count` of `total` rows: those in the vector `indices`, or else a slice."""

    total: Dim
    count: Dim
    start: Dim = 0
    step: Dim = 1
    indices: Tensor | None = None


@dataclass(frozen=True)
class Rows:
    """A pick in one tensor, whose `axes` together are `[outer, pick.total, inner]`."""

    pick: Pick
    axes: range
    outer: Dim = 1
    inner: Dim = 1

    def shape_of(self, x: Tensor) -> Shape:
        """The shape of `x` with only these rows. The last of `axes` holds them all."""
        ones, size = (1,) * (len(self.axes) - 1), self.outer * self.pick.count * self.inner
        return *x.shape[: self.axes.start], *ones, size, *x.shape[self.axes.stop :]

    def moved_to(self, first_axis: int) -> Rows:
        return replace(self, axes=range(first_axis, first_axis + len(self.axes)))

    def before_reshape(self, x: t.Reshape) -> Rows | None:
        """The same elements in the source. None if they are no rows of it."""
        shape, inner = x.source.shape, self.inner * product(x.shape[self.axes.stop :])
        for stop in range(1, len(shape) + 1):
            if (within := dim.exact_quotient(inner, product(shape[stop:]))) is not None:
                for start in reversed(range(stop)):
                    outer = dim.exact_quotient(product(shape[start:stop]), self.pick.total * within)
                    if outer is not None:
                        return Rows(self.pick, range(start, stop), outer, within)
                break
        return None


def select(x: Tensor, rows: Rows, indices: Tensor | None) -> Tensor:
    """Only these rows of `x`. `indices` stands for the pick's own."""
    pick, axis = rows.pick, rows.axes.start + 1
    before, after = x.shape[: rows.axes.start], x.shape[rows.axes.stop :]
    apart = p.reshape(x, (*before, rows.outer, pick.total, rows.inner, *after))
    if indices is None:
        picked = p.narrow(apart, axis, pick.start, pick.count, pick.step)
    else:
        picked = p.take_along(apart, {axis: p.along(indices, axis, apart.rank)})
    return p.reshape(picked, rows.shape_of(x))


def _sliced(x: t.View) -> Iterator[Rows]:
    uses = [axis for terms in x.steps for axis, _ in terms]
    for d, (total, start, terms) in enumerate(zip(x.source.shape, x.offsets, x.steps, strict=True)):
        if not terms and total != 1:
            yield Rows(Pick(total, 1, start), range(d, d + 1))
        elif len(terms) == 1:
            [(axis, step)] = terms
            is_broadcast = dim.bounds(step) == (0, 1)
            if x.shape[axis] != total and uses.count(axis) == 1 and not is_broadcast:
                yield Rows(Pick(total, x.shape[axis], start, step), range(d, d + 1))


def unsliced(x: t.View, rows: Rows, source: Tensor) -> Tensor:
    """`x`, from a source that holds only the rows that it picks."""
    d, steps = rows.axes.start, [dict(terms) for terms in x.steps]
    steps[d] = dict.fromkeys(steps[d], 1)
    return p.view(source, x.shape, steps, with_size(x.offsets, d, 0))


def _is_whole_axis(x: t.Take, d: int, axis: int) -> bool:
    """Whether `x` takes all of the source's axis `d` along `axis`, and nothing else there."""
    if not 0 <= axis < x.rank or x.shape[axis] != x.source.shape[d]:
        return False
    if x.shape[axis] == 1:
        return isinstance(before_views(x.inputs[1 + d]), t.Iota)
    own, *others = x.inputs[1 + d], *x.inputs[1 : 1 + d], *x.inputs[2 + d :]
    counts = isinstance(own, t.View) and (own.offsets, own.steps) == ((0,), (((axis, 1),),))
    is_shared = any(unrepeated(other).shape[axis] != 1 for other in others)
    return counts and isinstance(own.source, t.Iota) and not is_shared


def _gathered(x: t.Take) -> Iterator[Rows]:
    """Between the whole axes in front and behind, the indices together number a row."""
    shape, added = x.source.shape, x.rank - x.source.rank
    start, stop = 0, len(shape)
    while stop > start and stop + added > start and _is_whole_axis(x, stop - 1, stop - 1 + added):
        stop -= 1
    while start < min(stop, stop + added) and _is_whole_axis(x, start, start):
        start += 1
    if start == stop or 0 in x.shape:
        return
    places = [size if start <= d < stop + added else 1 for d, size in enumerate(x.shape)]
    parts = zip(x.inputs[1 + start : 1 + stop], dense_strides(shape[start:stop]), strict=True)
    first, *rest = (p.crop(i, places) if n == 1 else p.crop(i, places) * n for i, n in parts)
    indices = p.reshape(sum(rest, first), [product(places)])
    pick = Pick(product(shape[start:stop]), product(places), indices=indices)
    yield Rows(pick, range(start, stop))


def picks_of(x: Tensor) -> list[Rows]:
    """The rows of its source that `x` reads, once for each axis that it does not read whole."""
    if type(x) is t.View:
        return list(_sliced(x))
    return list(_gathered(x)) if type(x) is t.Take else []
