"""Activations, arithmetic, logic and casts."""

import platform

import numpy as np
import pytest
from onnx import TensorProto

from tests.parity.sweep import (
    EXACT,
    broadcast_pairs,
    compare,
    compare_models,
    extremes,
    fixed,
    ints,
    odd_values,
    pin_difference,
    pin_model,
    plain_values,
    seeded,
    typed,
)
from tests.support import Fixed, one_node, parse
from tests.versions import recent_kernels

pytestmark = recent_kernels
FLOATS = (np.float32, np.float64, np.float16)
INTEGERS = (np.int32, np.int64, np.int8, np.uint8, np.uint64)
NAN, INF = np.nan, np.inf
on_x86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"),
    reason="C leaves this conversion to the CPU",
)


def notable(dtype):
    """The type's extremes, the places where exponentials overflow, and a few plain values."""
    values = [extremes(dtype), plain_values(seeded("notable"), 12, dtype)]
    if np.dtype(dtype).kind == "f":
        more = np.array([1e-42, 1e-20, 1e-8, 10, 20, 88, 89, 104, 710, 1e10, 1e20])
        with np.errstate(over="ignore"):
            values.append(np.concatenate([more, -more]).astype(dtype))
    return np.concatenate(values)


def unary_cases(dtype):
    x = notable(dtype)
    return [(x,), (x[:1],), (x[:0],)]


def binary_cases(op_type, dtype, right=None):
    """Every pair of notable values, then odd shapes."""
    rng, right = seeded(op_type), notable(dtype) if right is None else right
    shapes = [*broadcast_pairs(rng, 20), ((2, 3), (3, 2)), ((0, 1), (2, 1))]
    drawn = [(odd_values(rng, a, dtype), rng.choice(right, b)) for a, b in shapes]
    return [(notable(dtype)[:, None], right[None]), *drawn]


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [
        *typed(["Sqrt", "Floor", "Ceil", "Round", "Exp", "Log", "Reciprocal"], *FLOATS),
        *typed(["Sin", "Cos", "Tanh", "Sigmoid", "IsNaN", "IsInf"], *FLOATS),
        *typed(["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh"], np.float32),
        *typed(["Atanh", "Erf", "Softplus", "Softsign", "Mish", "HardSwish"], np.float32),
        *typed(["Abs", "Neg", "Relu"], np.float32, np.float64, np.int32, np.int8),
        *typed(["BitwiseNot"], *INTEGERS),
        *typed(["Not"], np.bool_),
    ],
)
def test_unary(op_type, dtype):
    compare(op_type, unary_cases(dtype), signed_zeros=op_type not in ("Relu", "Erf", "Mish"))


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Sign"], *FLOATS, *INTEGERS))
def test_sign(op_type, dtype):
    compare(op_type, unary_cases(dtype), signed_zeros=True)


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        *((name, {}) for name in ("LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu")),
        *((name, {}) for name in ("HardSigmoid", "Shrink", "Gelu")),
        ("Gelu", {"approximate": "tanh"}),
        ("QuickGelu", {"domain": "com.microsoft"}),
        ("Swish", {"opset": 24}),
        *(
            pytest.param(name, node, marks=pytest.mark.slow)
            for name, node in [
                ("LeakyRelu", {"alpha": 0.0}),
                ("LeakyRelu", {"alpha": -2.0}),
                ("ThresholdedRelu", {"alpha": -1.0}),
                ("Elu", {"alpha": -1.0}),
                ("Selu", {"alpha": -1.0, "gamma": -2.0}),
                ("Celu", {"alpha": -1.0}),
                ("HardSigmoid", {"alpha": 0.0}),
                ("Shrink", {"bias": 1.5, "lambd": -1.0}),
                ("Swish", {"alpha": 0.0, "opset": 24}),
                ("IsInf", {"detect_negative": 0}),
                ("IsInf", {"detect_positive": 0}),
            ]
        ),
    ],
    ids=str,
)
def test_activations(op_type, node):
    compare(op_type, unary_cases(np.float32), **node)


def test_celu_without_a_scale_is_left_to_ort():
    assert compare("Celu", unary_cases(np.float32), alpha=0.0, may_decline=True, least=0).declined


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [
        *typed(["Add", "Sub", "Mul", "Max", "Min"], *FLOATS, *INTEGERS),
        *typed(["Equal", "Less", "LessOrEqual"], np.float32, np.int64),
        *typed(["Greater", "GreaterOrEqual"], np.float32, np.int64),
        *typed(["Div", "Pow", "Sum"], *FLOATS),
        *typed(["Mean", "PRelu"], np.float32),
        *typed(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], np.int32, np.uint8),
        *typed(["And", "Or", "Xor"], np.bool_),
    ],
)
def test_binary(op_type, dtype):
    compare(op_type, binary_cases(op_type, dtype))


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Div", "Mod"], *INTEGERS))
def test_integer_division(op_type, dtype):
    # ORT's process dies on the lowest number over -1.
    divisors = np.array([x for x in notable(dtype) if int(x) not in (0, -1)])
    compare(op_type, binary_cases(op_type, dtype, divisors))


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Mod"], *FLOATS))
def test_float_remainder(op_type, dtype):
    compare(op_type, binary_cases(op_type, dtype), fmod=1)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts(direction):
    cases = binary_cases("BitShift", np.uint32, np.arange(32, dtype=np.uint32))
    compare("BitShift", cases, direction=direction)


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Max", "Min", "Where"])
def test_three_inputs_broadcast_together(op_type):
    rng, first = seeded(op_type), np.bool_ if op_type == "Where" else np.float32
    cases = [
        (odd_values(rng, a, first), odd_values(rng, b), plain_values(rng, a[1:]))
        for a, b in broadcast_pairs(rng, 30)
    ]
    compare(op_type, cases)


@pytest.mark.parametrize("symbolic", [True, False])
def test_a_slope_may_be_larger_than_its_input(symbolic):
    rng = seeded("PRelu")
    compare("PRelu", [(plain_values(rng, 4), plain_values(rng, (3, 1)))], symbolic=symbolic)


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5])
def test_constant_exponents(exponent):
    compare("Pow", [(notable(np.float32), Fixed(np.float32(exponent)))])


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Pow"], np.int64, np.int32))
def test_integer_powers_that_fit(op_type, dtype):
    bases, exponents = np.array([[-7], [-2], [-1], [1], [2], [5]], dtype), np.arange(-3, 9)
    compare(op_type, [(bases, exponents.astype(kind)) for kind in (dtype, np.float32)])


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Clip"], *FLOATS, np.int32, np.uint8))
def test_clip_with_fed_or_omitted_bounds(op_type, dtype):
    x, bounds = notable(dtype), extremes(dtype)
    if dtype is np.float16:
        bounds = bounds[:-1]  # ORT compares halves in another way, in which NaN is not special.
    both = [(x, low, high) for low in bounds for high in bounds]
    single = [case for bound in bounds for case in ((x, bound), (x, None, bound))]
    compare(op_type, [*both, *single, (x,), (x[:0],)], tolerance=EXACT)


@pytest.mark.parametrize(
    "bounds", [(0, NAN), (NAN, 1), (None, 0), (0, None), (2, 1), (-INF, INF)], ids=str
)
def test_clip_with_constant_bounds(bounds):
    given = [None if bound is None else np.float32(bound) for bound in bounds]
    compare("Clip", fixed([(notable(np.float32), *given)], 1, 2), tolerance=EXACT)


def test_clip_by_attributes():
    compare("Clip", unary_cases(np.float32), opset=6, max=0.0, tolerance=EXACT)


def test_a_clipped_logarithm_of_zero_is_finite():
    text = 'g (float[n] p) => (float[n] y) { l = Log(p)  c = Clip(l, "", top)  y = Mul(p, c) }'
    compare_models([(parse(text, top=np.float32(0)), {"p": np.float32([0, 0.25, 0.75])})])


@pytest.mark.parametrize("opset", [7, 10, 12, 22])
def test_dropout_and_its_mask(opset):
    compare("Dropout", unary_cases(np.float32), outputs=2, opset=opset)


def cast_cases(source, target):
    """Only values for which C defines the conversion, on any CPU."""
    x = notable(source)
    if x.dtype.kind == "f" and np.dtype(target).kind in "iu":
        limits = np.iinfo(target)
        x = x[(x.astype(np.float64) > limits.min - 1) & (x.astype(np.float64) < limits.max)]
    return [(x, np.zeros(1, target)), (x[:0], np.zeros(0, target))]


@pytest.mark.parametrize(("op_type", "source"), typed(["CastLike"], *FLOATS, *INTEGERS, np.bool_))
def test_casts(op_type, source):
    for target in (np.float16, np.float64, np.int8, np.int64, np.uint32, np.bool_):
        compare(op_type, cast_cases(source, target), tolerance=EXACT)


@on_x86
@pytest.mark.parametrize(("op_type", "dtype"), typed(["Cast"], np.float32, np.float64))
def test_floats_outside_an_integer_type(op_type, dtype):
    x = np.array([-2.5, -1, -300, -70000, 300, 70000, 2e9, -2e9, 3e9, 4e9], dtype)
    for to in ("UINT8", "INT16", "UINT32", "UINT64"):
        compare(op_type, [(x,), (x[:1],)], to=getattr(TensorProto, to))
    for to in ("INT32", "INT64"):
        compare(op_type, [(notable(dtype),)], to=getattr(TensorProto, to))


def there_and_back(x, to, attributes=""):
    kind = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    text = f"""g ({kind}[n] x) => (float[n] y) {{
        narrow = Cast<to = {getattr(TensorProto, to)} {attributes}>(x)
        y = Cast<to = 1>(narrow) }}"""
    return parse(text, opset=25), {"x": x}


@pytest.mark.parametrize("to", ["FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2FNUZ"])
def test_wide_numbers_round_to_float32_first(to):
    near_ties = 1 + 2.0 ** -np.array([3, 4, 8, 11]) + 2**-30
    doubles = np.concatenate([near_ties, notable(np.float64)])
    compare_models([there_and_back(doubles, to)], tolerance=EXACT)
    compare_models([there_and_back(ints(2**24 + 2**16 + 1, -17, 0), to)], tolerance=EXACT)


@pytest.mark.parametrize("saturate", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_negative_number_is_too_small_for_an_exponent(saturate):
    run = there_and_back(notable(np.float32), "FLOAT8E8M0", f", saturate = {saturate}")
    compare_models([run], tolerance=EXACT)


def test_bit_cast():
    compare("BitCast", unary_cases(np.float32), to=TensorProto.INT32, opset=26)


@pytest.mark.slow
@pytest.mark.parametrize("op_type", ["Add", "Div", "Max", "Pow", "PRelu", "Less"])
def test_folded_constants(op_type):
    x = notable(np.float32)
    compare_models([one_node(op_type, Fixed(x[:, None]), Fixed(x))])


def test_pin_shrink_is_exact():
    x = ints(2**24 + 1)
    pin_difference("Shrink", (x,), ort_gives=ints(2**24), nxrt_gives=x)


def test_pin_integer_powers_are_exact():
    rounded = ints(int(3.0**39))
    pin_difference("Pow", (ints(3), ints(39)), ort_gives=rounded, nxrt_gives=ints(3**39))


@pytest.mark.parametrize(
    ("to", "value", "theirs", "ours"),
    [("FLOAT8E4M3FN", 480, 448, NAN), ("FLOAT8E5M2", 61441, NAN, INF)],
)
def test_pin_float8_just_overflows_as_specified(to, value, theirs, ours):
    model, feeds = there_and_back(np.float32([value]), to, ", saturate = 0")
    pin_model(model, feeds, ort_gives=np.float32([theirs]), nxrt_gives=np.float32([ours]))


def test_pin_where_keeps_a_negative_zero():
    text = """g (bool[n] c, float[n] x) => (float[n] y) {
        chosen = Where(c, x, x)  y = Reciprocal(chosen) }"""
    feeds = {"c": np.array([True]), "x": np.float32([-0.0])}
    pin_model(parse(text), feeds, ort_gives=np.float32([INF]), nxrt_gives=np.float32([-INF]))
