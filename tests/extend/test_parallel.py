"""Which inputs the threads of a parallel kernel share out."""

import numba
import numpy as np
import pytest

import nxrt
from nxrt.extend.rows import paired_inputs
from tests import support
from tests.extend.models import parse, run
from tests.support import assert_close, random

ROWS = 4096


def row_dot(a, b, y):
    for i in range(a.shape[0]):
        y[i] = (a[i] * b[i]).sum()


def by_elements(a, b, y):
    rows, columns = a.shape
    for i in numba.prange(rows):
        total = 0.0
        for j in range(columns):
            total += a[i, j] if b is None else a[i, j] * b[i][j]
        y[i] = total


def bag(a, b, y):
    for i in range(len(y)):
        y[i] = b[a[i]].sum()


def nearest(a, b, y):
    for i in range(a.shape[0]):
        y[i] = np.inf
        for j in range(b.shape[0]):
            y[i] = min(y[i], abs(a[i] - b[j]).sum())


def whole_arrays(a, b, y):
    y[:] = (a * b).sum(1)


def by_columns(a, b, y):
    for i in range(a.shape[0]):
        y[i] = (a[i] * b[:, i]).sum()


def offsets(a, b, y):
    for i in range(a.shape[0]):
        y[i] = a[i, b[i] : b[i + 1]].sum()


def own_counter(a, b, y):
    k = 0
    for i in range(a.shape[0]):
        y[i] = (a[i] * b[k]).sum()
        k += 1  # noqa: SIM113


def row_and_table(a, b, y):
    for i in range(a.shape[0]):
        y[i] = (a[i] * b[i] - b[0]).sum()


def zipped(a, b, y):
    for i, (left, right) in enumerate(zip(a, b)):  # noqa: B905
        y[i] = (left * right).sum()


def over_the_second(a, b, y):
    for i in range(b.shape[0]):
        y[i] = (a[i] * b[i]).sum()


def reshaped(a, b, y):
    rows = b.reshape(-1, a.shape[1])
    for i in range(a.shape[0]):
        y[i] = (a[i] * rows[i]).sum()


def in_a_closure(a, b, y):
    for i in range(a.shape[0]):
        y[i] = sum([a[i, j] * b[i, j] for j in range(3)])


def by_a_helper(a, b, y):
    for i in range(a.shape[0]):
        y[i] = (a[i] * np.take(b, i)).sum()


def all_pairs(a, b, y):
    for i in range(a.shape[0]):
        for j in range(a.shape[0]):
            y[i] += (a[i] * b[j]).sum()


UNCLEAR = [
    *(whole_arrays, by_columns, offsets, own_counter, row_and_table, zipped, over_the_second),
    *(reshaped, in_a_closure, by_a_helper, all_pairs),
]


@pytest.mark.parametrize(
    ("function", "paired"),
    [
        *((function, {"a", "b"}) for function in (row_dot, by_elements)),
        *((function, {"a"}) for function in (bag, nearest)),
        *((function, None) for function in UNCLEAR),
    ],
)
def test_the_code_tells_paired_rows_from_a_table(function, paired):
    assert paired_inputs(function, ("a", "b"), ("a", "y")) == paired


def define(function, parallel):
    nxrt.kernel("my", "F", shape=lambda a, b: a[:1], dtypes="float32", parallel=parallel)(function)


def assert_row_sums(results, terms):
    assert_close(results, [terms.sum(1)], terms=np.linalg.norm(terms, axis=1))


def test_paired_rows_are_right_whether_or_not_they_are_as_many():
    define(row_dot, True)
    model = parse("g (float[N, D] a, float[M, D] b) => (float[N] y) { y = my.F(a, b) }")
    session, a = support.nxrt_session(model), random(ROWS, 64)
    for b in random(ROWS, 64, seed=1), random(ROWS + 9, 64):
        assert_row_sums(session.run(None, {"a": a, "b": b}), a * b[:ROWS])


def test_a_table_with_as_many_rows_stays_whole():
    define(bag, True)
    at, table = np.random.default_rng(0).integers(0, ROWS, (ROWS, 64)), random(ROWS)
    assert_row_sums(run("F", at, table), table[at])


def test_unclear_code_gets_whole_arrays():
    define(by_columns, True)
    a, b = random(ROWS, 64), random(64, ROWS)
    assert_row_sums(run("F", a, b), a * b.T)


def test_only_the_named_inputs_are_sliced():
    @nxrt.kernel("my", "F", shape=lambda table, a, b, c: a, parallel=["a", "b", "c"])
    def lengths(table, a, b, c, y):
        for i in range(len(y)):
            y[i, 0], y[i, 1], y[i, 2], y[i, 3] = a[i, 0] + b[i, 0], len(table), len(a), len(b)

    a, b = random(ROWS, 256), random(ROWS, 1)
    [y] = run("F", a, a, b)
    assert_close([y[:, 0]], [a[:, 0] + b[:, 0]])
    assert (y[:, 1] == ROWS).all() and (y[:, 2] == y[:, 3]).all() and (y[:, 2] < ROWS).all()
    with pytest.raises(Exception, match="same first axis"):
        run("F", a, a, b[1:])


@pytest.mark.parametrize("parallel", ["y", ("a", "c"), [0]])
def test_a_name_must_be_an_inputs(parallel):
    with pytest.raises(TypeError, match="no input of row_dot: choose from a, b"):
        define(row_dot, parallel)
