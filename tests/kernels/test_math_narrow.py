"""Narrow floats: every code, and both sides of every rounding boundary."""

import ml_dtypes
import numpy as np
import pytest
from onnx.numpy_helper import to_float8e8m0

from nxrt import target
from nxrt.kernels import math as kernels
from tests.kernels.math_harness import apply, forms

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "float8e5m2": ml_dtypes.float8_e5m2,
    "float8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "float8e8m0": ml_dtypes.float8_e8m0fnu,
}
NARROWINGS = [(name, False) for name in TYPES if name != "float8e8m0"]
NARROWINGS += [(name, True) for name, _ in NARROWINGS if name.startswith("float8")]


def all_codes(name):
    size = np.dtype(TYPES[name]).itemsize
    return np.arange(256**size, dtype=f"u{size}")


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def boundary_values(name, source):
    """Each number of the format, each midpoint, their neighbours in `source`, and extremes."""
    numbers = all_codes(name).view(TYPES[name]).astype(np.float64)
    numbers = np.unique(abs(numbers[np.isfinite(numbers)]))
    numbers = np.append(numbers, [2 * numbers[-1] - numbers[-2], 2 * numbers[-1]])
    x = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, [0, np.inf, np.nan]])
    x = x.astype(source)
    random = np.frombuffer(np.random.default_rng(0).bytes(1 << 16), source)
    x = np.concatenate([x, np.nextafter(x, source(0)), np.nextafter(x, source(np.inf)), random])
    return np.concatenate([x, -x])


def round_once(x, kind):
    """ml_dtypes takes a float64 through float32, so round to the narrow grid first."""
    info, x = ml_dtypes.finfo(kind), x.astype(np.float64)
    last_place = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place).astype(kind)


@pytest.mark.parametrize("name", TYPES)
def test_widening_every_code(name):
    codes = all_codes(name)
    for form in forms():
        actual = apply(getattr(kernels, f"widen_{name}"), codes, output=np.float32, **form)
        assert_same(actual, codes.view(TYPES[name]))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "saturate"), NARROWINGS)
def test_narrowing_rounds_once_to_nearest_even(name, saturate, source):
    kind, x = TYPES[name], boundary_values(name, source)
    limit = float(ml_dtypes.finfo(kind).max) if saturate else np.inf
    expected = round_once(np.clip(x, -limit, limit), kind)
    function = getattr(kernels, f"narrow_{'saturating_' * saturate}{name}")
    for form in forms():
        assert_same(apply(function, x, output=f"u{expected.itemsize}", **form).view(kind), expected)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(
    ("mode", "suffix"), [("up", ""), ("down", "_down"), ("nearest", "_nearest")]
)
def test_narrowing_to_a_power_of_two(mode, suffix, saturate, source):
    x = abs(boundary_values("float8e8m0", source))
    # Out of range, the table in Cast's specification rules, and onnx's helper departs from it.
    clipped = np.clip(x, 2.0**-127, 2.0**127)
    expected = to_float8e8m0(clipped if saturate else np.where(x == clipped, x, np.nan), True, mode)
    function = getattr(kernels, f"narrow{'_saturating' * saturate}{suffix}_float8e8m0")
    actual = apply(function, x, output=np.uint8, target=target.host())
    np.testing.assert_array_equal(actual, expected.view(np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, saturate in NARROWINGS if not saturate])
def test_narrowing_every_positive_float32_in_range(name):
    kind, function = np.dtype(TYPES[name]), getattr(kernels, f"narrow_{name}")
    oldest = target.runnable()[-1]  # Converts float16 without an instruction, if any level does.
    info = ml_dtypes.finfo(kind)
    reach = np.array([float(info.smallest_subnormal) / 4, float(info.max) * 2], np.float32)
    for start in range(*reach.view(np.uint32).tolist(), 1 << 20):
        x = (np.arange(1 << 20, dtype=np.uint32) + start).view(np.float32)
        actual, expected = (
            apply(function, x, output=f"u{kind.itemsize}", target=oldest),
            x.astype(kind),
        )
        differs = actual != expected.view(actual.dtype)
        assert_same(actual.view(kind)[differs], expected[differs])
