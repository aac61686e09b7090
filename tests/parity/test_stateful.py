"""Linear attention and the causal convolutions against ORT's kernels."""

import numpy as np
import pytest

from tests.parity.sweep import compare, odd_values, pick, plain_values, seeded
from tests.versions import recent_schema

MICROSOFT = "com.microsoft"
TOLERANCE = 2e-4, 2e-5
slow = pytest.mark.slow
pytestmark = recent_schema


def small(rng, *shape):
    """Values that keep a recurrence stable, and now and then a NaN."""
    return odd_values(rng, shape, share=0.002, among=[np.nan]) / 3


def decays(rng, *shape):
    """A decay of minus infinity forgets the state."""
    return -abs(odd_values(rng, shape, share=0.1, among=[np.inf, 200, 0]))


def offsets(rng):
    lengths = [pick(rng, (0, 1, 2, 9)) for _ in range(pick(rng, (1, 2, 4)))]
    return np.cumsum([0, *lengths], dtype=np.int32)


@pytest.mark.parametrize(
    ("rule", "query_heads", "options"),
    [
        ("gated", 4, {}),
        pytest.param("delta", 1, {"scale": -0.5}, marks=slow),
        pytest.param("gated_delta", 2, {}, marks=slow),
        pytest.param("gated_delta", 2, {"domain": "", "opset": 27}, marks=slow),
    ],
)
def test_linear_attention(rule, query_heads, options):
    """Both gates are given, whatever the rule."""
    rng, cases = seeded("LinearAttention", rule), []
    for _ in range(30):
        leading = pick(rng, (0, 1, 2)), pick(rng, (0, 1, 2, 9))
        depth, width, key_heads = pick(rng, (1, 3, 19)), pick(rng, (1, 5, 37)), pick(rng, (1, 2))
        cases.append([
            *(small(rng, *leading, n) for n in (query_heads * depth, key_heads * depth, 2 * width)),
            small(rng, leading[0], 2, depth, width),
            decays(rng, *leading, pick(rng, (2, 2 * depth))),
            small(rng, *leading, pick(rng, (1, 2))),
        ])  # fmt: skip
    node = {"domain": MICROSOFT, "q_num_heads": query_heads, "kv_num_heads": 2} | options
    compare(
        "LinearAttention", cases, outputs=2, update_rule=rule, tolerance=TOLERANCE, least=5, **node
    )


@slow
@pytest.mark.parametrize(
    ("layout", "attributes"),
    [
        ("ragged", {"qk_l2_norm": 1, "gate_activation": "softplus", "beta_activation": "sigmoid"}),
        ("ragged", {"qk_l2_norm": 2, "gate_activation": "kda", "state_update_capacity": 3}),
        ("batched", {"scale": -0.5}),
    ],
)
def test_gated_delta_net(layout, attributes):
    rng, cases = seeded("GatedDeltaNet", attributes), []
    for _ in range(25):
        starts, depth, width = offsets(rng), pick(rng, (1, 3, 19)), pick(rng, (1, 5, 37))
        batch, key_heads = len(starts) - 1, pick(rng, (1, 2))
        leading = (starts[-1],) if layout == "ragged" else (batch, pick(rng, (1, 3)))
        others = pick(rng, (leading, leading[::-1]))
        key = small(rng, *others, key_heads, depth) * (rng.random((*others, 1, 1)) < 0.8)
        is_gated, captures = "gate_activation" in attributes, "state_update_capacity" in attributes
        cases.append([
            small(rng, *leading, key_heads, depth), key, small(rng, *others, 2, width),
            starts if layout == "ragged" else None,
            decays(rng, *others, 2, *[depth] * captures), small(rng, *others, 2),
            small(rng, batch, 2, width, depth),
            *plain_values(rng, (2 * is_gated, 2)),
            *rng.integers(-1, 6, (captures + 0, batch), np.int32),
        ])  # fmt: skip
    node = {"domain": MICROSOFT, "outputs": 3, **attributes}
    compare("GatedDeltaNet", cases, tolerance=TOLERANCE, least=15, **node)


@slow
@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "silu", "dilation": 2},
        {"channels_last": 1},
    ],
)
def test_causal_convolution(attributes):
    rng, cases = seeded("CausalConvWithState", attributes), []
    for _ in range(30):
        batch, channels, length, taps = (pick(rng, (0, 1, 1, 2, 4, 19)) for _ in range(4))
        held = max(taps - 1, 0) * attributes.get("dilation", 1)
        x, past = (
            odd_values(rng, (batch, channels, n), share=0.02, among=[np.nan, np.inf])
            for n in (length, held)
        )
        if "channels_last" in attributes:
            x, past = x.swapaxes(1, 2).copy(), past.swapaxes(1, 2).copy()
        cases.append([x, small(rng, channels, 1, taps), small(rng, channels), past])
    node = {"domain": MICROSOFT, "outputs": 2} | attributes
    compare("CausalConvWithState", cases, tolerance=TOLERANCE, least=10, **node)


@slow
@pytest.mark.parametrize(
    "attributes", [{"activation": "silu", "dilation": 2}, {"state_update_capacity": 3}]
)
def test_varlen_convolution(attributes):
    rng, cases = seeded("VarlenCausalConvWithState", attributes), []
    for _ in range(40):
        starts, channels, taps = offsets(rng), pick(rng, (0, 1, 5, 19)), pick(rng, (1, 2, 4))
        batch, held = len(starts) - 1, (taps - 1) * attributes.get("dilation", 1)
        x = odd_values(rng, (starts[-1], channels), share=0.02, among=[np.nan, np.inf])
        counts = rng.integers(-1, 6, (int("state_update_capacity" in attributes), batch), np.int32)
        weights, bias, past = (channels, 1, taps), (channels,), (batch, channels, held)
        cases.append(
            [x, small(rng, *weights), starts, small(rng, *bias), small(rng, *past), *counts]
        )
    node = {"domain": MICROSOFT, "outputs": 3, **attributes}
    compare("VarlenCausalConvWithState", cases, tolerance=TOLERANCE, least=10, **node)
