"""Quantization at each granularity, and exact integer products."""

import ml_dtypes
import numpy as np
import pytest

from nxrt import backend
from tests import support
from tests.support import Fixed, one_node, random

GRANULARITIES = {
    "tensor": ((), {}),
    "axis": ((10,), {"axis": -2}),
    "whole blocks": ((3, 10, 4), {"axis": 2, "block_size": 8}),
    "ragged blocks": ((3, 3, 32), {"axis": 1, "block_size": 4}),
}
TYPES = [np.uint8, np.int16, ml_dtypes.float8_e4m3fn]


def codes(*shape, dtype, seed=0):
    """Values from the whole range of an integer type."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape):
    return np.asarray(abs(random(*shape, seed=1)) / 64 + 0.001, np.float32)


def check_exactly(model, feeds):
    [actual] = backend.run_model(model, feeds, sess_options=support.session_options())
    [expected] = support.on_reference(model, feeds)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float), strict=True)
    return actual


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_quantize_and_dequantize(granularity, dtype):
    shape, attributes = GRANULARITIES[granularity]
    is_integer = np.issubdtype(dtype, np.integer)
    scale, zero = (
        scales(*shape),
        codes(*shape, dtype=dtype) if is_integer else np.zeros(shape, dtype),
    )
    x = random(3, 10, 32) * 3
    y = check_exactly(*one_node("QuantizeLinear", x, scale, zero, symbolic=True, **attributes))
    check_exactly(*one_node("DequantizeLinear", y, Fixed(scale), Fixed(zero), **attributes))


def test_quantize_rounds_ties_to_even_and_saturates():
    x = np.array([0.5, 1.5, 2.5, -0.5, 1e20, -1e20, np.inf, -np.inf], np.float32)
    model, feeds = one_node("QuantizeLinear", x, np.float32(1), np.int8(1))
    assert backend.run_model(model, feeds)[0].tolist() == [1, 3, 3, 1, 127, -128, 127, -128]


def test_dynamic_quantization():
    model, _ = one_node("DynamicQuantizeLinear", random(1, 1), outputs=3, symbolic=True)
    x = random(7, 45)
    support.check(model, *({"x0": each} for each in (x, abs(x), -abs(x), 0 * x)))


@pytest.mark.parametrize("hold", [np.array, Fixed])
@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_products_are_exact(left, right, hold):
    a, b = codes(2, 5, 1100, dtype=left), codes(1100, 19, dtype=right)
    a[0, 0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max
    rows, columns = codes(5, dtype=left, seed=1), codes(19, dtype=right, seed=2)
    model, feeds = one_node("MatMulInteger", a, hold(b), rows, hold(columns))
    expected = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    support.check(model, feeds, oracle=lambda *_: [expected])


def test_qlinear_matmul_with_a_scale_for_each_column():
    a = codes(9, 33, dtype=np.uint8), scales(), np.uint8(120)
    b = codes(33, 19, dtype=np.int8), scales(19), codes(19, dtype=np.int8) // 16
    check_exactly(*one_node("QLinearMatMul", *a, *map(Fixed, b), np.float32(0.1), np.uint8(99)))


@pytest.mark.parametrize("hold", [np.array, Fixed])
def test_padding_of_a_quantized_convolution_is_the_zero_point(hold):
    x, w = codes(2, 4, 7, 6, dtype=np.uint8), hold(codes(6, 2, 3, 3, dtype=np.uint8))
    geometry = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    support.check(*one_node("ConvInteger", x, w, np.uint8(77), hold(np.uint8(130)), **geometry))
    inputs = x, scales(), np.uint8(77), w, scales(6), hold(np.full(6, 130, np.uint8))
    result, bias = (np.float32(0.1), np.uint8(99)), codes(6, dtype=np.int16).astype(np.int32)
    check_exactly(*one_node("QLinearConv", *inputs, *result, bias, **geometry))


def test_a_scale_of_the_wrong_shape_is_an_error():
    x = random(3, 10)
    model, feeds = one_node("QuantizeLinear", x, scales(3, 2), block_size=4, symbolic=True)
    with pytest.raises(Exception, match=r"'subject': .* has shape \[3, 2\] but must have \[3, 3\]"):
        backend.run_model(model, feeds)
