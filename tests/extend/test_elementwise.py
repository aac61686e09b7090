import math
import re
from math import erf

import ml_dtypes
import numba
import numpy as np
import onnx
import pytest

import nxrt
from nxrt.extend import ufuncs
from tests import support
from tests.comparison import product_terms
from tests.extend.models import parse, run
from tests.support import assert_close, random

BETWEEN = "g (float[N, 9] x) => (float[N, 9] y) { a = Neg(x) b = my.F(a) y = Relu(b) }"


def by_element(function, *inputs, dtype=None):
    """The function itself, in plain Python on NumPy scalars."""
    inputs = np.broadcast_arrays(*inputs)
    with np.errstate(all="ignore"):
        results = [function(*row) for row in zip(*(x.flat for x in inputs), strict=True)]
    return np.array(results).astype(dtype or inputs[0].dtype).reshape(inputs[0].shape)


def launched(function, *inputs, **options):
    """Checks the function as an op, and gives the names of the kernels."""
    nxrt.elementwise("my", "F", **options)(function)
    with support.recorded_plans() as plans:
        actual = run("F", *inputs)
    assert_close(actual, [by_element(function, *inputs, dtype=options.get("dtypes"))])
    return set(support.kernel_names(plans[0]))


def test_it_fuses_with_its_neighbours_into_vector_code():
    @nxrt.elementwise("my", "F")
    def soft_clip(x):
        return math.tanh(x) / (1 + abs(x))

    x, model = random(33, 9), parse(BETWEEN)
    expected = np.maximum(np.tanh(-x) / (1 + abs(x)), 0)
    assert_close(support.nxrt_session(model, optimize=True).run(None, {"x": x}), [expected])
    [step] = nxrt.explain(model).partitions[0].steps
    assert set(step.op_types) == {"Neg", "F", "Relu"}
    assert re.search(r"fdiv <\d+ x float>", step.llvm_ir) and "@tanh" not in step.llvm_ir
    assert soft_clip(0.5) == math.tanh(0.5) / 1.5


def test_it_fuses_into_a_product():
    nxrt.elementwise("my", "F")(lambda x: x if x > 0 else 0.1 * x)
    w, x = random(26, 40), random(7, 26)
    model = parse("g (float[N, 26] x) => (float[N, 40] y) { a = MatMul(x, w) y = my.F(a) }", w=w)
    with support.recorded_plans() as plans:
        actual = support.nxrt_session(model).run(None, {"x": x})
    assert_close(actual, [np.maximum(x @ w, 0.1 * (x @ w))], terms=product_terms(x, w))
    assert support.kernel_names(plans[0]) == ["matmul"]


@numba.njit
def cube(x):
    return x**3


def branching(x, y):
    if x > 0 and y > 0:
        return cube(x) + erf(y)
    for _ in range(3):
        x = max(x * 0.5, y, -1) if -1 < y <= 0.5 else min(x, 0.25) - np.float32(0.5)
    return np.clip(np.where(np.float32(0) < x, x, math.pi * y), -2, 1) + int(y * 3) + round(y)


def test_branches_loops_helpers_and_broadcasting():
    assert branching.__name__ not in launched(branching, random(40, 1), random(37, seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8])
def test_each_ufunc_agrees_with_numpy(dtype):
    a, b = (random(3, 37, dtype=dtype, seed=seed) for seed in (0, 1))
    cases = []
    for name in ufuncs.ON_NUMBERS:
        ufunc, kinds = getattr(np, name), f"{np.dtype(dtype).char * getattr(np, name).nin}->"
        is_left_to_numba = name == ("floor_divide" if dtype is np.float32 else "reciprocal")
        if any(x.startswith(kinds) for x in ufunc.types) and not is_left_to_numba:
            cases.append(ufunc)

    def everything(which, a, b):
        result = 0
        for number, ufunc in enumerate(cases):
            value = ufunc(*(a, abs(b) if ufunc is np.power else b)[: ufunc.nin])
            result = np.where(which == number, value, result)
        return result

    nxrt.elementwise("my", "F", dtypes="float64")(everything)
    which = np.arange(len(cases), dtype=np.int32).reshape(-1, 1, 1)
    [actual] = run("F", which, a, b)
    with np.errstate(all="ignore"):
        expected = everything(which, a, b)
    for ufunc, ours, theirs in zip(cases, actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=3e-6, err_msg=ufunc.__name__)


TABLE = np.array([2.0, 3.0, 5.0])


def halvings(x):
    count = 0
    while x > 0.1:
        x, count = x / 2, count + 1
    return count + TABLE[count % 3] + math.lgamma(2 + abs(x))


def test_what_cannot_be_traced_runs_element_by_element():
    assert "halvings" in launched(halvings, random(300, 70))


def test_a_random_number_is_drawn_for_each_element():
    nxrt.elementwise("my", "F")(lambda x: x + np.random.random())
    assert len(np.unique(run("F", np.zeros(50)))) == 50


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats(dtype):
    nxrt.elementwise("my", "F")(lambda x: x / (1 + abs(x)))
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"a = Cast<to = {code}>(x) b = my.F(a) y = Cast<to = 1>(b)"
    x = random(50)
    [y] = support.nxrt_session(parse(f"g (float[N] x) => (float[N] y) {{ {body} }}")).run(
        None, {"x": x}
    )
    assert_close([y], [x / (1 + abs(x))], 4 * float(ml_dtypes.finfo(dtype).eps) + 2e-7)


def test_attributes_optional_inputs_and_several_outputs():
    @nxrt.elementwise("my", "F", dtypes=[None, bool])
    def shift(x, y=None, *, by, mode="add"):
        x = x + by if mode == "add" else x - by
        return x if y is None else x * y, x > 0

    x = random(9)
    assert_close(run("F", x, outputs=2, by=0.5), [x + 0.5, x + 0.5 > 0])
    assert_close(run("F", x, x, by=2, mode="less"), [(x - 2) * x])
    with pytest.raises(Exception, match="shift needs the attribute 'by'"):
        run("F", x)
    with pytest.raises(Exception, match="shift lacks the attribute 'colour'"):
        run("F", x, by=1, colour=2)


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_raise_fails_only_the_runs_that_reach_it(is_traced):
    @nxrt.elementwise("my", "F")
    def root(x):
        if x < 0:
            raise ValueError("no root of a negative")
        return math.sqrt(x) if is_traced else math.sqrt(x) * math.gamma(x * 0 + 1)

    model, feeds = support.one_node("F", abs(random(50_000)), domain="my")
    session, bad = support.nxrt_session(model), feeds["x0"].copy()
    bad[-1] = -1
    line = root.py_func.__code__.co_firstlineno + 3
    message = rf"F node 'subject'.*ValueError: no root of a negative \(.*, line {line}\)"
    with pytest.raises(Exception, match=message):
        session.run(None, {"x0": bad})
    assert_close(session.run(None, feeds), [np.sqrt(feeds["x0"])])


def test_a_division_in_a_branch_that_is_not_taken_does_no_harm():
    a, b = random(99, dtype=np.int32), random(99, dtype=np.int32, seed=1)
    assert 0 in b
    launched(lambda a, b: a // b + a % b if b != 0 else -1, a, b)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x / 2, np.int32([1]), "returns a float for int32 input: choose its `dtypes`"),
        (lambda x: (x, x), np.float32([1]), "returns 2 values"),
        (lambda x: x if x > 0 else None, np.float32([1]), "without returning a value"),
        (lambda x: x + "a", np.float32([1]), r'test_elementwise.py", line \d+:\s.*x \+ "a"'),
    ],
)
def test_a_faulty_function_stops_the_session(function, x, message):
    nxrt.elementwise("my", "F")(function)
    with pytest.raises(Exception, match=f"(?s)F node 'subject'.*{message}"):
        run("F", x)
