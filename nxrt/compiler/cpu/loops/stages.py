"""Splits a reduction in two stages, if it has too few results to give every thread work.

    partial[part, row] = reduce(x[row, part * width : (part + 1) * width])
    result[row] = reduce(partial[:, row])

The parts follow from the sizes alone, so the result is the same on any number of threads.
"""

from __future__ import annotations

from collections.abc import Iterable

from nxrt.compiler.fusion.arrange import ROWS_IN_LANES, arrange, is_interleaved
from nxrt.compiler.fusion.indexing import Affine, Axis, axes_of, combine, count, row_major
from nxrt.compiler.fusion.nest import Nest, fold_loops, longest
from nxrt.compiler.fusion.scalars import Fold, Load, Rebuild, Scalar, folds_in, like, replaced
from nxrt.compiler.fusion.steps import LoopStep, Step, Store
from nxrt.compiler.fusion.storage import Buffer
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

_ENOUGH_ITEMS = 64
_PART_ELEMENTS = 1 << 14
_PART_TERMS = 256
"""With fewer terms behind each partial result, adding those up would take noticeable time."""
_INTERLEAVED_TERMS = 1024
_WHOLE_VECTORS = 64


def _part_count(nest: Nest, fold: Fold) -> Dim:
    """How many parts to split a reduction into. 1 if a second stage is not worth its launch."""
    terms, results = count(fold.over), count(fold.axes)
    if is_interleaved(fold):
        # Neighbouring rows then go through each part together, while it is in the cache.
        return dim.maximum(terms // _INTERLEAVED_TERMS, 1)
    is_column = any(block.vectorised for block in nest.inner)
    items = dim.ceil_divide(results, ROWS_IN_LANES) if is_column else results
    if not (isinstance(items, int) or is_column or typical(terms) >= 2 * _PART_ELEMENTS):
        return 1
    wanted = dim.ceil_divide(_ENOUGH_ITEMS, dim.maximum(items, 1))
    if isinstance(items, int) and 4 * items > _ENOUGH_ITEMS:
        return 1
    most = dim.minimum(terms * results // _PART_ELEMENTS, terms // _PART_TERMS)
    parts = dim.maximum(dim.minimum(wanted, most), 1)
    return 1 if dim.bounds(parts)[1] == 1 else parts


def _split(fold: Fold, term: Scalar, parts: Dim, axes: list[Axis]) -> tuple[Store, Scalar]:
    """The store of a fold's partial results, and the fold of those."""
    loops = fold_loops(fold)
    loop = longest(loops)
    unit = _WHOLE_VECTORS if loop is loops[-1] else 1
    width = dim.maximum(dim.ceil_divide(loop.size, parts * unit), 1) * unit
    written, read = (Axis(dim.ceil_divide(loop.size, width)) for _ in range(2))
    result, results, dtype = row_major(axes), count(axes), fold.dtype.compute
    buffer = Buffer(dtype, written.size * results, reason="threads share out one long reduction")

    def position(part: Axis) -> Affine:
        return combine([(part.index(), results), (result, 1)])

    portion = combine([(written.index(), width)]), width
    partial = like(fold, Fold(dtype, (term,), fold.op, fold.over, portion=portion))
    total = like(fold, Load(dtype, (), position(read), buffer))
    if read.leaves():
        total = like(fold, Fold(fold.dtype, (total,), fold.op, (read,)))
    return Store(partial, (*written.leaves(), *axes), buffer, position(written)), total


def _stages(step: LoopStep) -> list[LoopStep]:
    nest, whole = step.nest, step.store
    folds = folds_in(whole.value)
    if len(nest.inner) > nest.divisible or any(fold.slides for fold in folds):
        return [step]
    rows = axes_of(loop for block in (nest.item, *nest.inner) for loop in block.loops)
    stores: list[Store] = []

    def rule(node: Scalar, rebuild: Rebuild) -> Scalar | None:
        if not isinstance(node, Fold) or node.axes != set(rows):
            return None
        if (parts := _part_count(nest, node)) == 1:
            return None
        store, total = _split(node, rebuild(node.operands[0]), parts, rows)
        stores.append(store)
        return total

    value = replaced(whole.value, rule)
    if not stores:
        return [step]
    stores.append(Store(value, whole.axes, whole.buffer, whole.position))
    return [LoopStep(x, arrange(x.value, x.position, x.axes)) for x in stores]


def split_reductions(steps: Iterable[Step]) -> list[Step]:
    return [x for step in steps for x in (_stages(step) if isinstance(step, LoopStep) else [step])]
