"""Reductions and row-wise chains at every kind of shape."""

import numpy as np
import pytest

from tests.support import (
    Fixed,
    check,
    kernel_names,
    nxrt_session,
    one_node,
    parse,
    random,
    recorded_plans,
)

NUMPY = {"ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMean": np.mean}


def reduction(op, x, axes, symbolic=False):
    model, feeds = one_node(op, x, Fixed(np.array(axes)), symbolic=symbolic)

    def oracle(_, feeds):
        wide = feeds["x0"].astype(np.float64 if x.dtype.kind == "f" else x.dtype)
        return [NUMPY[op](wide, tuple(axes), keepdims=True).astype(x.dtype)]

    return model, feeds, oracle


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1], [0, 1, 2]])
def test_one_plan_serves_every_size(op, axes):
    model, _, oracle = reduction(op, random(1, 1, 1), axes, symbolic=True)
    shapes = [(1, 1, 1), (3, 5, 7), (9, 8, 33), (2, 17, 64), (700, 3, 41), (2, 3, 40001)]
    check(model, *({"x0": random(*shape)} for shape in shapes), oracle=oracle)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((37, 2), 1), ((37, 5), 1), ((19, 12), 1), ((3, 70), 1), ((3, 70), 0), ((9001, 3), 0)],
)
def test_short_rows_and_narrow_columns(shape, axis, dtype):
    model, feeds, oracle = reduction("ReduceSum", random(*shape, dtype=dtype), [axis])
    check(model, feeds, oracle=oracle)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_an_empty_sum_is_zero(axes):
    model, _, oracle = reduction("ReduceSum", random(1, 1), axes, symbolic=True)
    check(model, {"x0": random(0, 9)}, {"x0": random(9, 0)}, oracle=oracle)


@pytest.mark.parametrize(
    ("shape", "axes"), [((300_007,), [0]), ((2, 100_003), [1]), ((20_011, 24), [0])]
)
def test_few_results_are_shared_out_and_do_not_depend_on_the_threads(shape, axes):
    model, feeds, oracle = reduction("ReduceSum", random(*shape), axes)
    with recorded_plans() as plans:
        session = check(model, feeds, oracle=oracle)
    [[partial], [_]] = plans[0]
    assert partial.items >= 8
    for threads in (1, 5):
        other = nxrt_session(model, threads=threads)
        np.testing.assert_array_equal(other.run(None, feeds), session.run(None, feeds))


@pytest.mark.parametrize(("shape", "axis"), [((3, 1_000_000), 1), ((1_000_000, 4), 0)])
def test_a_long_sum_does_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    model, feeds, oracle = reduction("ReduceMean", x, [axis], symbolic=True)
    check(model, feeds, oracle=oracle, tolerance=1e-5)


SOFTMAX = """largest = ReduceMax(x, axes)
    shifted = Sub(x, largest)
    powers = Exp(shifted)
    total = ReduceSum(powers, axes)
    y = Div(powers, total)"""
LAYER_NORM = """squashed = Tanh(x)
    mean = ReduceMean(squashed, axes)
    centred = Sub(squashed, mean)
    squared = Mul(centred, centred)
    variance = ReduceMean(squared, axes)
    padded = Add(variance, one)
    deviation = Sqrt(padded)
    y = Div(centred, deviation)"""
RMS_NORM = """squared = Mul(x, x)
    mean = ReduceMean(squared, axes)
    padded = Add(mean, one)
    root = Sqrt(padded)
    y = Div(x, root)"""


def row_chain(nodes, sizes, axis):
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ {nodes} }}"
    return parse(text, axes=[axis], one=np.float32(1))


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("nodes", [SOFTMAX, RMS_NORM], ids=["softmax", "rms"])
def test_a_row_chain_is_one_step(nodes, axis):
    shapes = [(1, 1, 1), (2, 3, 5), (3, 40, 77), (0, 4, 4)]
    with recorded_plans() as plans:
        check(row_chain(nodes, "A, B, C", axis), *({"x": random(*shape)} for shape in shapes))
    assert len(plans[0]) == 1
    # The other is for short rows, and only one of the two runs.
    assert kernel_names(plans[0]) == ["loops"] * (1 + (nodes == SOFTMAX and axis == 2))


@pytest.mark.parametrize(
    "shape", [(1, 11, 3), (1, 13, 10), (2, 9, 64), (1, 3, 197), (1, 1, 70_001)]
)
@pytest.mark.parametrize("nodes", [SOFTMAX, LAYER_NORM], ids=["softmax", "norm"])
def test_row_chains_at_fixed_sizes(nodes, shape):
    check(row_chain(nodes, ", ".join(map(str, shape)), 2), {"x": random(*shape)})


@pytest.mark.parametrize("axis", [1, 2])
def test_softmax_computes_each_power_once(axis):
    with recorded_plans() as plans:
        check(row_chain(SOFTMAX, "2, 100, 100", axis), {"x": random(2, 100, 100)})
    [[launch]] = plans[0]
    assert launch.closure.kernel.source.count("exp(") == 1


def test_pairwise_distances_are_one_step():
    model = parse(
        """g (float[N, 1, D] a, float[1, M, D] b) => (float[N, M] y) {
            difference = Sub(a, b)
            squared = Mul(difference, difference)
            total = ReduceSum<keepdims = 0>(squared, axes)
            y = Sqrt(total)
        }""",
        axes=[2],
    )
    sizes = [(1, 1, 1), (5, 7, 3), (3, 8, 64), (9, 203, 45), (2, 9, 20_000)]
    with recorded_plans() as plans:
        check(model, *({"a": random(n, 1, d), "b": random(1, m, d, seed=1)} for n, m, d in sizes))
    assert kernel_names(plans[0]) == ["loops"]


def test_a_product_written_as_a_sum():
    model = parse(
        """g (float[N, K, 1] a, float[K, M] b) => (float[N, 1, M] y) {
            products = Mul(a, b)
            y = ReduceSum(products, axes)
        }""",
        axes=[1],
    )
    sizes = [(1, 1, 1), (3, 5, 7), (13, 600, 50)]
    check(model, *({"a": random(n, k, 1), "b": random(k, m)} for n, k, m in sizes))


@pytest.mark.parametrize("shape", [(2, 1031, 9, 4), (1, 515, 3, 10)])
def test_groups_of_channels_that_come_last_are_read_in_order(shape):
    sizes = ", ".join(map(str, shape))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ {RMS_NORM} }}"
    with recorded_plans() as plans:
        check(parse(text, axes=[1, 3], one=np.float32(1)), {"x": random(*shape)})
    assert len(plans[0]) >= 3
