"""Quantization and the ops on codes. Scales in simple ratios put many results on a tie."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_attribute

from tests.parity.sweep import (
    broadcast_pairs,
    compare,
    compare_models,
    odd_shape,
    odd_values,
    pick,
    pin_difference,
    plain_values,
    seeded,
)
from tests.parity.test_resampling import on_x86
from tests.support import Fixed, check, one_node, parse
from tests.versions import needs_opset, since_1_32

slow = pytest.mark.slow
MICROSOFT = {"domain": "com.microsoft"}
SCALES = 0.05, 0.1, 0.2, 0.25, 0.5, 0.0313
ODD_SCALES = *SCALES, 0, -0.1, np.inf, np.nan, 1e30
rounds_halves = since_1_32("rounding to nearest when it quantizes halves")
BYTES = [np.uint8, pytest.param(np.int8, marks=slow)]


def codes(rng, shape=(), dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def weights(rng, shape):
    """Of 7 bits, so that ORT's kernels cannot saturate."""
    return codes(rng, shape, np.int8) // 2


def scales(rng, shape=(), among=SCALES, dtype=np.float32):
    with np.errstate(over="ignore"):
        return np.asarray(rng.choice(among, shape)).astype(dtype)


def grid(rng, dtype=np.uint8):
    return scales(rng), codes(rng, (), dtype)


def quantized(rng, shape, dtype=np.uint8):
    return codes(rng, shape, dtype), *grid(rng, dtype)


@pytest.mark.parametrize(
    ("real", "dtype", "opset"),
    [
        pytest.param(np.float16, np.int16, 21, marks=rounds_halves),
        pytest.param(np.float16, np.uint8, 24, marks=[slow, rounds_halves]),
        pytest.param(np.float32, np.int8, 13, marks=slow),
        pytest.param(np.float32, np.uint16, 21, marks=slow),
    ],
)
def test_quantize_and_dequantize(real, dtype, opset):
    rng, there, back = seeded("quantize", opset), [], []
    for _ in range(30):
        shape = odd_shape(rng, 3)
        x = np.round(plain_values(rng, shape) * 40) / 4
        x = np.where(rng.random(shape) < 0.1, odd_values(rng, shape, real, 1), x.astype(real))
        length = pick(rng, (1, shape[1]))
        parameters = scales(rng, length, ODD_SCALES, real), codes(rng, length, dtype)
        there.append((x, *parameters))
        back.append((codes(rng, shape, dtype), *parameters))
    compare("QuantizeLinear", there, opset=opset, least=25)
    compare("DequantizeLinear", back, opset=opset, least=25)


@rounds_halves
def test_a_half_is_rounded_before_it_is_quantized():
    text = """g (float16[n] x) => (int16[n] y) {
        square = Mul(x, x)
        y = QuantizeLinear(square, scale, zero)
    }"""
    model = parse(text, scale=np.float16(0.001), zero=np.int16(0))
    compare_models([(model, {"x": plain_values(seeded("half"), (99,), np.float16)})])


@slow
@needs_opset(25)
@pytest.mark.parametrize(
    "name",
    [
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "int4",
        pytest.param("uint2", marks=since_1_32("right code for a vast uint2")),
    ],
)
def test_narrow_codes(name):
    text = """g (float[n] x) => (float[n] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale)
    }"""
    model = parse(text, 25, scale=np.float32(0.5), zero=np.ones((), getattr(ml_dtypes, name)))
    compare_models([(model, {"x": odd_values(seeded(name), (256,))})])


def test_dynamic_quantization():
    rng, cases = seeded("dynamic"), []
    for factor in [1, 0, 1e-43, 1e37] * 6:
        x = plain_values(rng, odd_shape(rng, 2)) * np.float32(factor)
        x[rng.random(x.shape) < 0.02] = np.inf
        cases.append((pick(rng, (x, -x, abs(x), -abs(x))),))
    compare("DynamicQuantizeLinear", cases, outputs=3, least=24)


@on_x86
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary_ops(op_type, dtype):
    rng, cases = seeded(op_type), []
    for a, b in [((9, 31), (9, 31))] * 20 + list(broadcast_pairs(rng, 10, sizes=(0, 1, 3))):
        result = scales(rng, among=(0.1, 0.2, 0.4, 2)), codes(rng, (), dtype)
        cases.append((*quantized(rng, a, dtype), *quantized(rng, b, dtype), *result))
    compare(op_type, cases, least=30, **MICROSOFT)


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1, "count_include_pad": 1},
        {"kernel_shape": [2, 2]},
        pytest.param({"kernel_shape": [2, 2], "channels_last": 1, "ceil_mode": 1}, marks=slow),
    ],
)
def test_average_pool(attributes):
    rng, cases = seeded("pool"), []
    for shape in [(1, 2, 2, 2), (0, 3, 3, 3), *rng.integers(1, 8, (25, 4))]:
        x, scale, zero = quantized(rng, shape)
        cases.append((x, scale, zero, scale, codes(rng)))
    compare("QLinearAveragePool", cases, strides=[2, 2], least=27, **attributes, **MICROSOFT)


@pytest.mark.parametrize("channels_last", [0, pytest.param(1, marks=slow)])
def test_global_average_pool(channels_last):
    rng, cases = seeded("global"), []
    for shape in rng.integers(1, 7, (25, 4)):
        x, scale, zero = quantized(rng, shape)
        cases.append((x, scale, zero, scale, codes(rng)))
    compare("QLinearGlobalAveragePool", cases, channels_last=channels_last, least=25, **MICROSOFT)


def test_softmax_has_a_whole_number_of_steps():
    rng, runs = seeded("softmax"), []
    for scale in 1 / 255, 1 / 256, 0.0056:
        inputs = *quantized(rng, (9, 3)), np.float32(scale), np.uint8(0)
        model, feeds = one_node("QLinearSoftmax", *inputs, symbolic=True, **MICROSOFT)
        model.graph.node[0].attribute.append(make_attribute("opset", 13))
        runs.append((model, feeds))
    compare_models(runs, least=3)


@slow
@pytest.mark.parametrize("op_type", ["QLinearConcat", "QLinearWhere", "QLinearLeakyRelu"])
def test_ops_that_change_the_scale(op_type):
    rng, cases = seeded(op_type), []
    for shape, _ in broadcast_pairs(rng, 20, sizes=(1, 3, 17)):
        result = scales(rng, among=(0.1, 0.2, 0)), codes(rng)
        kept, other = (codes(rng, shape), *result), quantized(rng, shape)
        forms = {
            "QLinearConcat": (*result, *kept, *other),
            "QLinearWhere": (rng.random(shape) < 0.5, *kept, *other, *result),
            "QLinearLeakyRelu": (*other, *result),
        }
        cases.append(forms[op_type])
    axis = {"axis": -1} if op_type == "QLinearConcat" else {}
    compare(op_type, cases, least=20, **axis, **MICROSOFT)


@slow
@pytest.mark.parametrize("op_type", ["MatMulInteger", "QLinearMatMul", "QGemm"])
def test_products(op_type):
    rng, cases = seeded(op_type), []
    for _ in range(20):
        rows, columns, depth = *odd_shape(rng, 2), pick(rng, (1, 2, 5))
        a, a_scale, a_zero = quantized(rng, (rows, depth))
        length = pick(rng, (1, columns))
        b, b_scale, b_zero = (
            weights(rng, (depth, columns)),
            scales(rng, length),
            weights(rng, length),
        )
        both, result = (a, a_scale, a_zero, b, b_scale, b_zero), (np.float32(2), codes(rng))
        forms = {
            "MatMulInteger": (a, b, a_zero, b_zero),
            "QLinearMatMul": (*both, *result),
            "QGemm": (*both, plain_values(rng, (columns,), np.int32), *result),
        }
        cases.append(forms[op_type])
    compare(op_type, cases, least=15, **(MICROSOFT if op_type == "QGemm" else {}))


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "bias"),
    [((4,), (), (4,)), pytest.param((), (1, 1, 4), (1, 4), marks=slow)],
)
def test_a_scale_of_an_odd_shape_multiplies_the_result(a_scale, b_scale, bias):
    rng = seeded("late")
    inputs = codes(rng, (2, 4, 5)), Fixed(weights(rng, (5, 4))), scales(rng, a_scale)
    case = *inputs, scales(rng, b_scale), codes(rng), None, plain_values(rng, bias)
    compare("MatMulIntegerToFloat", [case], **MICROSOFT)


@slow
@pytest.mark.parametrize("op_type", ["ConvInteger", "QLinearConv"])
def test_convolutions(op_type):
    rng, cases = seeded(op_type), []
    w = Fixed(weights(rng, (3, 2, 2))), Fixed(scales(rng, 3)), Fixed(np.int8(3))
    for _ in range(20):
        x = quantized(rng, (pick(rng, (0, 1, 1, 2)), 2, rng.integers(1, 12)))
        integer = x[0], w[0], x[2], w[2]
        cases.append(integer if op_type == "ConvInteger" else (*x, *w, np.float32(2), codes(rng)))
    compare(op_type, cases, strides=[3], auto_pad="SAME_LOWER", least=15)


@slow
@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_of_few_bits(bits):
    rng = seeded("bits", bits)
    tables = codes(rng, (3, 3, 2 * bits)), scales(rng, 9, (0.1, -0.1, 0))
    shapes = [(*odd_shape(rng, 2), 33) for _ in range(12)]
    data = (odd_values(rng, shape, share=0.002, among=[np.nan]) for shape in shapes)
    attributes = {"K": 33, "N": 3, "bits": bits, "block_size": 16, "tolerance": (1e-4, 1e-4)}
    cases = [(x, *map(Fixed, tables)) for x in data]
    compare("MatMulNBits", cases, least=12, **attributes, **MICROSOFT)


@since_1_32("result for a row that does not exist")
def test_a_quantized_table_has_zeros_beyond_its_rows():
    rng = seeded("table")
    data, scale = Fixed(codes(rng, (5, 16))), Fixed(scales(rng, (5, 2)))
    cases = [(data, rng.integers(-8, 8, odd_shape(rng, 2)), scale) for _ in range(10)]
    compare("GatherBlockQuantized", cases, block_size=16, least=10, **MICROSOFT)


@slow
@on_x86
def test_difference_a_scale_of_zero_saturates():
    x = np.uint8([0, 9]), np.float32(1), np.uint8(5)
    inputs = [*x, np.uint8([1, 1]), np.float32(1), np.uint8(0), np.float32(0), np.uint8(0)]
    sides = {"ort_gives": np.uint8([0, 0]), "nxrt_gives": np.uint8([0, 255])}
    pin_difference("QLinearMul", inputs, **sides, **MICROSOFT)


@slow
@on_x86
def test_difference_nan_does_not_hide_an_extreme():
    x = np.float32([-510, *[np.nan] * 63, *[0] * 64])
    sides = {"ort_gives": np.float32(1), "nxrt_gives": np.float32(2)}
    pin_difference("DynamicQuantizeLinear", [x], outputs=3, output=1, **sides)


@slow
def test_difference_an_empty_product_is_zero():
    """ORT leaves the result unwritten, so only nxrt's side can be held."""
    model, feeds = one_node("MatMulInteger", np.zeros((2, 0), np.uint8), np.zeros((0, 3), np.int8))
    check(model, feeds, oracle=lambda *_: [np.zeros((2, 3), np.int32)])
