"""Class probabilities from those of each pair: the second method of Wu, Lin and Weng (2004).

It minimises `p @ q @ p` where `sum(p) == 1`, one coordinate at a time. It stops early, and where
it stops shows in the result, so the threshold is libsvm's and ORT's.
"""

from __future__ import annotations

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import larger
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value, Variable, loop, repeat_while, when
from nxrt.kernels.specs.forests import Couple

_MOST_ROUNDS = 100
_TOLERANCE = 0.005


def _fill_matrix(q: Pointer, pairs: Pointer, classes: Value) -> None:
    with loop(0, classes) as i:
        store(q + i * (classes + 1), i.constant(0, DType.float32))
    pair = Variable(classes.constant(0))
    with loop(0, classes) as i, loop(i + 1, classes) as j:
        wins = load(pairs + pair.value)
        for own, other, loses in ((i, j, 1 - wins), (j, i, wins)):
            diagonal = q + own * (classes + 1)
            store(diagonal, load(diagonal) + loses * loses)
            store(q + (own * classes + other), -(wins * (1 - wins)))
        pair.value += 1


def _improve(p: Pointer, q: Pointer, qp: Pointer, pqp: Variable, classes: Value) -> None:
    with loop(0, classes) as i:
        diagonal = load(q + i * (classes + 1))
        step = (pqp.value - load(qp + i)) / diagonal
        store(p + i, load(p + i) + step)
        total = 1 + step
        pqp.value = (pqp.value + step * (step * diagonal + 2 * load(qp + i))) / total / total
        with loop(0, classes) as j:
            store(qp + j, (load(qp + j) + step * load(q + (i * classes + j))) / total)
            store(p + j, load(p + j) / total)


@lanewise
def _couple_row(row: Value, args: Couple) -> None:
    classes, zero = args.classes, row.constant(0, DType.float32)
    p, qp = args.y + row * classes, args.room + row * classes * (classes + 1)
    q, count = qp + classes, classes.to(DType.float32)
    _fill_matrix(q, args.pairs + row * (classes * (classes - 1) // 2), classes)
    with loop(0, classes) as i:
        store(p + i, 1 / count)
    rounds_left = Variable(row.constant(_MOST_ROUNDS))
    with repeat_while(lambda: rounds_left.value > 0):
        pqp, error = Variable(zero), Variable(zero)
        with loop(0, classes) as i:
            total = Variable(zero)
            with loop(0, classes) as j:
                total.value += load(q + (i * classes + j)) * load(p + j)
            store(qp + i, total.value)
            pqp.value += load(p + i) * total.value
        with loop(0, classes) as i:
            error.value = larger(error.value, abs(load(qp + i) - pqp.value))
        goes_on = error.value >= _TOLERANCE / count
        rounds_left.value = (rounds_left.value - 1) * goes_on.to(DType.int64)
        with when(goes_on):
            _improve(p, q, qp, pqp, classes)


def couple(start: int, stop: int, args: Couple) -> int:
    for row in range(start, stop):
        _couple_row(row, args)
    return 0
