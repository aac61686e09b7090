"""One case for each kind of kernel, at every level of this CPU. `test_emulated` repeats them."""

import ml_dtypes
import numpy as np
import pytest

from nxrt import target
from nxrt.dtypes import DType
from tests.comparison import product_terms
from tests.ops.ensembles import Ensemble
from tests.ops.test_products import codes, convolution, operand_types
from tests.support import (
    Fixed,
    check,
    kernel_names,
    on_reference,
    one_node,
    parse,
    random,
    recorded_plans,
)

pytestmark = pytest.mark.slow


@pytest.fixture(params=target.runnable(), ids=lambda level: level.name)
def level(request, monkeypatch):
    monkeypatch.setenv("NXRT_CPU", request.param.name)
    return request.param


def kernels_of(model, *feed_sets, **options):
    with recorded_plans() as plans:
        check(model, *feed_sets, **options)
    return {name for waves in plans for name in kernel_names(waves)}


def test_a_product_on_two_threads_with_an_epilogue(level):
    text = "g (float[M, 70] x) => (y) { p = MatMul(x, w) y = Sigmoid(p) }"
    feeds = ({"x": random(rows, 70)} for rows in (1, 5, 150))
    # ORT's Sigmoid gives 0 for a result of 1e-10.
    assert kernels_of(parse(text, w=random(70, 131)), *feeds, oracle=on_reference) == {"matmul"}


def test_winograd(level):
    assert "winograd" in kernels_of(convolution(35, 83, "NHW"), {"x": random(1, 35, 5, 9)})


def test_attention(level):
    text = """g (float[2, S, 24] q, float[2, 24, S] k, float[2, S, 24] v) => (y) {
        scores = MatMul(q, k)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }"""
    feeds = {"q": random(2, 37, 24), "k": random(2, 24, 37), "v": random(2, 37, 24, seed=1)}
    assert "attention" in kernels_of(parse(text), feeds)


def test_an_integer_product(level):
    a, weights = codes(14, 203, dtype=np.uint8), codes(203, 37, dtype=np.int8)
    model, feeds = one_node("MatMulInteger", a, Fixed(weights), np.uint8(3))
    with recorded_plans() as plans:
        check(model, feeds, oracle=lambda *_: [(a.astype(np.int32) - 3) @ weights])
    assert operand_types(plans) == [((*level.dot_types, DType.int16)[0], DType.int8)]


def test_a_product_rounded_to_bfloat16(level):
    a, weights = random(14, 203), random(203, 37)
    model, feeds = one_node("MatMul", a, Fixed(weights))
    if DType.bfloat16 in level.dot_types:
        a, weights = (x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in (a, weights))
    terms = product_terms(a, weights)
    check(model, feeds, oracle=lambda *_: [a @ weights], terms=terms, precision="bf16")


def test_a_fused_loop_with_exp_and_a_reduction(level):
    text = """g (float[N, 45] x) => (y) {
        e = Exp(x)
        m = ReduceMax<axes = [1]>(e)
        y = Div(e, m)
    }"""
    assert len(kernels_of(parse(text, opset=17), {"x": 9 * random(7, 45)})) == 1


@pytest.mark.parametrize("leaves", [20, 300])
def test_a_forest(level, leaves):
    ensemble = Ensemble(0, trees=3, leaves=leaves, features=30)
    assert kernels_of(ensemble.regressor(), *map(ensemble.feeds, (3, 40, 300))) == {"forest"}
