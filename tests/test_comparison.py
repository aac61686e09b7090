"""The comparison that most tests rely on must catch a small error, and allow only rounding."""

import numpy as np
import pytest

from tests.support import Fixed, assert_close, on_ort, one_node, random


def assert_refused(got, expected, **options):
    with pytest.raises(AssertionError, match="1 of"):
        assert_close([got], expected, **options)


@pytest.mark.parametrize(
    ("dtype", "error"), [(np.float64, 1e-10), (np.float32, 1e-4), (np.float16, 1e-2)]
)
def test_a_small_wrong_element_beside_a_huge_one_is_caught(dtype, error):
    wanted = np.array([6e4, 1e-3, 0], dtype)
    assert_close([wanted * dtype(1 + error / 20)], [wanted])
    assert_refused(wanted * np.array([1, 1 + error, 1], dtype), [wanted])
    assert_refused(wanted + np.array([0, 0, 1e-6], dtype), [wanted])


@pytest.mark.parametrize(
    ("got", "wanted"), [(np.nan, 1), (1, np.nan), (np.inf, 1), (1, np.inf), (-np.inf, np.inf)]
)
def test_infinities_and_nans_match_exactly(got, wanted):
    with pytest.raises(AssertionError):
        assert_close([np.float32([got])], [np.float32([wanted])])


def test_a_sum_that_cancels_is_held_to_the_size_of_its_own_terms():
    x = random(3, 64) * np.float32([[1e6], [1], [1e-6]])
    x[1:, 32:] = -x[1:, :32]
    expected = on_ort(*one_node("MatMul", x, Fixed(np.ones((64, 1), np.float32))))
    [y] = expected
    assert_close([y + np.float32([[0], [1e-5], [1e-11]])], expected)
    assert_refused(y + np.float32([[0], [1e-3], [0]]), expected)
    assert_refused(y + np.float32([[0], [0], [1e-9]]), expected)
    terms = np.linalg.norm(x, axis=1, keepdims=True)
    assert_close([y + np.float32([[0], [1e-5], [1e-11]])], [y], terms=terms)
    assert_refused(y + np.float32([[0], [0], [1e-9]]), [y], terms=terms)


def test_a_small_probability_is_checked():
    expected = on_ort(*one_node("Softmax", np.float32([0, -20])))
    assert_refused(expected[0] * np.float32([1, 1.01]), expected)


def test_an_element_on_a_step_is_not_excused():
    expected = on_ort(*one_node("Floor", np.float32([3, 5.5])))
    assert_refused(np.float32([2, 5]), expected)
