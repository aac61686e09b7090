"""Gives softmax and the norms a second kernel, for runs in which a free length turns out short.

The usual kernel has a row's elements in its lanes, and waits for each reduction in turn. The second
has a row in each lane. Both are compiled with the session, and the sizes of a run choose one.
"""

from __future__ import annotations

from collections.abc import Iterable

from nxrt.compiler.fusion.nest import fold_loops, is_short, make_nest
from nxrt.compiler.fusion.scalars import folds_in
from nxrt.compiler.fusion.steps import LoopStep, Step
from nxrt.shape import dim

_SHORT_ROW = 16
"""From this length on, the usual kernel is the faster."""


def _alternatives(step: LoopStep) -> list[LoopStep]:
    nest, value = step.nest, step.store.value
    if nest.divisible or not nest.item.loops or [x.vectorised for x in nest.inner] != [True]:
        return [step]
    (*outer, rows), [along], folds = nest.item.loops, nest.inner[0].loops, folds_in(value)
    lengths = [[loop.size for loop in fold_loops(fold)] for fold in folds]
    is_chain = len(folds) > 1 and all(each == [along.size] for each in lengths)
    if not is_chain or is_short(rows) or any(fold.slides for fold in folds):
        return [step]
    # A length that is computed from others, such as an image's area, is seldom short.
    if (length := dim.as_atom(along.size)) is None or length.op != "size":
        return [step]
    in_lanes = make_nest(value, nest.destination, (), outer, [rows, along], rows, 1)
    chosen = dim.less(along.size, _SHORT_ROW)
    return [LoopStep(step.store, nest, 1 - chosen), LoopStep(step.store, in_lanes, chosen)]


def provide_for_short_rows(steps: Iterable[Step]) -> list[Step]:
    return [
        x for step in steps for x in (_alternatives(step) if isinstance(step, LoopStep) else [step])
    ]
