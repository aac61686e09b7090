"""`nxrt.check` on ops that ORT lacks."""

import math
import pickle

import numba
import numpy as np
import pytest

import nxrt
from nxrt.extend import interpreted
from tests import support
from tests.extend.models import parse
from tests.support import random

MODEL = parse("g (float[N, M] x) => (float[N] y) { a = Abs(x) b = my.F<k = 2.0>(a) y = Neg(b) }")
SAME = parse("g (float[N] x) => (float[N] y) { y = my.F(x) }")


def text(report):
    return " ".join(str(report).split())


def row_sums(x, y, *, k=1.0):
    for i in range(x.shape[0]):
        y[i] = 0
        for j in range(x.shape[1]):
            y[i] += k * x[i, j]


def define(function=row_sums, **options):
    return nxrt.kernel("my", "F", shape=lambda x: x[:1], **options)(function)


def test_a_kernel_is_held_to_its_reference():
    define(reference=lambda x, *, k: k * x.sum(1))
    found = nxrt.check(MODEL, dims={"N": 5})
    [op] = found.new_ops
    assert found and (op.name, op.oracle, op.inputs, op.elements) == (
        "f1",
        "reference",
        "[5, 64]",
        5,
    )
    define(reference=lambda x, k: k * x[:, 1:].sum(1))
    found = nxrt.check(MODEL, dims={"N": 5})
    assert not found and found.first_mismatch.name == "f1" and not found.outputs[0].ok
    assert "The F node 'f1' differs from its reference" in text(found)
    assert nxrt.check(MODEL, dims={"N": 5}, tolerance=0.5)


def test_a_fault_is_found_even_if_later_nodes_hide_it():
    define(reference=lambda x: x.sum(1))
    model = parse("g (float[N, M] x) => (float[N] y) { b = my.F<k = 2.0>(x) y = Sign(b) }")
    found = nxrt.check(model)
    assert not found and found.outputs[0].ok and found.first_mismatch.op_type == "F"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x.sum(0), "it gives float32[1], and its reference float32[64]"),
        (lambda x: None, "must return 1 array(s) of real numbers"),
        (lambda x: (x, x), "must return 1 array(s)"),
        (lambda x: x.nope, "its reference raised AttributeError"),
        (lambda x: x.fill(0), "read-only"),
    ],
)
def test_a_faulty_reference_is_named(reference, message):
    define(reference=reference)
    found = nxrt.check(MODEL)
    assert not found and message in text(found) and found._repr_html_()


def test_without_a_reference_the_function_runs_in_python():
    define()
    found = nxrt.check(MODEL)
    assert found and found.new_ops[0].oracle == "python" and "give it a reference=" in text(found)

    def shifted(x, y, *, k):
        y[0] = (1 << int(32 * k)) > 1  # A shift by 64 is 2**64 only in Python.

    define(shifted)
    assert "differs from its own Python" in text(nxrt.check(MODEL))


def beyond(x, y, *, k):
    y[10**9] = 1


def accumulating(x, y, *, k):
    y[0] += x[0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [(beyond, "raised IndexError"), (accumulating, "1 of the 1 elements of y are never set")],
)
def test_python_finds_what_compiled_code_would_not_report(function, message):
    define(function)
    found = nxrt.check(MODEL)
    assert not found and message in text(found) and found.first_mismatch.name == "f1"


def test_large_inputs_are_cut_down_for_python(monkeypatch):
    monkeypatch.setattr(interpreted, "MOST_LINES", 5000)
    define()
    found = nxrt.check(MODEL, dims={"N": 300})
    assert found and (found.new_ops[0].inputs, found.outputs[0].elements) == ("[16, 64]", 300)
    monkeypatch.setattr(interpreted, "MOST_LINES", 3)
    assert "too slow in plain Python" in text(found := nxrt.check(MODEL)) and not found


def test_an_elementwise_function_gives_nan_in_python_as_it_does_when_compiled():
    half = numba.njit(lambda v: v / 2)
    nxrt.elementwise("my", "F")(lambda x: half(math.log(x)) if x < 1 else math.sqrt(x))
    found = nxrt.check(SAME, {"x": np.float32([-1, 0, 0.5, 4])})
    assert found and found.new_ops[0].elements == 3
    assert "empty or NaN" in text(found := nxrt.check(SAME, {"x": np.float32([-1])})) and not found


def test_the_decorated_object_is_checked_by_itself():
    def reference(a, b=None, *, k):
        return k * a + (0 if b is None else b), a > 0

    @nxrt.elementwise("my", "F", dtypes=[None, "bool"], reference=reference)
    def op(a, b=None, *, k=2.0):
        return k * a + (0 if b is None else b), a > 0

    op.unregister()
    found = nxrt.check(op, shapes=[(3,), [(2, 3), (3,)]], dtypes="float16", attributes={"k": 3.0})
    assert found and [x.inputs for x in found.new_ops] == ["[3]", "[2, 3] [3]"]
    assert nxrt.check(op, {"a": random(4)}) and not nxrt.custom_ops.defined()
    with pytest.raises(ValueError, match=r"feeds must have the inputs of my\.F: a, b"):
        nxrt.check(op, {"b": random(4)})
    assert pickle.loads(pickle.dumps(op))._reference(1, k=2) == (2, True)
    assert not nxrt.check(nxrt.elementwise("my", "F", reference=np.tanh)(lambda x: math.sin(x)))


@pytest.mark.skipif(support.ORT_RELEASE < 25, reason="ORT hands over no node inside a body")
def test_an_op_inside_a_branch_is_checked_when_it_runs():
    nxrt.elementwise("my", "F", reference=np.negative)(lambda x: x)
    branches = "then_branch = t () => (float[N] p) { p = my.F(x) }"
    branches += ", else_branch = e () => (float[N] q) { q = Abs(x) }"
    model = parse(f"g (float[N] x, bool c) => (float[N] y) {{ y = If(c) <{branches}> }}")
    assert nxrt.check(model, {"c": np.array(True)}).first_mismatch.op_type == "F"
    skipped = nxrt.check(model, {"c": np.array(False)})
    assert not skipped and "never ran" in text(skipped)


def test_ctrl_c_in_a_reference_ends_the_check():
    def reference(x):
        raise KeyboardInterrupt

    define(reference=reference)
    with pytest.raises(KeyboardInterrupt):
        nxrt.check(MODEL)


def test_ort_stays_the_oracle_while_nxrt_is_enabled(tmp_path):
    negation = support.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    compiled, *_ = nxrt.compile(negation, tmp_path / "compiled.onnx")
    nxrt.elementwise("", "Neg")(lambda x: x)
    nxrt.elementwise("my", "F", reference=np.negative)(lambda x: x)
    with nxrt.enable():
        assert nxrt.check(negation).first_mismatch.op_type == "Neg"
        assert nxrt.check(SAME).first_mismatch.op_type == "F"
        with pytest.raises(ValueError, match="cannot run a compiled model"):
            nxrt.check(compiled)
