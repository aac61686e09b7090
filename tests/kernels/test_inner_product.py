"""Winograd's inner product: where it is used, and that it is as good as the direct method."""

import numpy as np
import pytest

from nxrt.kernels.specs.inner_product import InnerProduct
from nxrt.target import host
from tests.comparison import product_terms
from tests.support import Fixed, check, nxrt_session, one_node, parse, random, recorded_plans

pytestmark = pytest.mark.usefixtures("spare_adders")

DEPTH, COLUMNS = 328, 127
WEIGHTS = random(DEPTH, COLUMNS, seed=1)


def product(w, rows="m"):
    return parse(f"g (float[{rows}, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w)


def is_used(plans):
    return any(x.closure.kernel.spec is InnerProduct for wave in plans[0] for x in wave)


def multiplier(w=WEIGHTS, **options):
    with recorded_plans() as plans:
        session = nxrt_session(product(w), **options)
    assert is_used(plans)
    return lambda x: session.run(None, {"x": x})[0]


def errors(y, x, w=WEIGHTS):
    """Of each element, as a share of the size of its terms."""
    return abs(y - x.astype(float) @ w) / product_terms(x, w)


def changed(index, factor):
    w = WEIGHTS.copy()
    w[index] *= factor
    return w


@pytest.mark.parametrize("size", [1e-5, 1, 1e3])
def test_rows_of_any_size_or_sign_are_accurate(size):
    w = WEIGHTS * np.float32(size)
    x = random(61, DEPTH) * np.logspace(-30, 30, 61, dtype=np.float32)[:, None]
    for rows in (x, abs(x), np.maximum(x, 0)):
        assert errors(multiplier(w)(rows), rows, w).max() < 4e-6


def test_weights_with_a_large_mean_are_accurate():
    w, x = WEIGHTS + 1, random(9, DEPTH) + 3
    np.testing.assert_allclose(multiplier(w)(x), x.astype(float) @ w, rtol=2e-6)


def test_zeros_and_one_hot_rows_are_exact():
    x = np.eye(DEPTH + 6, DEPTH, dtype=np.float32)
    np.testing.assert_array_equal(multiplier()(x), x @ WEIGHTS)


def test_a_huge_element_spares_the_columns_that_ignore_it():
    w, x = changed((5, slice(9)), 0), random(9, DEPTH)
    x[:, 5] = 1e9
    assert errors(multiplier(w)(x), x, w).max() < 4e-6


def test_what_is_not_finite_stays_in_its_row():
    x = random(30, DEPTH)
    for row, k in enumerate([0, 1, 2, 4, 5, 200, DEPTH - 1]):
        x[4 * row, k], x[4 * row + 1, k] = np.inf, [np.nan, -np.inf][row % 2]
    with recorded_plans() as plans:
        check(product(WEIGHTS), {"x": x}, {"x": x[:2]}, {"x": x[:3]})
    assert is_used(plans)


def test_a_row_depends_on_neither_its_place_nor_the_cores():
    x = np.tile(random(3, DEPTH), (111, 1))
    x[1::3, 7] = 1e4
    w = random(DEPTH, 639, seed=1)
    first, *others = (multiplier(w, cores=cores)(x) for cores in (1, 2, 6, 64))
    np.testing.assert_array_equal(first, np.tile(first[:3], (111, 1)))
    np.testing.assert_array_equal(others, [first] * 3)


@pytest.mark.parametrize(
    ("w", "rows", "used"),
    [
        (WEIGHTS, 8, True),
        (WEIGHTS, 7, False),
        (WEIGHTS[:96], "m", True),
        (WEIGHTS[:88], "m", False),
        (WEIGHTS[:100], "m", False),
        (WEIGHTS[:, :64], "m", False),
        (changed(3, 1 / 16), "m", True),
        (changed(3, 1 / 64), "m", False),
        (changed((..., 3), 1 / 16), "m", True),
        (changed((..., 3), 1 / 64), "m", False),
        (changed((slice(200), 3), 0), "m", False),
        (changed((3, 3), np.inf), "m", False),
        (changed((3, 3), np.nan), "m", False),
        (WEIGHTS * np.float32(1e-8), "m", False),
        (WEIGHTS * np.float32(1e8), "m", False),
        (abs(WEIGHTS), "m", False),
        (np.rint(WEIGHTS * 32) / 64, "m", False),
    ],
)
def test_it_is_used_for_large_products_with_learned_weights(w, rows, used):
    with recorded_plans() as plans:
        check(product(w, rows), {"x": random(9 if rows == "m" else rows, len(w))})
    assert is_used(plans) == used


def test_each_run_takes_the_kernel_that_suits_its_rows():
    x = random(8, DEPTH)
    plain = nxrt_session(product(WEIGHTS), cpu=host().name).run(None, {"x": x[:7]})[0]
    multiply = multiplier()
    np.testing.assert_array_equal(multiply(x[:7]), plain)
    assert errors(inner := multiply(x), x).max() < 4e-6 and (inner[:7] != plain).any()


def test_other_cpus_multiply_directly(monkeypatch):
    monkeypatch.setattr("nxrt.target.host_has_spare_adders", lambda: False)
    with recorded_plans() as plans:
        check(product(WEIGHTS), {"x": random(9, DEPTH)})
    assert not is_used(plans)


def test_a_strided_convolution_with_padding():
    inputs = random(2, 40, 11, 9), Fixed(random(128, 40, 3, 3, seed=1)), Fixed(random(128))
    with recorded_plans() as plans:
        check(*one_node("Conv", *inputs, strides=[2, 2], pads=[1, 1, 1, 1]))
    assert is_used(plans)
