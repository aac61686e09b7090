"""The `com.microsoft` ops that ORT's quantizer writes, against ORT's own kernels."""

import numpy as np
import pytest
from onnx.helper import make_attribute

from tests import support
from tests.ops.test_quantization import codes, scales
from tests.support import Fixed, one_node, random


def contrib(op_type, *inputs, **attributes):
    model, feeds = one_node(op_type, *inputs, domain="com.microsoft")
    model.graph.node[0].attribute.extend(make_attribute(*item) for item in attributes.items())
    return model, feeds


def grid(scale, zero, dtype=np.uint8):
    return Fixed(np.float32(scale)), None if zero is None else Fixed(dtype(zero))


def quantized(*shape, dtype=np.uint8, zero=101, seed=0):
    return codes(*shape, dtype=dtype, seed=seed), *grid(0.0313, zero, dtype)


def weights(*shape):
    """Of 7 bits, so that ORT's kernels cannot saturate."""
    return Fixed(codes(*shape, dtype=np.int8) // 2)


def check_levels(model, feeds):
    """Only a value next to a tie may round the other way."""
    [actual], [expected] = (
        support.nxrt_session(model).run(None, feeds),
        support.on_ort(model, feeds),
    )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 4
    distance = abs(actual.astype(int) - expected)
    assert distance.max() <= 1
    assert distance.mean() < 0.02


SIGNED = {"dtype": np.int8, "zero": -9}
IMAGE, RESULT = quantized(2, 5, 9, 8), grid(0.0471, 117)
WINDOW = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
CASES = {
    "add": ("QLinearAdd", [*IMAGE, *quantized(9, 1, seed=1), *RESULT], {}),
    "signed add": (
        "QLinearAdd",
        [*quantized(99, **SIGNED), *quantized(99, seed=1, **SIGNED), *grid(0.0471, 3, np.int8)], {},
    ),
    "multiply": ("QLinearMul", [*IMAGE, *quantized(8, seed=1), *RESULT], {}),
    "sigmoid": ("QLinearSigmoid", [*IMAGE, *grid(1 / 256, 0)], {}),
    # ORT's own kernel aborts if the last zero point is left out.
    "leaky": (
        "QLinearLeakyRelu", [*quantized(99, dtype=np.int8, zero=None), *grid(0.0471, 3, np.int8)],
        {"alpha": 0.2},
    ),
    "softmax": ("QLinearSoftmax", [*IMAGE, *grid(1 / 256, 0)], {"axis": 1, "opset": 13}),
    "old softmax": ("QLinearSoftmax", [*IMAGE, *grid(1 / 256, 0)], {"axis": 2, "opset": 11}),
    "concat": ("QLinearConcat", [*RESULT, *IMAGE, *quantized(2, 3, 9, 8, zero=7)], {"axis": 1}),
    "where": (
        "QLinearWhere", [random(9, 8, dtype=bool), *IMAGE, *quantized(8, zero=7), *RESULT], {},
    ),
    "global": ("QLinearGlobalAveragePool", [*IMAGE, *grid(0.0071, 9)], {}),
    "global last": ("QLinearGlobalAveragePool", [*IMAGE, *grid(0.0071, 9)], {"channels_last": 1}),
    "pool": ("QLinearAveragePool", [*IMAGE, *RESULT], WINDOW),
    "pool last": (
        "QLinearAveragePool", [*IMAGE, *RESULT],
        WINDOW | {"channels_last": 1, "count_include_pad": 1},
    ),
    "quantize": (
        "QuantizeLinear", [random(7, 9), Fixed(scales(9)), Fixed(codes(9, dtype=np.int8))],
        {"axis": 1},
    ),
    "gemm": (
        "QGemm",
        [
            *quantized(33, 9), weights(19, 33), Fixed(scales(19)), Fixed(np.zeros(19, np.int8)),
            Fixed(codes(19, dtype=np.int16).astype(np.int32)), *grid(0.2, 99),
        ],
        {"alpha": 0.7, "transA": 1, "transB": 1},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_ops_that_give_codes(case):
    op_type, inputs, attributes = CASES[case]
    check_levels(*contrib(op_type, *inputs, **attributes))


def test_products_that_give_floats():
    a, scale, zero = quantized(2, 9, 33)
    b, b_scale, bias = weights(33, 19), Fixed(scales(19)), Fixed(random(19))
    zeros = Fixed(codes(19, dtype=np.int8) // 32)
    support.check(*contrib("MatMulIntegerToFloat", a, b, scale, b_scale, zero, zeros, bias))
    support.check(*contrib("DynamicQuantizeMatMul", random(2, 9, 33), b, b_scale, None, bias))
    support.check(*contrib("QGemm", a[0], scale, zero, b, b_scale, zeros))
    support.check(*contrib("DequantizeLinear", a, scale, zero))


def test_attention():
    x, scale, zero = quantized(2, 5, 16)
    mask = np.array([5, 3], np.int32)
    inputs = x, weights(16, 48), Fixed(random(48)), scale, Fixed(scales(48) / 4), mask, zero
    support.check(*contrib("QAttention", *inputs, num_heads=2))


def test_a_missing_output_zero_point_is_an_error():
    model, _ = contrib(
        "QGemm", *quantized(9, 33), weights(33, 19), *grid(1, 0, np.int8), None, RESULT[0]
    )
    with pytest.raises(Exception, match="must be given together"):
        support.nxrt_session(model)
