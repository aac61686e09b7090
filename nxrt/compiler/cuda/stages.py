"""Spreads rows that are too few and too long to keep a GPU busy over many blocks.

    partial[row, part] = fold(x[row, part * width : (part + 1) * width])
    total[row] = fold(partial[row, :])
    y[row, i] = f(x[row, i], total[row])

The parts follow from the sizes alone and nothing is added atomically, so results repeat exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

from nxrt.compiler.cuda.rows import Rows, rows_of
from nxrt.compiler.fusion.indexing import Axis, combine, count, row_major
from nxrt.compiler.fusion.scalars import Apply, Fold, Load, Rebuild, Scalar, like, replaced
from nxrt.compiler.fusion.steps import Store
from nxrt.compiler.fusion.storage import Buffer
from nxrt.geometry import Geometry
from nxrt.shape import dim
from nxrt.shape.dim import Dim

_FEWEST_PARTS = 4


class _Stages:
    """Stores that run in order, in the runs where `condition` is 1. In others they take no room."""

    def __init__(self, condition: Dim) -> None:
        self.stores: list[Store] = []
        self._condition = condition

    def stored(self, value: Scalar, written: Sequence[Axis], read: Sequence[Axis]) -> Scalar:
        size = dim.select(self._condition, count(written), 0)
        buffer = Buffer(value.dtype, size, reason="several blocks need one reduction")
        self.stores.append(Store(value, tuple(written), buffer, row_major(written)))
        return like(value, Load(buffer.dtype, (), row_major(read), buffer))

    def total(self, fold: Fold, term: Scalar, over: tuple[Axis, ...], rows: list[Axis]) -> Scalar:
        """Stores `fold`, with these terms in place of its own."""
        dtype = fold.dtype.compute
        total = self.stored(like(fold, Fold(dtype, (term,), fold.op, over)), rows, rows)
        return total if dtype is fold.dtype else like(fold, Apply(fold.dtype, (total,), "convert"))

    def ending_with(self, whole: Store, value: Scalar) -> list[Store]:
        return [*self.stores, Store(value, whole.axes, whole.buffer, whole.position)]


def _with_equal_rows(whole: Store) -> list[Store]:
    """A fold that several rows share, such as a global maximum, gets a store of its own."""
    rows, stages = rows_of(whole), _Stages(1)

    def rule(node: Scalar, rebuild: Rebuild) -> Scalar | None:
        if not (isinstance(node, Fold) and node.axes < set(rows.axes)):
            return None
        axes = [axis for axis in rows.axes if axis in node.axes]
        return stages.total(node, rebuild(node.operands[0]), node.over, axes)

    return stages.ending_with(whole, replaced(whole.value, rule))


def _in_parts(whole: Store, rows: Rows, stages: _Stages, least: int, most: Dim) -> list[Store]:
    """Each row has at `most` so many parts, of at `least` so many terms."""

    def rule(node: Scalar, rebuild: Rebuild) -> Scalar | None:
        if not (isinstance(node, Fold) and node in rows.folds):
            return None
        term, over, terms = rebuild(node.operands[0]), node.over, count(node.over)
        if dim.bounds(terms)[1] >= 2 * least:
            parts = dim.maximum(dim.minimum(terms // least, most), 1)
            written, read, width = Axis(parts), Axis(parts), dim.ceil_divide(terms, parts)
            portion = combine([(written.index(), width)]), width
            part = like(node, Fold(node.dtype.compute, (term,), node.op, over, portion=portion))
            layouts = (
                [x, *rows.axes] if rows.are_columns else [*rows.axes, x] for x in (written, read)
            )
            term, over = stages.stored(part, *layouts), (read,)
        if len(rows.axes) == len(whole.axes):
            return like(node, Fold(node.dtype, (term,), node.op, over))
        return stages.total(node, term, over, rows.axes)

    return stages.ending_with(whole, replaced(whole.value, rule))


def in_stages(whole: Store, geometry: Geometry) -> list[tuple[Dim, Store]]:
    """The stores that do the work of `whole`, each with 1 for the runs that need it, or else 0."""
    staged: list[tuple[Dim, Store]] = []
    for store in _with_equal_rows(whole):
        rows = rows_of(store)
        lanes = geometry.warp if rows.are_columns else geometry.threads
        least, at_once = lanes * geometry.warp, geometry.resident * geometry.threads // lanes
        are_few = dim.at_most(_FEWEST_PARTS * count(rows.axes), at_once)
        are_long = dim.at_most(_FEWEST_PARTS * least, rows.length)
        is_cut = dim.both(are_few, are_long) if rows.folds else 0
        if is_cut != 1:
            staged.append((1 - is_cut, store))
        if is_cut != 0:
            most = dim.floor_divide(at_once, dim.maximum(count(rows.axes), 1))
            staged += [(is_cut, x) for x in _in_parts(store, rows, _Stages(is_cut), least, most)]
    return staged
