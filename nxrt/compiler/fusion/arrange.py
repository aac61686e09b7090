"""Loop ordering: which loop goes outside, which is vectorised, and which is unrolled and jammed.

loops   = the output's axes by falling stride, coalesced where possible
rows    = the loops that every reduction depends on; they go outside, and threads share them
vector  = a loop with contiguous accesses, or none if the reductions are vectorised instead
blocked = a row loop whose iterations share loads, or hide each other's latency
"""

from __future__ import annotations

from collections.abc import Sequence

from nxrt.compiler.fusion.indexing import Affine, Axis, Loop, count, merge_axes, outermost_first
from nxrt.compiler.fusion.nest import (
    Nest,
    dominant_access,
    fold_loops,
    is_short,
    is_unrolled,
    make_nest,
    positions,
    reject_repeats,
    slide_along,
)
from nxrt.compiler.fusion.row_reuse import reuse_row
from nxrt.compiler.fusion.scalars import Fold, Load, MustStore, Scalar, folds_in, reachable
from nxrt.shape import dim
from nxrt.shape.dim import typical

_FEW_ITEMS, _LONG_ITEM = 8, 1 << 16
ROWS_IN_LANES = 64
"""About how many rows make one work item, when each lane holds a different row."""
_MANY_RUNS = 256
_BRIEF_ROW = 64
"""A row this short is bound by the latency of its reductions, not by memory."""


def _bounds_a_fold(loop: Loop, value: Scalar) -> bool:
    """Whether the bounds of some reduction depend on `loop`."""
    for fold in folds_in(value):
        deciding = [slide.position for slide in fold.slides if slide.is_padded]
        if any(loop.step(x) != 0 for x in (*deciding, *(fold.portion or ())[:1])):
            return True
    return False


def _sums_rows(fold: Fold, loop: Loop) -> bool:
    """Whether a fold weighs rows that are contiguous along `loop` by factors that are scalars."""
    reads = [x for x in reachable(fold.operands) if isinstance(x, Load) and x.axes & set(fold.over)]
    steps = {loop.step(x.position) for x in reads}
    return steps == {0, 1} and not fold.slides and not any(x.operands for x in reads)


def _choose_vector(loops: list[Loop], rows: list[Loop], folds: list[Fold]) -> Loop | None:
    """The loop to vectorise, or None to leave the lanes to the reductions."""
    usable = [loop for loop in loops if not is_short(loop)] or loops
    along_row = next((loop for loop in reversed(usable) if loop not in rows), None)
    if not folds or not usable:
        return usable[-1] if usable else None
    fold = max(folds, key=lambda fold: typical(count(fold.over)))
    access, innermost = dominant_access(fold.operands[0]), fold_loops(fold)[-1]
    if usable[-1] in rows and not is_short(usable[-1]) and _sums_rows(fold, usable[-1]):
        return usable[-1]
    if access is not None:
        for loop in reversed(usable):
            if loop in rows and typical(loop.step(access.position)) == 1 and not is_short(loop):
                return loop
        is_contiguous = typical(innermost.step(access.position)) == 1
        if (fold.slides or is_unrolled(innermost) or not is_contiguous) and usable[-1] in rows:
            return usable[-1]
    return along_row


def crossing(loops: Sequence[Loop], vector: Loop, accesses: Sequence[Affine]) -> Loop | None:
    """For an access that is strided along `vector`, the loop along which it is contiguous."""
    scattered = [x for x in accesses if abs(typical(vector.step(x))) > 1]
    return next((loop for x in scattered for loop in loops if typical(loop.step(x)) == 1), None)


def shares_reads(loop: Loop, value: Scalar, along: Loop | None = None) -> bool:
    """Whether a reduction has a load that is invariant in `loop`, which unrolling would share.

    With `along`, only a load that moves with that loop counts.
    """
    for fold in folds_in(value):
        reads = (x for x in reachable(fold.operands) if isinstance(x, Load))
        reads = (x for x in reads if along is None or along.axes[-1] in x.axes)
        if any(x.axes & set(fold.over) and loop.axes[-1] not in x.axes for x in reads):
            return True
    return False


def _choose_blocked(
    value: Scalar, destination: Affine, rows: list[Loop], rest: list[Loop], vector: Loop | None
) -> Loop | None:
    folds = folds_in(value)
    others = [loop for loop in reversed(rows) if loop is not vector]
    if windows := [fold for fold in folds if fold.slides]:
        sliding = (loop for loop in others if all(slide_along(x, loop) for x in windows))
        return None if vector is None else next(sliding, None)
    others = [loop for loop in others if not _bounds_a_fold(loop, value)]
    if vector is None:
        return others[0] if others and not rest else None
    if vector in rest:
        is_brief = isinstance(vector.size, int) and vector.size <= _BRIEF_ROW and len(rest) == 1
        return others[0] if others and is_brief else None
    access = dominant_access(value)
    is_affine = access is not None and not access.operands and not folds
    accesses = [destination, *([access.position] if access and is_affine else [])]
    reusing = [loop for loop in others if not rest and shares_reads(loop, value)]
    # A shared vector saves more than a shared scalar.
    reusing.sort(key=lambda loop: not shares_reads(loop, value, vector))
    return crossing(others, vector, accesses) or next(iter(reusing), None)


def arrange(value: Scalar, destination: Affine, axes: Sequence[Axis]) -> Nest:
    loops = merge_axes(outermost_first(axes, destination), [destination, *positions(value)])
    folds = [x for x in folds_in(value) if x.axes <= set(axes)]
    rows = [loop for loop in loops if all(loop.axes[0] in fold.axes for fold in folds)]
    rest = [loop for loop in loops if loop not in rows]
    vector = _choose_vector([x for x in loops if not _bounds_a_fold(x, value)], rows, folds)
    blocked = _choose_blocked(value, destination, rows, rest, vector)
    shared = [loop for loop in rows if loop not in (vector, blocked)]
    divisible = [loop for loop in (blocked, vector) if loop is not None and loop in rows]
    inner = [loop for loop in rest if loop is not vector] + [x for x in rest if x is vector]
    # Short loops sink inside the vector loop, so that a cache line is written in one visit.
    after_vector = loops[loops.index(vector) + 1 :] if vector in rows else []
    while shared and shared[-1] in after_vector and is_short(shared[-1]):
        inner.insert(0, shared.pop())
    inner = divisible + inner
    return make_nest(value, destination, (), shared, inner, vector, len(divisible), blocked)


def _is_lopsided(nest: Nest) -> bool:
    """Whether its rows are so few and long that most threads would have nothing to do."""
    cut, along = nest.inner[: nest.divisible], nest.inner[nest.divisible :]
    rows = typical([nest.item, *cut][-1].trips)
    together = min((typical(x.length) for x in cut if x.vectorised), default=1)
    together = max(min(together, ROWS_IN_LANES), 1)
    length = typical(dim.product(block.length for block in along))
    return rows < _FEW_ITEMS * together and length * together > _LONG_ITEM


def is_interleaved(fold: Fold) -> bool:
    """Whether a long reduction's short runs alternate with other rows', as in NHWC GroupNorm."""
    access, (*outer, run) = dominant_access(fold.operands[0]), fold_loops(fold)
    if access is None or fold.slides or not isinstance(run.size, int) or run.size >= _BRIEF_ROW:
        return False
    has_neighbours = any(access.position.step(axis) == run.size for axis in fold.axes)
    is_long = typical(count(outer)) >= _MANY_RUNS
    return run.step(access.position) == 1 and has_neighbours and is_long


def _scatters(nest: Nest) -> bool:
    steps = (x.loops[0].step(nest.destination) for x in nest.inner if x.vectorised)
    return any(abs(typical(step)) > 1 for step in steps)


def plan_nest(value: Scalar, destination: Affine, axes: Sequence[Axis]) -> Nest:
    """`arrange`, then row reuse. Raises `MustStore` for a tensor that is better materialized."""
    nest = arrange(value, destination, axes)
    folds = [x for x in folds_in(value) if x.axes <= set(axes)]
    is_chain = len(nest.inner) > nest.divisible and all(fold is not value for fold in folds)
    if folds and is_chain and (_is_lopsided(nest) or any(map(is_interleaved, folds))):
        statistic = min(folds, key=lambda fold: len(fold.axes)).tensor
        raise MustStore(statistic, "its rows are too few to share out, or lie interleaved")
    # Windows need the blocked loop for themselves, so a change of layout takes its own step.
    windows = [fold for fold in folds if fold.slides and fold is not value]
    if windows and _scatters(nest):
        raise MustStore(windows[0].tensor, "its reader changes the layout, which windows cannot")
    nest = reuse_row(nest)
    reject_repeats(nest)
    return nest
