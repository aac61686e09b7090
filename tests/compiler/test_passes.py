"""What each pass makes of a small graph: what fuses, which layout results, how many launches."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from nxrt.bytecode import Op
from nxrt.compiler import passes
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import CallStep, LoopStep
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import walk
from tests.compiler.verifier import CHECKS, Malformed, verify
from tests.support import check, kernel_names, parse, random, without_plan_cache

W = random(64, 64) / 8
LAYER = "m = MatMul(x, w)  b = Add(m, bias)  r = Relu(b)  y = Softmax(r)"


def outcomes(body, shape=(5, 64), dtype=np.float32, **constants):
    """Runs a graph from `x` to `y`, checks its result, and gives each pass's outcome by name."""
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    model = parse(f"g ({kind}{list(shape)} x) => (y) {{ {body} }}", **constants)
    seen = []
    with without_plan_cache(), passes.watched_by(seen.append):
        check(model, {"x": random(*shape, dtype=dtype)})
    return {outcome.name: outcome for outcome in seen}


def forms(*arguments, **constants):
    return {name: outcome.after for name, outcome in outcomes(*arguments, **constants).items()}


def kinds(primitives):
    return Counter(type(x).__name__ for x in walk(primitives))


def stores(steps):
    return [x.store if isinstance(x, LoopStep) else x.epilogue.store for x in steps]


def test_every_pass_runs_in_order_and_has_a_verifier():
    assert list(forms(LAYER, w=W, bias=W[0])) == list(CHECKS)


def test_halves_are_widened_once_and_rounded_once():
    found = forms("a = Mul(x, x)  b = Add(a, a)  y = Sqrt(b)", dtype=np.float16)
    halves = [x for x in walk(found["widen_halves"]) if x.dtype is DType.float16]
    assert [getattr(x, "op", "input") for x in halves] == ["input", "convert"]


@pytest.mark.parametrize(("op", "is_pivoted"), [("Sub", True), ("Add", False)])
def test_only_a_mean_that_is_subtracted_gets_a_pivot(op, is_pivoted):
    found = forms(f"m = ReduceMean(x, axes)  y = {op}(x, m)", axes=[1])
    assert (found["pivot_means"] != found["widen_halves"]) == is_pivoted
    assert kinds(found["pivot_means"])["Reduce"] == len(found["fuse"]) == 1


def test_two_products_around_a_softmax_become_attention():
    body = "t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)"
    found = forms(body)
    assert kinds(found["pivot_means"])["MatMul"] == 2
    assert kinds(found["recognise_attention"]).keys().isdisjoint({"MatMul", "Reduce"})
    assert kernel_names(found["form_waves"]) == ["attention"]


def test_an_image_between_convolutions_stays_channels_last():
    body = "a = Conv(x, w)  b = Relu(a)  y = Conv(b, w)"
    found = forms(body, (1, 16, 6, 7), w=random(16, 16, 1, 1))
    assert kinds(found["expand_products"])["MatMul"] == 2
    assert kernel_names(found["form_waves"]) == ["loops", "thin", "matmul"]
    strides = [{axis.size: step for axis, step in x.position.terms} for x in stores(found["fuse"])]
    assert strides == [{6: 112, 7: 16, 16: 1}, {6: 112, 7: 16, 16: 1}, {16: 42, 6: 7, 7: 1}]


def test_bias_and_activation_join_the_product_and_softmax_is_one_kernel():
    found = forms(LAYER, w=W, bias=W[0])
    nodes = [sorted(node.op_type for node in x.nodes) for x in found["choose_kernels"]]
    assert nodes == [["Add", "MatMul", "Relu"], ["Softmax"]]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("m = MatMul(x, w)  y = Softmax(m)", "ends the epilogue of a product"),
        ("e = Exp(x)  m = MatMul(e, w)  y = Relu(m)", "reads it through a pointer"),
        ("e = Exp(x)  s = Softmax(e)  m = MatMul(s, w)  y = Add(m, e)", "several kernels need it"),
        ("c = Concat<axis = 0>(x, x)  y = Softmax(c)", "pieces are written into place"),
        ("e = Erf(x)  u = Unsqueeze(e, last)  y = Mul(u, wide)", "each element many times"),
    ],
)
def test_a_value_in_memory_has_its_reason(body, reason):
    constants = {"w": W, "last": [-1], "wide": random(5, 1, 1, 50)}
    first, *_, last = stores(forms(body, **constants)["fuse"])
    assert reason in first.buffer.reason
    assert last.buffer.reason == "it is an output"


def test_a_hand_written_kernel_is_a_step_of_its_own():
    steps = forms("e = Exp(x)  c = CumSum(e, axis)  y = Neg(c)", axis=1)["fuse"]
    assert [type(step) for step in steps] == [LoopStep, CallStep, LoopStep]


@pytest.mark.parametrize(("shape", "count"), [((2, 100_000), 2), ((2000, 100), 1)])
def test_a_reduction_with_few_results_is_split(shape, count):
    found = forms("a = Abs(x)  y = ReduceSum(a, axes)", shape, axes=[1])
    assert (len(found["fuse"]), len(found["split_reductions"])) == (1, count)


def test_sibling_products_share_a_wave():
    body = "a = MatMul(x, w)  b = MatMul(x, v)  y = Concat<axis = 1>(a, b)"
    found = forms(body, w=W, v=W.T)
    assert [kernel_names([wave]) for wave in found["form_waves"]] == [["matmul", "matmul"]]
    assert Counter(found["assemble"].code[:, 0].tolist())[Op.LAUNCH] == 1


def _with_wrong_type(primitives):
    [y] = primitives
    return [t.Map(y.dtype, y.shape, (y, t.Fill(DType.int64, y.shape, (), 1)), "add")]


def _with_late_guard(program):
    code = np.insert(program.code, -1, [Op.GUARD, 0, 1, 0, 0], axis=0)
    return dataclasses.replace(program, code=code)


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("widen_halves", _with_wrong_type, "mixes types"),
        ("expand_products", lambda outputs: [outputs[0].inputs[1].source], "outputs changed"),
        ("fuse", lambda steps: steps[::-1], "read too early"),
        ("form_waves", lambda waves: [waves[0] + waves[1]], "a race"),
        ("assemble", _with_late_guard, "a guard comes after"),
    ],
)
def test_the_verifier_sees_damage(name, damage, problem):
    outcome = outcomes(LAYER, w=W, bias=W[0])[name]
    with pytest.raises(Malformed, match=f"after {name}, .*{problem}"):
        verify(dataclasses.replace(outcome, after=damage(outcome.after)))


def test_strided_convolutions_of_a_free_length_write_into_each_others_operands():
    body = " ".join(f"{y} = Conv<strides = [2]>({x}, w)" for x, y in ("xa", "ab", "bc", "cy"))
    model, seen = parse(f"g (float[1, 16, n] x) => (y) {{ {body} }}", w=random(16, 16, 3)), []
    with passes.watched_by(seen.append):
        check(model, {"x": random(1, 16, 47)})
    [steps] = [outcome.after for outcome in seen if outcome.name == "fuse"]
    copies = [x for x in steps if isinstance(x, LoopStep) and isinstance(x.store.value, Load)]
    assert [x.store.value.buffer.kind for x in copies if x.store.buffer.kind != "output"] == [
        "input"
    ]
