"""Whatever elementwise chain follows a product runs as it is stored."""

import numpy as np
import pytest

from tests.support import check, kernel_names, parse, random, recorded_plans


def steps_of(model, feeds, **options):
    with recorded_plans() as plans:
        check(model, feeds, **options)
    return kernel_names(plans[0])


# Neighbours that differ only in an attribute would show a shared cache entry.
@pytest.mark.parametrize(
    "activation",
    [
        "HardSwish(p)",
        "Elu(p)",
        "Elu<alpha = 0.3>(p)",
        "Gelu(p)",
        'Gelu<approximate = "tanh">(p)',
        "com.microsoft.QuickGelu(p)",
        "com.microsoft.QuickGelu<alpha = 1.0>(p)",
        "Softplus(p)",
        "ThresholdedRelu<alpha = 0.5>(p)",
        "Erf(p)",
    ],
)
def test_an_activation_joins_its_product(activation):
    text = f"g (float[M, 33] x) => (y) {{ p = MatMul(x, w) y = {activation} }}"
    x, w = random(7, 33), random(33, 131) / 4
    # ORT's GELU is p (1 + s) / 2 for an S-shaped s, which cancels where p is far below 0.
    terms = abs(x @ w) / 2 if "Gelu" in activation else 0
    assert steps_of(parse(text, w=w), {"x": x}, terms=terms) == ["matmul"]


def test_batch_norm_and_a_residual_join_a_convolution():
    text = """g (float[1, 97, 6, 7] x, float[1, 131, 6, 7] r) => (y) {
        c = Conv(x, w)
        n = BatchNormalization(c, gain, bias, mean, variance)
        s = Add(n, r)
        y = Relu(s)
    }"""
    statistics = {name: random(131, seed=i) for i, name in enumerate(("gain", "bias", "mean"))}
    model = parse(text, w=random(131, 97, 1, 1), variance=np.abs(random(131)) + 1, **statistics)
    steps = steps_of(model, {"x": random(1, 97, 6, 7), "r": random(1, 131, 6, 7)})
    assert steps[-1] == "matmul"


def test_sibling_products_share_a_wave():
    text = """g (float[M, 33] x) => (q, k, v) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
    }"""
    weights = {name: random(33, 131, seed=i) for i, name in enumerate(("wq", "wk", "wv"))}
    with recorded_plans() as plans:
        check(parse(text, **weights), {"x": random(7, 33)})
    assert [len(wave) for wave in plans[0]] == [3]
