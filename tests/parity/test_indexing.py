"""Ops that read or write by index."""

import numpy as np
import pytest

from tests.parity.sweep import (
    SMALL_SIZES,
    between,
    compare,
    compare_models,
    fixed,
    ints,
    odd_shape,
    odd_tensor,
    odd_values,
    pick,
    plain_values,
    seeded,
)
from tests.support import parse
from tests.versions import recent_kernels

pytestmark = recent_kernels
REDUCTIONS = ["none", "max", *(pytest.param(r, marks=pytest.mark.slow) for r in ("add", "mul"))]


def indices(rng, rank, sizes=SMALL_SIZES):
    return between(rng, -2, 1, odd_shape(rng, rank, sizes))


@pytest.mark.parametrize(("axis", "rank"), [(0, 0), (-1, 2)])
def test_gather(axis, rank):
    rng = seeded("Gather")
    cases = [(odd_tensor(rng, 2), indices(rng, rank)) for _ in range(60)]
    compare("Gather", cases, axis=axis, least=20)


@pytest.mark.parametrize("axis", [0, -1])
def test_gather_elements(axis):
    rng = seeded("GatherElements")
    cases = [(odd_tensor(rng, 2), indices(rng, 2)) for _ in range(100)]
    compare("GatherElements", cases, axis=axis, least=20)


@pytest.mark.parametrize(
    ("batch_dims", "rank"), [(0, 2), (1, 3), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_gather_nd(batch_dims, rank):
    rng = seeded("GatherND")
    cases = [(odd_tensor(rng, 3), indices(rng, rank, (0, 1, 1, 2, 6))) for _ in range(150)]
    compare("GatherND", cases, batch_dims=batch_dims, least=20)


@pytest.mark.parametrize("symbolic", [True, False])
def test_gather_nd_from_one_table_for_a_batch(symbolic):
    case = plain_values(seeded("table"), (1, 4, 3)), ints([[0], [3]], [[2], [1]])
    compare("GatherND", [case, *fixed([case], 1)], batch_dims=1, symbolic=symbolic)


def test_a_bad_constant_index_is_harmless_in_a_branch_that_is_not_taken():
    model = parse(
        """g (float[n] x, bool c) => (float[?] y) { y = If(c) <
            then_branch = t () => (float[?] sum) { read = Gather(table, at)  sum = Add(x, read) },
            else_branch = e () => (float[?] negated) { negated = Neg(x) }> }""",
        table=np.float32([1, 2, 3]),
        at=ints(5, 7),
    )
    compare_models((model, {"x": np.float32([1, 2]), "c": np.array(c)}) for c in (False, True))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis):
    rng = seeded("ReverseSequence")
    x = [odd_tensor(rng, 3) for _ in range(60)]
    cases = [(each, between(rng, -1, 3, each.shape[1 - time_axis])) for each in x]
    compare("ReverseSequence", cases, time_axis=time_axis, batch_axis=1 - time_axis, least=10)


def element_updates(rng, count=100):
    for _ in range(count):
        at = indices(rng, 2)
        yield odd_values(rng, odd_shape(rng, 2, SMALL_SIZES)), at, odd_values(rng, at.shape)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_elements(reduction):
    cases = element_updates(seeded("ScatterElements"))
    compare("ScatterElements", cases, axis=-1, reduction=reduction, least=20)


def test_scatter():
    compare("Scatter", element_updates(seeded("Scatter")), opset=9, least=20)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter_nd(reduction):
    rng, cases = seeded("ScatterND"), []
    for _ in range(100):
        x, count, depth = odd_tensor(rng, 2), pick(rng, SMALL_SIZES), pick(rng, (0, 1, 1, 2))
        at = between(rng, -2, 1, (count, depth))
        cases.append((x, at, odd_values(rng, (count, *x.shape[depth:]))))
    compare("ScatterND", cases, reduction=reduction, least=40)


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_an_update_wins_where_either_is_nan(reduction):
    rng = seeded("NaN")
    x, updates = (odd_values(rng, (rows, 37), share=0.4, among=[np.nan]) for rows in (2, 3))
    compare("ScatterND", [(x, ints([0], [1], [0]), updates)], reduction=reduction)
    compare("ScatterElements", [(x[0], np.arange(37), updates[0])], reduction=reduction)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(mode):
    rng, cases = seeded("TensorScatter"), []
    for _ in range(80):
        batch, room, length, width = odd_shape(rng, 4, (0, 1, 2, 3, 5))
        cache, update = (plain_values(rng, (batch, n, width)) for n in (room, length))
        cases.append((cache, update, between(rng, -1, 6, batch)))
    compare("TensorScatter", cases, mode=mode, opset=24, least=10)


@pytest.mark.parametrize("shape", [(), (ints(1, 2, 7, 6),)], ids=["inferred", "given"])
def test_max_unpool(shape):
    rng = seeded("MaxUnpool")
    x = [odd_values(rng, (1, 2, *odd_shape(rng, 2, (1, 2, 3)))) for _ in range(20)]
    cases = [(each, between(rng, 0, 4 * each.size - 1, each.shape), *shape) for each in x]
    compare("MaxUnpool", cases, kernel_shape=[2, 2], strides=[2, 2], least=20)
