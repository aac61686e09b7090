"""The `com.microsoft` layers and encoder attention, against ORT's own kernels."""

import numpy as np
import pytest
from onnx import helper

from tests.support import (
    Fixed,
    check,
    kernel_names,
    nxrt_session,
    on_ort,
    one_node,
    random,
    recorded_plans,
)
from tests.versions import recent_schema


def contrib(name, *inputs, domain="com.microsoft", **options):
    return one_node(name, *inputs, domain=domain, **options)


def fixed(*shape, dtype=np.float32, seed=0, scale=1.0):
    return Fixed((random(*shape, seed=seed) * scale).astype(dtype))


def omit_outputs(model, *positions):
    for position in sorted(positions, reverse=True):
        model.graph.node[0].output[position] = ""
        del model.graph.output[position]


@pytest.mark.parametrize(
    ("name", "biased"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 0), ("FastGelu", 1)]
)
def test_gelus(name, biased):
    x, bias = random(2, 3, 37), fixed(37)
    # ORT's GELU is x (1 + s) / 2 for an S-shaped s, which cancels where x is far below 0.
    terms = abs(x + bias.value * biased) / 2
    check(*contrib(name, x, *[bias] * biased, symbolic=True), terms=terms)


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ((2, 7, 5), (9, 7), {"transA": 1, "transB": 1, "alpha": 0.5}),
        ((7,), (2, 9, 7), {"transA": 1, "transB": 1}),
        ((5, 2, 3, 7), (9, 2, 3, 7), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ],
)
def test_fused_matmul(a, b, options):
    check(*contrib("FusedMatMul", random(*a), random(*b), **options))


def test_fused_gemm():
    options = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    check(*contrib("FusedGemm", random(5, 7), fixed(9, 7), fixed(9), **options))


@pytest.mark.parametrize(
    ("activation", "parameters", "residual"),
    [("Relu", [], True), ("Clip", [-0.5, 2.0], False), ("HardSigmoid", [0.1, 0.4], True)],
)
def test_fused_conv(activation, parameters, residual):
    inputs = random(2, 4, 7, 9), fixed(6, 4, 3, 3), fixed(6), *[random(2, 6, 7, 9)] * residual
    options = {"activation": activation, "activation_params": parameters or None, "pads": [1] * 4}
    check(*contrib("FusedConv", *inputs, **options))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("name", "count"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_a_skip_norms_sum_keeps_its_position(name, count, dtype):
    x, skip = random(2, 5, 37, dtype=dtype), random(1, 5, 37, dtype=dtype)
    parameters = [fixed(37, dtype=dtype, seed=i) for i in range(count)]
    model, feeds = contrib(name, x, skip, *parameters, outputs=4, symbolic=True, epsilon=0.1)
    omit_outputs(model, 1, 2)
    check(model, feeds, feeds | {"x1": x[::-1].copy()})


def test_a_skip_norms_statistics():
    x, skip = random(2, 5, 37), random(5, 37)
    model, feeds = contrib("SkipLayerNormalization", x, skip, fixed(37), outputs=3, epsilon=0.1)
    total = x + skip
    statistics = total.mean(-1, keepdims=True), (total.var(-1, keepdims=True) + 0.1) ** -0.5
    check(model, feeds, oracle=lambda *run: [on_ort(*run)[0], *statistics])


def test_simplified_norm():
    inputs = random(2, 5, 37), fixed(37)
    check(*contrib("SimplifiedLayerNormalization", *inputs, domain="", symbolic=True, epsilon=0.1))


@pytest.mark.parametrize("complete", [False, True])
def test_embedding_norm(complete):
    ids = abs(random(2, 7, dtype=np.int32))
    segments, table = (ids % 2, fixed(2, 19)) if complete else (None, None)
    extras = [(np.arange(7) < [[7], [4]]).astype(np.int32), ids[:1]] * complete
    inputs = ids, segments, fixed(10, 19), fixed(12, 19), table, fixed(19), fixed(19, seed=1)
    model, feeds = contrib("EmbedLayerNormalization", *inputs, *extras, outputs=3, symbolic=True)
    session = check(model, feeds)
    with pytest.raises(Exception, match=r"EmbedLayerNormalization node.*outside word_embedding"):
        session.run(None, feeds | {"x0": ids - 5})


@pytest.mark.parametrize(("channels_last", "activation"), [(1, 1), (0, 0)])
def test_group_norm(channels_last, activation):
    """ORT has no CPU kernel for it."""
    x, gamma, beta = random(2, 12, 5, 7), random(12), random(12, seed=1)
    groups = x.reshape(2, 3, -1)
    y = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    y = y.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    y = y / (1 + np.exp(-y)) if activation else y
    x, y = (np.moveaxis(t, 1, -1 if channels_last else 1).copy() for t in (x, y))
    options = {"groups": 3, "activation": activation, "channels_last": channels_last}
    check(*contrib("GroupNorm", x, Fixed(gamma), Fixed(beta), **options), oracle=lambda *_: [y])


@pytest.mark.parametrize(
    ("shape", "positions", "half", "options"),
    [
        ((2, 5, 48), [3], 8, {}),
        ((2, 3, 5, 16), [[0, 1, 2, 9, 4]] * 2, 8, {"interleaved": 1}),
        ((2, 5, 48), [[5, 1, 2, 9, 4]] * 2, 3, {"num_heads": 3, "rotary_embedding_dim": 6}),
    ],
)
def test_rotary_embedding(shape, positions, half, options):
    tables = fixed(10, half), fixed(10, half, seed=1)
    check(*contrib("RotaryEmbedding", random(*shape), np.array(positions), *tables, **options))


def padding_mask(kind, queries, keys):
    ends = np.array([keys, keys // 2 + 1], np.int32)
    raw = (np.arange(keys) < ends[:, None]).astype(np.int32)
    cube = random(2, queries, keys, dtype=bool).astype(np.int32)
    cube[..., 0] = 1
    return {None: None, "ends": ends, "both": np.append(ends, np.int32([1, 0])), 2: raw, 3: cube}[
        kind
    ]


@pytest.mark.parametrize(
    ("mask", "past", "biased", "options"),
    [
        (None, 0, False, {"unidirectional": 1}),
        ("ends", 0, True, {"qkv_hidden_sizes": [24, 24, 9], "scale": 0.2}),
        ("both", 0, False, {}),
        (2, 6, False, {"unidirectional": 1}),
        (3, 0, False, {"mask_filter_value": -2.0}),
    ],
)
def test_attention(mask, past, biased, options):
    def build(tokens):
        width, total = sum(options.get("qkv_hidden_sizes", [72])), past + tokens
        inputs = [random(2, tokens, 13), fixed(13, width, scale=0.3), fixed(width)]
        inputs += [padding_mask(mask, tokens, total), random(2, 2, 3, past, 8) if past else None]
        inputs += [random(1, 3, tokens, total)] * biased
        return contrib(
            "Attention", *inputs, outputs=1 + bool(past), symbolic=True, num_heads=3, **options
        )

    model, feeds = build(19)
    with recorded_plans() as plans:
        check(model, feeds, build(2 - bool(past))[1])
    assert "attention" in kernel_names(plans[-1])


@pytest.mark.parametrize(
    ("layout", "mask", "options"),
    [
        ("flat", "ends", {}),
        ("flat", 3, {"scale": 0.1}),
        ("cached", 2, {}),
        ("past", None, {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(layout, mask, options):
    def build(queries, keys):
        past = [random(2, 3, 6, 8, seed=i) for i in (4, 5)] * (layout == "past")
        keys = queries if past else keys
        total = keys + 6 * bool(past)
        shape = (2, 3, keys, 8) if layout == "cached" else (2, keys, 24)
        bias = random(72) * (np.arange(72) < (24 if layout == "cached" else 72))
        inputs = [
            random(2, queries, 24),
            random(*shape, seed=1),
            random(*shape, seed=2),
            Fixed(bias),
        ]
        inputs += [padding_mask(mask, queries, total), random(2, 1, queries, total), *past]
        return contrib(
            "MultiHeadAttention",
            *inputs,
            outputs=1 + len(past),
            symbolic=True,
            num_heads=3,
            **options,
        )

    model, feeds = build(19, 7)
    check(model, feeds, build(1, 30)[1])


def test_packed_inputs_equal_separate_ones():
    """ORT's CPU kernel takes only separate ones."""
    packed = random(2, 5, 3, 3, 8)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 24) for i in range(3))
    expected = on_ort(*contrib("MultiHeadAttention", q, k, v, num_heads=3))
    for inputs in ([packed], [q, packed[:, :, :, 1:].copy()]):
        check(*contrib("MultiHeadAttention", *inputs, num_heads=3), oracle=lambda *_: expected)


@recent_schema
def test_linear_attention_with_more_value_heads():
    q, k, v = random(2, 5, 16), random(2, 5, 16, seed=1) / 3, random(2, 5, 28)
    gates = -abs(random(2, 5, 4)), abs(random(2, 5, 4, seed=1)) / 3
    options = {"q_num_heads": 2, "kv_num_heads": 4, "outputs": 2}
    check(*contrib("LinearAttention", q, k, v, random(2, 4, 8, 7), *gates, **options))


@pytest.mark.parametrize(("name", "value"), [("do_rotary", 1), ("past_present_share_buffer", 1)])
def test_what_is_missing_is_declined_by_name(name, value):
    model, _ = contrib("Attention", random(1, 2, 4), fixed(4, 12), fixed(12), num_heads=2)
    model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    with pytest.raises(Exception, match=f"attribute '{name}' is not supported"):
        nxrt_session(model)
