"""Errors of the math functions in ULPs, against a wider type. docs/math.md holds the bounds."""

import ctypes
import math
import re
from pathlib import Path

import mpmath
import numpy as np
import pytest

from nxrt import target
from nxrt.dtypes import DType
from nxrt.jit import build, loader
from nxrt.kernels import math as kernels
from nxrt.kernels.dsl.memory import load, span_of, store
from tests.kernels.math_harness import apply, forms, module_for, ulp_errors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])

SPECIAL = [0, 0.5, 1, 2, 3, 2.5, np.inf, np.nan]


def widened(x):
    if x.dtype == np.float64 and np.dtype(np.longdouble).itemsize == 8:
        pytest.skip("the oracle needs a long double that is wider than float64")
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def wide_erf(x, complement=False):
    name = "erfc" if complement else "erf"
    if x.dtype == np.float64:
        return np.fromiter(map(getattr(math, name), x.tolist()), np.float64)

    def evaluate(number):
        numerator, denominator = number.as_integer_ratio()
        return str(getattr(mpmath, name)(mpmath.mpf(numerator) / denominator))

    result = wide_erf(x.astype(np.float64), complement).astype(x.dtype)
    varying = (abs(x) < 30) & (x != 0)
    with mpmath.workprec(80):
        result[varying] = [np.longdouble(evaluate(number)) for number in x[varying]]
    return result


def wide_gelu(x):
    return x * wide_erf(-x / np.sqrt(x.dtype.type(2)), complement=True) / 2


def wide_gelu_tanh(x):
    scale = np.sqrt(2 / np.arccos(x.dtype.type(-1)))
    return x / (1 + np.exp(-2 * scale * (x + x.dtype.type("0.044715") * x**3)))


ORACLES = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "exp_nonpositive": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "erf": wide_erf,
    "gelu": wide_gelu,
    "gelu_tanh": wide_gelu_tanh,
}


def documented_bound(name, dtype):
    page = (Path(__file__).parents[2] / "docs/math.md").read_text("utf-8")
    row = re.search(rf"^\|[^|]*`{name}`[^|]*\| ([\d.]+)[^|]*\| ([\d.]+)", page, re.MULTILINE)
    return float(row[1 if dtype is np.float32 else 2])


def edge_values(dtype):
    info = np.finfo(dtype)
    extremes = np.array([info.smallest_subnormal, info.smallest_normal, info.max], dtype)
    x = np.concatenate([SPECIAL, extremes, abs(np.log(extremes)), np.log(extremes) + np.log(2)])
    x = x.astype(dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    return np.concatenate([x, -x])


def samples(dtype, count, seed=0):
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    reach = 1.02 * -math.log(info.smallest_subnormal)
    parts = [
        edge_values(dtype),
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        random.uniform(-1, 1, count),
        random.normal(0, 4, count),
        random.uniform(-reach, reach, count),
        random.choice([-1, 1], count) * (1 + random.normal(size=count) ** 9 / 1e4),
        random.normal(size=count) * 2 ** random.uniform(-info.nmant, 60, count),
        np.rint(2 ** random.uniform(0, 45, count)) * (np.pi / 2),
        random.normal(size=count // 8) * info.smallest_normal,
    ]
    return random.permutation(np.concatenate(parts, dtype=dtype))


def check_unary(name, x):
    dtype = x.dtype.type
    x = -abs(x) if name == "exp_nonpositive" else x
    exact, bound = ORACLES[name](widened(x)), documented_bound(name, dtype)
    for form in forms():
        actual = apply(getattr(kernels, name), x, **form)
        errors = ulp_errors(actual, exact)
        if name == "gelu_tanh" or (name, dtype) == ("gelu", np.float32):
            tail = (x < -0.5) & np.isfinite(x)
            errors[tail] = abs(actual - exact)[tail] / np.spacing(dtype(0.25))
        if name == "exp_nonpositive":
            smallest = np.finfo(dtype).smallest_normal
            assert not ((actual > 0) & (actual < smallest)).any()
            errors[(actual == 0) & (exact < 1.5 * smallest)] = 0
        assert errors.max() <= bound, f"{errors.max()} ULP at {x[errors.argmax()]!r} for {form}"


def sample_count(name, dtype, count):
    """mpmath takes a thousand times as long as NumPy."""
    return count // 20 if name in ("erf", "gelu") and dtype is np.float64 else count


@each_float
@pytest.mark.parametrize("name", ORACLES)
def test_error_is_within_the_documented_bound(name, dtype):
    check_unary(name, samples(dtype, sample_count(name, dtype, 4000)))


@pytest.mark.slow
@each_float
@pytest.mark.parametrize("name", ORACLES)
def test_error_on_a_dense_sweep(name, dtype):
    check_unary(name, samples(dtype, sample_count(name, dtype, 200_000), seed=1))
    if dtype is np.float32:
        check_unary(name, np.arange(0, 1 << 32, 1021, dtype=np.uint32).view(dtype))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@each_float
def test_angles_closest_to_a_multiple_of_half_pi(name, dtype):
    """In each binade, the convergents of a continued fraction give the worst cancellations."""
    info, angles = np.finfo(dtype), []
    with mpmath.workprec(1400):
        two_over_pi = int(mpmath.ldexp(2 / mpmath.pi, 1300))
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        divisor = 1 << (1300 - exponent)
        rest, earlier, mantissa = two_over_pi % divisor, 0, 1
        while (following := divisor // rest * mantissa + earlier) < 2 << info.nmant:
            divisor, rest, earlier, mantissa = rest, divisor % rest, mantissa, following
        angles.append(math.ldexp(mantissa, exponent))
    check_unary(name, np.array(angles, dtype))


@each_float
def test_exact_values(dtype):
    inf = np.inf
    cases = {
        "exp": {0: 1, -inf: 0, inf: inf},
        "exp_nonpositive": {0: 1, -1e4: 0, -inf: 0},
        "log": {1: 0},
        "cos": {0: 1},
        "cosh": {0: 1},
        "acos": {1: 0},
        "acosh": {1: 0},
        "tanh": {50: 1, inf: 1, -inf: -1},
        "erf": {7: 1, inf: 1, -inf: -1},
        "sigmoid": {0: 0.5, 50: 1, inf: 1, -1e4: 0, -inf: 0},
        "gelu": {50: 50, inf: inf, -50: 0},
        "gelu_tanh": {50: 50, inf: inf, -50: 0},
    }
    for form in forms():
        for name, pairs in cases.items():
            actual = apply(getattr(kernels, name), np.array(list(pairs), dtype), **form)
            assert actual.tolist() == list(pairs.values()), name


@each_float
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos", "exp_nonpositive"])
def test_bounded_functions_never_pass_one(name, dtype):
    x = np.concatenate([np.linspace(-45, 45, 200_000), np.geomspace(1e-20, 1, 2000)], dtype=dtype)
    x = -abs(x) if name == "exp_nonpositive" else x
    for form in forms():
        assert abs(apply(getattr(kernels, name), x, **form)).max() <= 1


@each_float
@pytest.mark.parametrize("name", [*ORACLES, "power"])
def test_a_lane_does_not_depend_on_its_neighbours(name, dtype):
    function, level = getattr(kernels, name), target.runnable()[0]
    operands = [samples(dtype, 1000, seed) for seed in range(2 if name == "power" else 1)]
    if name == "exp_nonpositive":
        operands = [-abs(operands[0])]
    alone = apply(function, *operands, target=level, scalar=True)
    np.testing.assert_array_equal(apply(function, *operands, target=level), alone)


@each_float
@pytest.mark.parametrize("count", [4000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_power_is_within_the_documented_bound(dtype, count):
    x, y = samples(dtype, count), samples(dtype, count, seed=1)
    reach = -math.log(np.finfo(dtype).smallest_subnormal)
    in_range = np.random.default_rng(2).uniform(-reach, reach, len(x)) / np.log(abs(x))
    edge_x, edge_y = map(np.ravel, np.meshgrid(edge_values(dtype), edge_values(dtype)))
    y = np.concatenate([y, in_range, np.rint(in_range), edge_y], dtype=dtype)
    # Arithmetic quiets signalling NaNs, which C's pow does not treat as NaNs.
    x, y = np.concatenate([x, abs(x), x, edge_x]) * 1, y * 1
    exact = np.power(widened(x), widened(y))
    for form in forms():
        errors = ulp_errors(apply(kernels.power, x, y, **form), exact)
        worst = errors.argmax()
        assert errors[worst] <= documented_bound("power", dtype), (x[worst], y[worst], form)


@each_float
def test_power_is_exact_when_it_can_be(dtype):
    limit = 2 << np.finfo(dtype).nmant
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(4000)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(cases, dtype).T
    for form in forms():
        np.testing.assert_array_equal(apply(kernels.power, x, y, **form), expected)


@pytest.mark.parametrize(
    ("base", "exponent"), [("i1", "i1"), ("u2", "i4"), ("i4", "u8"), ("i8", "i8"), ("u8", "u1")]
)
def test_integer_power_wraps_and_truncates(base, exponent):
    def operands(kind):
        info = np.iinfo(kind)
        return [n for n in (*range(-3, 12), 63, 101, info.min, info.max) if n >= info.min]

    def power(x, y):
        return 0 if y < 0 and abs(x) != 1 else pow(x, abs(y), 1 << 64)

    pairs = [(x, y) for x in operands(base) for y in operands(exponent)]
    expected = np.array([power(*pair) for pair in pairs], np.uint64).astype(base)
    x, y = np.array([x for x, _ in pairs], base), np.array([y for _, y in pairs], exponent)
    for form in forms():
        np.testing.assert_array_equal(apply(kernels.integer_power, x, y, **form), expected)


def test_numba_code_calls_the_functions_directly():
    def kernel(out, x):
        span = span_of(8, 8)
        squares = kernels.power(kernels.widen_float16(load(x, span)), np.float32(2))
        store(out, kernels.narrow_float16(squares), span)
        return 0

    cpu, symbol = target.host(), "math_test_direct"
    module = build.optimized_module(kernel, [DType.float16] * 2, 2, symbol, cpu, framed=False)
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(
        loader.load(symbol, build.object_code(module, cpu))
    )
    x, out = np.arange(-4, 4, dtype=np.float16), np.zeros(8, np.float16)
    assert call(out.ctypes.data, x.ctypes.data) == 0
    np.testing.assert_array_equal(out, x * x)


def everything(x):
    """Each function applied in turn, so that none is optimised away."""
    dtype = x.dtype
    for name in ORACLES:
        x = getattr(kernels, name)(x)
    x = kernels.power(x, x)
    for name in (name for name in kernels.__all__ if name.startswith("narrow_")):
        narrow_type = re.search(r"b?float[^_]+", name)[0]
        x = getattr(kernels, f"widen_{narrow_type}")(getattr(kernels, name)(x)).to(dtype)
    return x


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lanes", [16, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("level", target.LEVELS)
def test_every_level_compiles_without_a_library_call(level, lanes, dtype):
    cpu = target.LEVELS[level]
    _, module = module_for(everything, (dtype,), dtype, cpu, lanes)
    calls = re.findall(r"^\s(?:callq?|blr?)\s(.*)", build.assembly(module, cpu), re.MULTILINE)
    assert set(calls) <= {"__chkstk"}  # Windows' probe of a large frame.
