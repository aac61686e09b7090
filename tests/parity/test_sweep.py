"""The sweep notices each kind of difference."""

import numpy as np
import pytest

from tests.parity.sweep import compare, difference, ints, pin_difference


@pytest.mark.parametrize(
    ("got", "wanted"),
    [
        ([1e30, 1], [1e30, 2]),
        ([np.nan], [1]),
        ([1], [np.nan]),
        ([3e38], [np.inf]),
        ([np.inf], [-np.inf]),
        ([[1]], [1]),
        (1, 2),
    ],
)
def test_each_element_is_compared(got, wanted):
    got, wanted = np.array(got, np.float32), np.array(wanted, np.float32)
    assert difference(got, wanted)
    assert difference(wanted, wanted) is None


def test_zeros_differ_by_sign_on_request():
    zero = np.zeros(1, np.float32)
    assert difference(zero, -zero) is None
    assert difference(zero, -zero, signed_zeros=True)


def test_a_sweep_that_compares_nothing_fails():
    assert compare("Add", [(ints(1, 2), ints(3, 4))]).compared == 1
    with pytest.raises(AssertionError, match="refused=1"):
        compare("Add", [(ints(1, 2), ints(3, 4, 5))])


def test_a_pinned_difference_must_be_one():
    with pytest.raises(AssertionError, match="agree"):
        pin_difference("Add", (ints(1), ints(2)), ort_gives=ints(3), nxrt_gives=ints(3))
