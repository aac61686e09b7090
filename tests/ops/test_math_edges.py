"""Values at the edges of each type, old versions of ops, and bad input."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from nxrt import backend
from tests import support
from tests.support import Fixed, one_node, random
from tests.versions import NEWEST_OPSET, needs_opset, since_1_32

SPECIAL = np.array([-np.inf, -2.5, -1, -0.0, 0.0, 0.5, 1, 3, np.inf, np.nan], np.float32)


def run(op_type, *inputs, **keywords):
    model, feeds = one_node(op_type, *inputs, **keywords)
    prepared = backend.prepare(model, sess_options=support.session_options())
    support.assert_all_on_nxrt(prepared.session)
    return prepared.run(feeds)[0]


def assert_same(actual, expected):
    """Exactly, the signs of zeros included."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    zeros = np.asarray(expected) == 0
    np.testing.assert_array_equal(np.signbit(actual)[zeros], np.signbit(expected)[zeros])


def _gelu(x):
    return x / 2 * math.erfc(-x / math.sqrt(2))


@pytest.mark.parametrize(
    ("op_type", "function"),
    [("Erf", math.erf), ("Atan", math.atan), ("Tan", math.tan), ("Asin", math.asin),
     ("Sinh", math.sinh), ("Gelu", _gelu), ("HardSwish", lambda x: x * (x / 6 + 0.5)),
     ("Mish", lambda x: x * math.tanh(math.log1p(math.exp(x))))],
)  # fmt: skip
def test_float64_keeps_its_precision(op_type, function):
    x = np.linspace(-1, 1, 41)
    np.testing.assert_allclose(run(op_type, x), list(map(function, x)), rtol=2e-15)


def test_norms_keep_the_precision_of_float64():
    x, ones = random(2, 4, 9, dtype=np.float64), np.ones(9)
    centred = x - x.mean(-1, keepdims=True)
    expected = centred / np.sqrt(x.var(-1, keepdims=True) + 0.5)
    results = [
        run("LayerNormalization", x, ones, epsilon=0.5),
        run("RMSNormalization", centred, ones, epsilon=0.5, opset=23),
        run("GroupNormalization", x, ones[:4], 0 * ones[:4], epsilon=0.5, num_groups=4),
    ]
    support.assert_close(results, [expected] * 3, 1e-14)


@pytest.mark.parametrize(
    ("op_type", "function", "dtype", "count"),
    [("MatMul", np.matmul, ml_dtypes.bfloat16, 2), ("Add", np.add, ml_dtypes.bfloat16, 2),
     ("Abs", np.abs, ml_dtypes.bfloat16, 1), ("Relu", lambda x: x * (x > 0), np.int64, 1),
     ("Min", np.minimum, np.int16, 2)],
)  # fmt: skip
def test_types_that_ort_lacks(op_type, function, dtype, count):
    inputs = [random(5, 5, dtype=dtype, seed=seed) for seed in range(count)]
    expected = function(*(x.astype(np.float64) for x in inputs)).astype(dtype)
    support.assert_close([run(op_type, *inputs)], [expected])


def test_conv_in_float64():
    x, w = random(1, 3, 6, 7, dtype=np.float64), random(4, 3, 3, 3, dtype=np.float64)
    support.check(*one_node("Conv", x, Fixed(w)), oracle=support.on_reference)


def test_where_with_bool_values():
    condition, a, b = (random(67, dtype=bool, seed=seed) for seed in range(3))
    assert_same(run("Where", condition, a, b), np.where(condition, a, b))


def test_argmax_in_uint32_is_unsigned():
    assert run("ArgMax", np.array([1, 2**32 - 2, 2**32 - 1, 2**31], np.uint32)) == [2]


@pytest.mark.parametrize(("op_type", "position"), [("ArgMax", 3), ("ArgMin", 2)])
def test_arg_reductions_pass_over_nan_unless_it_comes_first(op_type, position):
    assert run(op_type, np.array([1, np.nan, -np.inf, np.inf, np.nan], np.float32)) == [position]
    assert run(op_type, np.array([np.nan, 1, -np.inf, np.inf, np.nan], np.float32)) == [0]


def test_integers_beyond_float64_stay_exact():
    big = np.array([2**62 + 1, 3], np.int64)
    assert run("ReduceSum", big) == [2**62 + 4]
    assert run("ReduceMean", big + np.array([2, 0])) == [2**61 + 3]
    assert run("ReduceMean", np.full(3, 2**31 - 1, np.int32)) == [2**31 - 1]
    assert run("ReduceMin", np.array([2**64 - 1, 2**64 - 2], np.uint64)) == [2**64 - 2]
    assert run("Div", big, Fixed(np.int64(3))).tolist() == [(2**62 + 1) // 3, 1]
    assert run("Shrink", big, bias=1.5).tolist() == [2**62 - 1, 1]
    for exponent in (np.uint8(39), np.float32(39)):
        assert run("Pow", np.array([3, -3], np.int64), exponent).tolist() == [3**39, -(3**39)]
    # The squares sum to one less than the square of 2^31 + 1.
    assert run("ReduceL2", np.array([2**31, 2**16], np.int64)) == [2**31]


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
@pytest.mark.parametrize("hold", [np.array, Fixed])
def test_the_lowest_integer_over_minus_one_wraps(dtype, hold):
    lowest = np.full(19, np.iinfo(dtype).min, dtype)
    assert_same(run("Div", lowest, hold(dtype(-1))), lowest)
    assert_same(run("Mod", lowest, hold(dtype(-1))), 0 * lowest)


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_integer_division_by_zero_names_the_node(op_type):
    a, b = np.arange(37, dtype=np.int32), np.ones(37, np.int32)
    model, feeds = one_node(op_type, a, b)
    session = support.nxrt_session(model)
    with pytest.raises(Exception, match=f"{op_type} node 'subject': integer division by zero"):
        session.run(None, {**feeds, "x1": b * (a != 36)})
    support.assert_close(session.run(None, feeds), support.on_ort(model, feeds))
    with pytest.raises(Exception, match=f"{op_type} node 'subject': integer division by zero"):
        run(op_type, a, Fixed(np.int32(0)))


@pytest.mark.parametrize("fmod", [pytest.param(0, marks=needs_opset(28)), 1])
def test_mod_of_special_floats(fmod):
    with np.errstate(all="ignore"):
        expected = (np.fmod if fmod else np.mod)(SPECIAL[:, None], SPECIAL)
    assert_same(run("Mod", SPECIAL[:, None], SPECIAL, fmod=fmod, opset=NEWEST_OPSET), expected)


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, -1, 0.5, -0.5, 2.5])
def test_constant_exponents_follow_c(exponent):
    exponents = np.full(SPECIAL.shape, exponent, np.float32)
    actual = run("Pow", SPECIAL, Fixed(exponents[:1].reshape(1, 1)))
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL, exponents)[None]
    np.testing.assert_allclose(actual, expected, rtol=3e-7, strict=True)


@pytest.mark.parametrize("op_type", ["Relu", "Elu", "Sign", "HardSigmoid", "Mish"])
def test_nan_is_not_swallowed(op_type):
    assert np.isnan(run(op_type, SPECIAL)[-1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_float32(dtype):
    x = np.full((2, 8192), 256, dtype)
    assert_same(run("ReduceMean", x, Fixed([1])), x[:, :1])
    assert_same(run("ReduceL2", x[:, :4096], Fixed([1])), np.full((2, 1), 256 * 64, dtype))


def test_rows_of_extreme_size():
    x = np.array([[3e30, 4e30], [3e-30, 4e-30], [0, 0]], np.float32)
    np.testing.assert_allclose(run("LpNormalization", x), [[0.6, 0.8]] * 2 + [[0, 0]], rtol=1e-6)
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]], np.float32)
    expected = [[1000 + math.log(2)], [-np.inf], [np.inf]]
    np.testing.assert_allclose(run("ReduceLogSumExp", x, Fixed([1])), expected, rtol=1e-6)


@needs_opset(26)
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu]
)
def test_bitcast_keeps_every_pattern(dtype):
    size = np.dtype(dtype).itemsize
    bits = np.arange(256**size).astype(f"u{size}")
    code, bits_code = (helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (dtype, bits.dtype))
    assert run("BitCast", bits, to=code, opset=26).tobytes() == bits.tobytes()
    assert_same(run("BitCast", bits.view(dtype), to=bits_code, opset=26), bits)


@since_1_32("float8e8m0")
@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [2, 2]), ("down", [1, 1]), ("nearest", [1, 2])]
)
def test_cast_to_a_power_of_two(mode, expected):
    x = np.array([1.25, 1.5, np.inf], np.float32)
    for saturate, last in ((0, np.nan), (1, 2.0**127)):
        y = run("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate, opset=24)
        np.testing.assert_array_equal(y.astype(np.float32), [*expected, last])


X = random(2, 4, 5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Softmax", [X], {"opset": 11}),
        ("LogSoftmax", [X], {"opset": 7, "axis": 0}),
        ("Hardmax", [X], {"opset": 11, "axis": -2}),
        ("Clip", [X], {"opset": 7, "max": 0.25}),
        ("ReduceL1", [X], {"opset": 13, "axes": [0, -1], "keepdims": 0}),
        ("ReduceSumSquare", [X], {"opset": 18, "noop_with_empty_axes": 1}),
        ("Dropout", [X], {"opset": 7, "ratio": 0.3}),
        ("Dropout", [X, Fixed(np.float32(0)), np.array(True)], {"outputs": 2}),
        ("BatchNormalization", [X, *[abs(X[0])] * 4], {"opset": 7, "spatial": 0}),
        ("BatchNormalization", [X[0, 0], *[abs(X[0, 0, :1])] * 4], {"opset": 9}),
        ("QuickGelu", [X], {"domain": "com.microsoft"}),
        ("QuickGelu", [X], {"domain": "com.microsoft", "alpha": 0.5}),
    ],
)
def test_other_versions_and_domains(op_type, inputs, attributes):
    support.check(*one_node(op_type, *inputs, **attributes))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("ArgMax", [X[:, :0]], {"axis": 1}, "axis 1 of the shape .* is empty"),
        ("ReduceSum", [X, np.array([3])], {}, "axis 3 is out of range"),
        ("Clip", [X, X], {}, "min must be a scalar"),
        ("PRelu", [X, X.T], {}, "do not broadcast"),
        ("InstanceNormalization", [X, X[0, 0], X[0, 0]], {}, "scale has shape"),
        ("GroupNormalization", [X, *[X[0, :, 0]] * 2], {"num_groups": 3}, "do not divide"),
        ("SoftmaxCrossEntropyLoss", [X[0], np.array([0, 1, 5, 2])], {}, "index is out of range"),
        ("Dropout", [X, None, np.array(False)], {}, "export for inference"),
        ("NonZero", [X], {}, "depends on the data: leave it to ORT"),
        ("RandomUniformLike", [X], {}, "feed them in"),
    ],
)
def test_refusals_name_the_node_and_the_cause(op_type, inputs, attributes, message):
    with pytest.raises(Exception, match=f"{op_type} node 'subject': .*{message}"):
        run(op_type, *inputs, symbolic=True, **attributes)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint32])
def test_division_is_exact_next_to_a_multiple(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    b = rng.integers(limits.min, limits.max, 3000) >> rng.integers(0, limits.bits, 3000)
    b[b == 0] = 1
    a = (limits.max // b * b + np.array([[-1], [0], [1]])).clip(limits.min, limits.max)
    a = np.concatenate([a, -a]) if limits.min else a
    assert_same(
        run("Div", a.astype(dtype), b.astype(dtype)), ((a - np.fmod(a, b)) // b).astype(dtype)
    )
    assert_same(run("Mod", a.astype(dtype), b.astype(dtype)), (a % b).astype(dtype))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_nodes_after_run_time_axes_are_claimed(keepdims):
    model = support.parse(f"""g (float[A, B, C] x, int64[1] axes) => (float[] y) {{
        total = ReduceSum<keepdims = {keepdims}>(x, axes)
        y = Neg(total)
    }}""")
    support.check(model, *({"x": X, "axes": np.array([axis])} for axis in (0, -1)))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(2**21, 1), (2**14, 130)])
def test_partial_sums_of_halves_do_not_overflow(shape, symbolic):
    x = np.full(shape, 1024, np.float16)
    x[len(x) // 2 :], x[0] = -1024, 1027
    y = run("ReduceSum", x, Fixed([0]), symbolic=symbolic)
    np.testing.assert_allclose(y, np.full((1, shape[1]), 3), atol=3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_remainders_are_exact(dtype):
    """Near-multiples make the quotient round up; large quotients and specials take C's `fmod`."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    b = rng.standard_normal(4096).astype(dtype)
    multiples = b * np.rint(2 ** np.linspace(0, limits.nmant + 3, b.size)).astype(dtype)
    special = np.array(
        [0, -0.0, 1, -3, np.inf, -np.inf, np.nan, limits.max, limits.tiny / 8], dtype
    )
    pairs = [(multiples, b), (np.nextafter(multiples, dtype(0)), b), (-b[::-1] * 9, b)]
    pairs += [(np.full(16, x), np.full(16, y)) for x in special for y in special]
    a, b = (np.concatenate(each) for each in zip(*pairs, strict=True))
    model, feeds = one_node("Mod", a, b, fmod=1)
    [y] = support.nxrt_session(model).run(None, feeds)
    with np.errstate(invalid="ignore"):
        expected = np.fmod(a, b)
    np.testing.assert_array_equal(y, expected)
    assert (np.signbit(y) == np.signbit(expected))[expected == expected].all()
