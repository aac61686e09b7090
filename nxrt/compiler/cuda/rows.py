"""Chooses how many threads fold each row of a reduction, from the sizes of each run."""

from __future__ import annotations

from typing import NamedTuple

from nxrt.compiler.cuda.operands import runs_along
from nxrt.compiler.cuda.source import main_read
from nxrt.compiler.fusion.indexing import Axis, count
from nxrt.compiler.fusion.scalars import Fold, folds_in
from nxrt.compiler.fusion.steps import Store
from nxrt.geometry import Geometry
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

_SHORT_ROW = 16


class Rows(NamedTuple):
    """The rows of a store: each has one result of every fold."""

    folds: list[Fold]
    axes: list[Axis]
    """These number the rows."""
    length: Dim
    """The most elements that a row folds, or writes."""
    are_columns: bool
    """Whether neighbours in memory belong to different rows."""

    def lanes(self, geometry: Geometry) -> tuple[Dim, Dim]:
        """How many threads share a row, one, a warp or a block, and that number's logarithm."""
        threads, warp = geometry.threads, geometry.warp
        is_alone = dim.at_most(self.length, min(_SHORT_ROW, warp))
        fits_warp = dim.at_most(self.length, warp**2)
        if self.are_columns:
            are_many = dim.at_most(geometry.processors * threads, count(self.axes))
            # A block keeps several columns, so that it uses all of each sector that it loads.
            is_alone, fits_warp = dim.either(dim.at_most(self.length, 2 * warp), are_many), 1

        def choose(one: int, of_warp: int, of_block: int) -> Dim:
            return dim.select(is_alone, one, dim.select(fits_warp, of_warp, of_block))

        return choose(1, warp, threads), choose(0, warp.bit_length() - 1, threads.bit_length() - 1)


def rows_of(store: Store) -> Rows:
    """A fold that depends on another's counter is a part of that one's terms, and is left out."""
    folds = [fold for fold in folds_in(store.value) if fold.axes <= set(store.axes)]
    axes = [axis for axis in store.axes if any(axis in fold.axes for fold in folds)]
    length = count(axis for axis in store.axes if axis not in axes)
    for fold in folds:
        length = dim.maximum(length, fold.portion[1] if fold.portion else count(fold.over))
    main = max(folds, key=lambda fold: typical(count(fold.over)), default=None)
    are_columns = main is not None and runs_along(main_read(main.operands[0]), axes, main.over)
    return Rows(folds, axes, length, are_columns)
