import math
import threading

import numba
import numpy as np
import pytest

import nxrt
from tests import support
from tests.extend.models import parse, run
from tests.support import assert_close, random


def define_top():
    @nxrt.kernel(
        "my",
        "Top",
        shape=lambda x, *, k: [(x[0], min(k, x[1]))] * 2,
        dtypes=[None, "int64"],
        parallel=True,
    )
    def top(x, values, indices, *, k=2, order="down"):
        for row in range(x.shape[0]):
            best = np.argsort(-x[row] if order == "down" else x[row])[:k]
            values[row], indices[row] = x[row][best], best


@pytest.mark.slow
def test_allocation_attributes_and_several_outputs_between_built_in_ops():
    define_top()
    body = 'a = Neg(x) v, i = my.Top<k = 3, order = "up">(a) y = Abs(v) j = Add(i, i)'
    model = parse(f"g (float[N, M] x) => (float[N, K] y, int64[N, K] j) {{ {body} }}")
    session = support.nxrt_session(model, optimize=True)
    assert len(support.assignment(session)[nxrt.get_ep_name()]) == 1
    for shape in (900, 50), (3, 2), (0, 5):
        x = random(*shape)
        best = np.argsort(-x, axis=1)[:, :3]
        assert_close(session.run(None, {"x": x}), [abs(np.take_along_axis(x, best, 1)), 2 * best])


def test_scalars_omitted_inputs_tensor_attributes_and_mixed_types():
    from onnx import numpy_helper

    @nxrt.kernel("my", "G", dtypes=[None, "int32"])
    def pick(x, bias, which, y, count, *, table, steps):
        y[()] = x[which[()]] * table[1] + steps[1]
        if bias is not None:
            y[()] += bias[0]
        count[()] = len(steps)

    @nxrt.kernel("my", "F", shape=lambda x, bias, which: [(), ()], dtypes=[None, "int32"])
    def again(x, bias, which, y, count, *, table, steps):
        pick(x, bias, which, y, count, table=table, steps=steps)

    x, table = np.float16([1, 2, 3]), numpy_helper.from_array(np.float32([0, 10]))
    actual = run("F", x, None, np.int64(2), outputs=2, table=table, steps=[4, 5, 6])
    assert_close(actual, [np.float16(35), np.int32(3)])


def test_a_rule_may_check_and_may_need_actual_sizes():
    def rule(a, b):
        if a != b:
            raise ValueError(f"{a} is not {b}")
        return (math.isqrt(a[0]),)

    @nxrt.kernel("my", "F", shape=rule)
    def head(a, b, y):
        for i in range(y.size):
            y[i] = a[i] + b[i]

    model = parse("g (float[N] a, float[M] b) => (float[K] y) { c = my.F(a, b) y = Neg(c) }")
    session = support.nxrt_session(model)
    for size in 16, 9, 0:
        x = random(size)
        assert_close(session.run(None, {"a": x, "b": x}), [-2 * x[: math.isqrt(size)]])
    with pytest.raises(Exception, match=r"F node 'f0'.*ValueError: \(3,\) is not \(4,\)"):
        session.run(None, {"a": random(3), "b": random(4)})


def copy(x, y):
    for i in range(y.size):
        y[i] = x[i]


def test_arithmetic_and_checks_in_a_rule_need_one_variant():
    def rule(x):
        assert x[0] >= 2
        return (x[0] // 2 - 1,)

    nxrt.kernel("my", "F", shape=rule)(copy)
    model = parse("g (float[N] x) => (float[K] y) { c = my.F(x) y = Neg(c) }")
    assert support.variant_counts(model, [{"x": random(n)} for n in (2, 9, 100)]) == [1]
    assert_close(run("F", x := random(9)), [x[:3]])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: x[0], "must give a tuple of ints, not 5"),
        (lambda x: (x[0], x[0] - 9), r"negative size: \[5, -4\]"),
        (lambda x: (x[3],), "shape rule raised IndexError"),
        (lambda x: (4,), "same first axis"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_faulty_rule_is_named(rule, message, symbolic):
    nxrt.kernel("my", "F", shape=rule, parallel=True)(copy)
    with pytest.raises(Exception, match=message):
        run("F", random(5), symbolic=symbolic)


def test_an_exception_fails_its_own_run_with_its_message():
    @nxrt.kernel("my", "F")
    @numba.njit(boundscheck=True)
    def fussy(x, y):
        if x[0] < 0:
            raise ValueError(f"got {x[0]}")
        y[0] = x[x[0]]

    session = support.nxrt_session(parse("g (int64[1] x) => (int64[1] y) { y = my.F(x) }"))
    messages = {}

    def fail(value):
        for _ in range(50):
            with pytest.raises(Exception) as caught:
                session.run(None, {"x": np.int64([value])})
            messages.setdefault(value, set()).add(str(caught.value))

    threads = [threading.Thread(target=fail, args=[value]) for value in (-1, -2, 7)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    [first], [second], [third] = (messages[value] for value in (-1, -2, 7))
    assert "F node 'f0': fussy failed: ValueError: got -1 (" in first and "got -2" in second
    assert "IndexError" in third
    assert_close(session.run(None, {"x": np.int64([0])}), [np.int64([0])])


def mistyped(x, y):
    y[0] = x.no_such_method()


def scribbling(x, y):
    x[0] = 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (mistyped, rf'py", line {mistyped.__code__.co_firstlineno + 1}:.*Unknown attribute'),
        (scribbling, r"x\[0\] = 1.*readonly"),
        (lambda x, y: x[0], "must write into its outputs"),
    ],
)
def test_a_typing_error_points_at_the_line(function, message):
    nxrt.kernel("my", "F")(function)
    with pytest.raises(Exception, match=f"(?s)F node 'subject'.*{message}"):
        run("F", random(3))


def test_a_node_that_is_declined_says_why():
    nxrt.kernel("my", "F", accepts=["float32", np.float16])(copy)
    model, _ = support.one_node("F", np.int32([1]), domain="my")
    with pytest.raises(Exception, match="copy accepts float16, float32, not int32"):
        nxrt.session(model, support.session_options())


@pytest.mark.skipif(support.ORT_RELEASE < 25, reason="ORT hands over no node inside a body")
def test_it_is_claimed_among_orts_nodes_and_inside_a_branch():
    nxrt.kernel("my", "F")(copy)
    branch = "then_branch = t () => (float[N] p) { p = my.F(a) }"
    other = "else_branch = e () => (float[N] q) { q = Neg(a) }"
    body = f"a = Abs(x) b = If(c) <{branch}, {other}> d = my.F(b) y = Sqrt(d)"
    model, x = parse(f"g (float[N] x, bool c) => (float[N] y) {{ {body} }}"), random(5)
    for options in {}, {"exclude_ops": "Abs,Sqrt,F"}:
        session = nxrt.session(model, support.session_options(), **options)
        assert_close(session.run(None, {"x": x, "c": np.array(True)}), [np.sqrt(abs(x))])


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: nxrt.elementwise(abs, "F"), "give a domain and an op type"),
        (lambda: nxrt.elementwise("my", "F")(abs), "a kernel is a Python function"),
        (lambda: nxrt.elementwise("my", "F")(lambda *x: 0), r"without \*x"),
        (lambda: nxrt.elementwise("my", "F")(lambda x, k=2: 0), r"put \* before it"),
        (lambda: nxrt.elementwise("my", "F", dtypes=complex), "is not one of float32"),
        (lambda: nxrt.kernel("my", "F")(lambda x: 0), "followed by 1 output"),
        (lambda: nxrt.kernel("my", "F", shape=(3,)), "shape must be a function"),
    ],
)
def test_a_faulty_definition_is_refused_at_once(define, message):
    with pytest.raises(TypeError, match=message):
        define()
