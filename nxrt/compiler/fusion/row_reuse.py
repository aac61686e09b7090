"""Row reuse: a term that several passes over a row need is computed once, and kept in the output.

before                              after
total = sum(exp(x[i] - peak))       total = sum(y[i] := exp(x[i] - peak))    Spill
y[i] = exp(x[i] - peak) / total     y[i] = y[i] / total                      Reload
"""

from __future__ import annotations

from collections.abc import Hashable

from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.indexing import Affine, Loop, combine, row_major
from nxrt.compiler.fusion.nest import Block, Nest, cost, make_nest
from nxrt.compiler.fusion.scalars import Rebuild, Scalar, folds_in, like, replaced, with_operands

_LEAST_SAVING = 4


def _value_numbers(block: Block, known: dict[Hashable, int]) -> dict[Scalar, int]:
    """Value numbering: statements get equal numbers if they differ only in the loop's counter."""
    [loop] = block.loops
    numbers: dict[Scalar, int] = {}
    for node in block.statements:
        operands = (numbers.get(x, x) for x in node.operands)
        parts: list[Hashable] = [type(node).__name__, node.dtype, *operands]
        if isinstance(node, scalars.Positioned):
            outer = tuple(term for term in node.position.terms if term[0] not in loop.axes)
            parts += [outer, node.position.offset, loop.step(node.position)]
        if isinstance(node, scalars.Load):
            parts += [node.buffer, node.strides]
        elif isinstance(node, scalars.Apply):
            parts += [node.op, node.detail]
        elif isinstance(node, scalars.Fold):
            parts.append(node)
        numbers[node] = known.setdefault(tuple(parts), len(known))
    return numbers


def _place_in_row(destination: Affine, row: Loop, along: Loop) -> Affine:
    outer = tuple(term for term in destination.terms if term[0] not in row.axes)
    index = row_major(along.axes)
    return combine([(Affine(outer, destination.offset), 1), (index, row.step(destination))])


def reuse_row(nest: Nest) -> Nest:
    """Reuses the term that saves most, among those of the output's type and shape."""
    dtype = nest.value.dtype
    vector = next((block for block in nest.inner if block.vectorised), None)
    if vector is None or vector.loops[0].step(nest.destination) != 1 or dtype.is_narrow_float:
        return nest
    if len(nest.inner) != nest.divisible + 1:
        return nest
    last, known = nest.inner[-1], dict[Hashable, int]()
    assert last.parent is not None
    bodies = last.parent.fold_bodies
    passes = {
        fold: {number: node for node, number in _value_numbers(bodies[fold][0], known).items()}
        for fold in folds_in(nest.value)
        if fold in bodies and not fold.slides
        if [body.loops[0].size for body in bodies[fold]] == [last.loops[0].size]
    }
    numbers = _value_numbers(last, known)

    def saving(node: Scalar) -> int:
        # Each element of the destination must have a value of its own.
        if node.dtype is not dtype or node.axes != nest.destination.axes:
            return 0
        return (cost(node, last) - 1) * sum(numbers[node] in terms for terms in passes.values())

    best = max(numbers, key=saving, default=None)
    if best is None or saving(best) < _LEAST_SAVING:
        return nest
    twins = {fold: terms[numbers[best]] for fold, terms in passes.items() if numbers[best] in terms}
    first, [row] = next(iter(twins)), last.loops
    places = {best: nest.destination} | {
        twin: _place_in_row(nest.destination, row, bodies[fold][0].loops[0])
        for fold, twin in twins.items()
    }

    def rule(node: Scalar, rebuild: Rebuild) -> Scalar | None:
        if node is twins[first]:
            term = with_operands(node, map(rebuild, node.operands))
            return like(node, scalars.Spill(dtype, (term,), places[node]))
        if node in places:
            return like(node, scalars.Reload(dtype, (rebuild(first),), places[node]))
        return None

    value, blocked = replaced(nest.value, rule), last.blocked_block
    loops = nest.top.loops, nest.item.loops, [block.loops[0] for block in nest.inner]
    unrolled = None if blocked is None else blocked.loops[0]
    return make_nest(value, nest.destination, *loops, vector.loops[0], nest.divisible, unrolled)
