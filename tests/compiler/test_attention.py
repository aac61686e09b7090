"""Attention written in parts is recognised, and its tiles give what the parts would."""

import numpy as np
import pytest

from tests.support import check, kernel_names, on_reference, parse, random, recorded_plans

SCALES = {
    "after": "r = MatMul(q, kt) s = Mul(r, scale)",
    "divided": "r = MatMul(q, kt) s = Div(r, scale)",
    "before": "a = Mul(q, scale) b = Mul(kt, scale) s = MatMul(a, b)",
}


def attention(scale="after", guard=False, keys="T", heads="H", element="float"):
    weights = "n = IsNaN(p) w = Where(n, zero, p)" if guard else "w = Identity(p)"
    text = f"""g ({element}[B, H, S, D] q, {element}[B, {heads}, {keys}, D] k,
                  {element}[B, {heads}, {keys}, E] v, {element}[B, 1, S, {keys}] mask) => (y) {{
        kt = Transpose<perm = [0, 1, 3, 2]>(k)
        {SCALES[scale]}
        logits = Add(s, mask)
        p = Softmax(logits)
        {weights}
        y = MatMul(w, v)
    }}"""
    dtype = {"float": np.float32, "double": np.float64}[element]
    return parse(text, scale=dtype(0.7), zero=dtype(0))


def feeds(queries, keys, depth=20, width=13, heads=3, key_heads=3, dtype=np.float32):
    causal = np.tri(queries, keys, max(keys - queries, 0), dtype=bool)
    return {
        "q": random(2, heads, queries, depth, dtype=dtype),
        "k": random(2, key_heads, keys, depth, dtype=dtype, seed=1),
        "v": random(2, key_heads, keys, width, dtype=dtype, seed=2),
        "mask": np.tile(np.where(causal, 0, -np.inf).astype(dtype), (2, 1, 1, 1)),
    }


def check_fused(model, *feed_sets, kernels=("attention", "decoding"), **options):
    with recorded_plans() as plans:
        check(model, *feed_sets, **options)
    [waves] = plans
    assert [name for name in kernel_names(waves) if name != "loops"] == list(kernels)


def test_one_variant_serves_prefill_and_decoding():
    sizes = [(1, 1), (1, 300), (2, 37), (5, 5), (33, 200), (150, 150), (0, 4)]
    heads = [feeds(1, 70, 64, 104), feeds(40, 9, 512, 512), feeds(1, 3, 1, 1)]
    check_fused(attention(), *(feeds(*pair) for pair in sizes), *heads, oracle=on_reference)


@pytest.mark.parametrize("scale", ["divided", "before"])
def test_the_scale_may_stand_anywhere(scale):
    check_fused(attention(scale, keys="S"), feeds(19, 19), kernels=["attention"])


def test_heads_may_share_keys_in_float64():
    given = (feeds(queries, 40, key_heads=1, dtype=np.float64) for queries in (1, 21))
    check_fused(attention(heads="1", element="double"), *given)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("queries", [2, 20])
def test_masked_rows_and_nan_give_what_the_parts_give(guard, queries):
    given = feeds(queries, 230)
    given["mask"][0, :, 0] = -np.inf
    given["mask"][1, :, :, 100:] = -np.inf
    given["k"][1, 1, 220, 3] = np.nan
    given["mask"][0, :, 1, :150] = -np.inf
    check_fused(attention(guard=guard), given, oracle=on_reference)


def test_keys_may_be_stored_transposed():
    text = """g (float[H, S, D] q, float[H, D, T] k, float[H, T, D] v) => (y) {
        s = MatMul(q, k)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    given = (
        {"q": random(2, s, d) / 4, "k": random(2, d, t), "v": random(2, t, d)}
        for s, t, d in [(1, 5, 3), (50, 211, 24), (17, 40, 500)]
    )
    check_fused(parse(text), *given, kernels=["attention"])


def test_keys_may_have_no_contiguous_axis():
    text = """g (float[S, 8] q, float[8, T, 2] pairs, float[T, 8] v) => (y) {
        k = Gather<axis = 2>(pairs, one)
        s = MatMul(q, k)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    given = {"q": random(9, 8), "pairs": random(8, 11, 2), "v": random(11, 8)}
    check_fused(parse(text, one=np.int64(1)), given, kernels=["attention"])


def test_probabilities_that_are_an_output_survive():
    text = """g (float[S, 8] q, float[8, T] k, float[T, 8] v) => (y, p) {
        s = MatMul(q, k)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    check(parse(text), {"q": random(9, 8), "k": random(8, 11), "v": random(11, 8)})
