"""ONNX's Attention, RotaryEmbedding, LinearAttention and CausalConvWithState."""

import random as choices

import numpy as np
import pytest

from tests.support import (
    Fixed,
    check,
    kernel_names,
    nxrt_session,
    on_reference,
    one_node,
    random,
    recorded_plans,
)
from tests.versions import HAS_RECENT_SCHEMAS, needs_opset


def seeds(fast, slow):
    return [*range(fast), *(pytest.param(n, marks=pytest.mark.slow) for n in range(fast, slow))]


@pytest.mark.parametrize("seed", seeds(4, 16))
def test_random_attention(seed):
    rng = choices.Random(seed)
    dtype = rng.choice([np.float32, np.float32, np.float64, np.float16])
    heads, groups, depth, width = (rng.choice(n) for n in ([1, 2], [1, 3], [1, 8, 19], [1, 5, 16]))
    flat, cache = rng.random() < 0.5, rng.choice(["none", "past", "external"])
    mask_type, mask_rank = rng.choice([None, bool, dtype]), rng.choice([2, 3, 4])
    attributes = {
        "is_causal": rng.randrange(2),
        "softcap": rng.choice([0.0, 2.0]),
        "left_window_size": rng.choice([-1, 3]),
        "right_window_size": rng.choice([-1, 1]),
        **({"q_num_heads": heads * groups, "kv_num_heads": heads} if flat else {}),
    }
    if not HAS_RECENT_SCHEMAS:  # ORT 1.24's Attention has no windows.
        del attributes["left_window_size"], attributes["right_window_size"]

    def build(batch, queries, keys, past):
        def tensor(count, tokens, size, seed):
            shape = (batch, tokens, count * size) if flat else (batch, count, tokens, size)
            return random(*shape, dtype=dtype, seed=seed)

        total = keys + past * (cache == "past")
        shape = (batch, heads * groups, queries, total)[-mask_rank:]
        inputs = [tensor(heads * groups, queries, depth, 1), tensor(heads, keys, depth, 2)]
        inputs += [tensor(heads, keys, width, 3), mask_type and random(*shape, dtype=mask_type)]
        if cache == "past":
            inputs += [random(batch, heads, past, size, dtype=dtype) for size in (depth, width)]
        elif cache == "external":
            inputs += [None, None, np.array([rng.randint(0, keys) for _ in range(batch)])]
        options = {"outputs": 3 if cache == "past" else 1, "opset": 25, "symbolic": True}
        return one_node("Attention", *inputs, **options, **attributes)

    cases = [build(2, 19, 19, 0), build(1, 1, 1, 300), build(3, 2, 7, 5), build(1, 1, 1, 0)]
    with recorded_plans() as plans:
        check(cases[0][0], *(feeds for _, feeds in cases), oracle=on_reference)
    assert [("attention" in kernel_names(waves)) for waves in plans] == [True]


def test_attention_over_nothing():
    model, _ = one_node(
        "Attention", *[random(1, 1, 1, 1)] * 3, opset=23, symbolic=True, is_causal=1
    )
    session = nxrt_session(model)
    for batch, queries, keys in ((0, 2, 2), (1, 0, 2), (1, 2, 0)):
        feeds = {f"x{i}": random(batch, 2, n, 4) for i, n in enumerate((queries, keys, keys))}
        np.testing.assert_array_equal(session.run(None, feeds)[0], 0 * feeds["x0"], strict=True)
    with pytest.raises(Exception, match=r"Attention node 'subject'.*3, among 2 heads"):
        session.run(None, {f"x{i}": random(1, n, 2, 4) for i, n in enumerate((3, 2, 2))})


def test_only_a_masked_row_hides_a_nan():
    q, mask = random(1, 1, 3, 4), np.array([[1, 1], [0, 0], [1, 0]], bool)
    q[0, 0, :2] = np.nan
    model, feeds = one_node("Attention", q, random(1, 1, 2, 4), random(1, 1, 2, 4), mask, opset=23)
    [y] = check(model, feeds, oracle=on_reference).run(None, feeds)
    assert np.isnan(y[0, 0, 0]).all()
    assert not y[0, 0, 1].any()


@pytest.mark.parametrize(
    ("dtype", "interleaved", "rotated", "flat"),
    [(np.float32, 0, 0, True), (np.float32, 1, 6, False), (np.float16, 1, 0, True)],
)
def test_rotary_embedding(dtype, interleaved, rotated, flat):
    def build(batch, tokens):
        x = random(*((batch, tokens, 60) if flat else (batch, 3, tokens, 20)), dtype=dtype)
        tables = [Fixed(random(10, rotated // 2 or 10, dtype=dtype, seed=i)) for i in (1, 2)]
        options = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": 3}
        positions = abs(random(batch, tokens, dtype=np.int64))
        return one_node(
            "RotaryEmbedding", x, *tables, positions, opset=23, symbolic=True, **options
        )

    model, feeds = build(2, 7)
    session = check(model, feeds, build(1, 1)[1], build(2, 0)[1], oracle=on_reference)
    with pytest.raises(Exception, match=r"RotaryEmbedding node.*outside (cos|sin)_cache"):
        session.run(None, feeds | {"x3": feeds["x3"] + 10})


@needs_opset(27)
@pytest.mark.parametrize(
    ("rule", "dtype", "groups", "per_key"),
    [
        ("linear", np.float32, 1, False),
        ("gated", np.float16, 2, True),
        ("delta", np.float32, 3, False),
        ("gated_delta", np.float32, 1, False),
        ("gated_delta", np.float32, 2, True),
    ],
)
def test_linear_attention(rule, dtype, groups, per_key):
    def build(batch, tokens, depth, width):
        def tensor(size, seed):
            return random(batch, tokens, size, dtype=dtype, seed=seed)

        key = tensor(2 * depth, 2) / dtype(depth**0.5)
        inputs = [tensor(2 * groups * depth, 1), key, tensor(2 * width, 3)]
        inputs.append(random(batch, 2, depth, width))
        inputs.append(-abs(tensor(2 * depth**per_key, 4)) if "gated" in rule else None)
        inputs.append(abs(tensor(1 + per_key, 5)) / 3 if "delta" in rule else None)
        options = {"q_num_heads": 2 * groups, "kv_num_heads": 2, "update_rule": rule}
        return one_node("LinearAttention", *inputs, outputs=2, opset=27, symbolic=True, **options)

    cases = [build(2, 9, 7, 45), build(1, 1, 1, 1), build(1, 0, 4, 4), build(1, 33, 64, 64)]
    # Halves cannot be perturbed as finely as the float32 state needs. It sums keys times values.
    terms = 64**-0.5 if dtype == np.float16 else 0
    check(cases[0][0], *(feeds for _, feeds in cases), oracle=on_reference, terms=terms)


@needs_opset(27)
@pytest.mark.parametrize(
    ("dtype", "taps", "activation"), [(np.float32, 4, "silu"), (np.float16, 1, "none")]
)
def test_causal_convolution(dtype, taps, activation):
    def build(batch, length):
        x, past = (random(batch, 11, n, dtype=dtype) for n in (length, taps - 1))
        weights = Fixed(random(11, 1, taps, dtype=dtype)), Fixed(random(11, dtype=dtype))
        options = {"outputs": 2, "opset": 27, "symbolic": True, "activation": activation}
        return one_node("CausalConvWithState", x, *weights, past, **options)

    cases = [build(2, 37), build(1, 1), build(1, 0)]
    check(cases[0][0], *(feeds for _, feeds in cases), oracle=on_reference)
