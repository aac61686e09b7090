"""Rearranges the loop nests whose rows are short, or may turn out so.

The usual kernel has a row's elements in its lanes, and one row in an item. Where the length is
free, a second kernel has a row in each lane. Both are compiled with the session, and the sizes of
a run choose one. Where it is fixed and small, an item takes many rows.
"""

from __future__ import annotations

from collections.abc import Iterable

from nxrt.compiler.fusion.nest import fold_loops, is_short, make_nest
from nxrt.compiler.fusion.scalars import Load, folds_in
from nxrt.compiler.fusion.steps import LoopStep, Step
from nxrt.shape import dim

_SHORT_CHAIN, _SHORT_COPY = 16, 6
"""From these lengths on, the usual kernel is the faster."""
_LONGEST_FIXED = 32


def _break_even(step: LoopStep) -> int | None:
    """The length under which a second kernel gains enough to be worth compiling."""
    nest, value = step.nest, step.store.value
    if folds := folds_in(value):
        # Softmax and the norms wait for each reduction in turn.
        is_along = all([x.size for x in fold_loops(f)] == [nest.inner[0].length] for f in folds)
        is_chain = len(folds) > 1 and not nest.divisible and not any(x.slides for x in folds)
        return _SHORT_CHAIN if is_along and is_chain else None
    # A copy from an input to an output tends to be most of its partition's work.
    is_copy = isinstance(value, Load) and value.buffer.kind == "input" and not value.operands
    return _SHORT_COPY if is_copy and step.store.buffer.kind == "output" else None


def _alternatives(step: LoopStep) -> list[LoopStep]:
    nest, store = step.nest, step.store
    loops = [*nest.item.loops, *(x.loops[0] for x in nest.inner)]
    if len(loops) < 2 or not nest.inner or not nest.inner[-1].vectorised:
        return [step]
    *outer, rows, last = loops
    is_transposition = len(nest.inner) == 2 and nest.inner[0].blocked and not folds_in(store.value)
    if is_short(rows) or not (len(nest.inner) == 1 or is_transposition):
        return [step]
    if isinstance(last.size, int):
        if last.size > _LONGEST_FIXED or is_transposition or folds_in(store.value):
            return [step]
        by_rows = make_nest(store.value, store.position, (), outer, [rows, last], last, 1)
        return [LoopStep(store, by_rows)]
    # A length that is computed from others, such as an image's area, is seldom short.
    length = dim.as_atom(last.size)
    if length is None or length.op != "size" or (least := _break_even(step)) is None:
        return [step]
    in_lanes = make_nest(store.value, store.position, (), outer, [rows, last], rows, 1)
    chosen = dim.less(last.size, least)
    return [LoopStep(store, nest, 1 - chosen), LoopStep(store, in_lanes, chosen)]


def provide_for_short_rows(steps: Iterable[Step]) -> list[Step]:
    return [
        x for step in steps for x in (_alternatives(step) if isinstance(step, LoopStep) else [step])
    ]
