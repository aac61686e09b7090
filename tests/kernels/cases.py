"""For each hand-written CPU kernel, a small graph that launches it at any sizes.

A case is a function from sizes to a model and its feeds. `test_properties.py` chooses the sizes.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from nxrt.dtypes import DType
from tests.compiler import encoders
from tests.compiler.test_chains import block
from tests.kernels import test_exact_halves
from tests.ops import (
    ensembles,
    stateful_support,
    test_experts,
    test_group_query,
    test_image_norms,
    test_ragged_attention,
    test_recurrent,
    test_stateful,
    test_svm,
    test_windowed_cache,
)
from tests.ops.test_products import codes, convolution
from tests.support import Fixed, on_ort, on_reference, one_node, parse, random

CASES = {}


@dataclass(frozen=True)
class Case:
    kernels: list[str]
    build: Callable
    sizes: dict
    """For each, a range or, if every value needs a session of its own, a few values."""
    oracle: Callable
    reads_views: bool = False
    """Whether the kernel takes strides. For the others, a view is copied first."""
    needs_unit_stride: bool = False
    """Whether another kernel takes over when the last axis has gaps."""
    is_recent: bool = False
    precision: str = "f32"
    tolerance: float | None = None


def case(kernels, oracle=on_ort, **given):
    """Keywords that name a parameter of the decorated function are sizes."""

    def add(build):
        sizes = {name: given.pop(name) for name in inspect.signature(build).parameters}
        CASES[build.__name__] = Case(kernels.split(), build, sizes, oracle, **given)
        return build

    return add


def up_to(most, least=0):
    return range(least, most + 1)


def node(op_type, *inputs, **attributes):
    return one_node(op_type, *inputs, symbolic=True, **attributes)


def indices(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape)


def in_float64(function):
    def oracle(_, feeds):
        return [function(*(x.astype(float) for x in feeds.values())).astype(np.float32)]

    return oracle


@case(
    "matmul", in_float64(np.matmul), reads_views=True,
    batch=up_to(3), m=up_to(289), k=up_to(513), n=up_to(257),
)  # fmt: skip
def product_of_inputs(batch, m, k, n):
    model = parse("g (float[b, m, k] x, float[b, k, n] w) => (y) { y = MatMul(x, w) }")
    return model, {"x": random(batch, m, k), "w": random(batch, k, n, seed=1)}


@case(
    "matmul", on_reference, reads_views=True,
    m=up_to(289), k=(29, 25, 767, 769, 1025), n=(65, 4, 15, 17, 63, 64, 129),
)  # fmt: skip
def product_with_weights(m, k, n):
    model = parse(f"g (float[m, {k}] x) => (y) {{ y = MatMul(x, w) }}", w=random(k, n, seed=1))
    return model, {"x": random(m, k)}


@case(
    "matmul_i16", on_reference, precision="i16", tolerance=4e-3,
    m=up_to(193), k=(129, 383, 384, 385), n=(161, 383, 385),
)  # fmt: skip
def product_in_int16(m, k, n):
    return CASES["product_with_weights"].build(m, k, n)


@case(
    "matmul", on_reference, reads_views=True,
    m=up_to(289), k=(264, 96, 256, 1032), n=(127, 128, 250, 513, 1025),
)  # fmt: skip
def inner_product(m, k, n):
    return product_with_weights(m, k, n)


@case(
    "winograd", reads_views=True,
    batch=up_to(3), h=up_to(49, 1), w=up_to(49, 1), channels=(35, 47, 49), filters=(83, 63, 65),
)  # fmt: skip
def winograd(batch, h, w, channels, filters):
    return convolution(channels, filters, "NHW"), {"x": random(batch, channels, h, w)}


@case(
    "channel_sums group_moments", test_image_norms.in_float64(2),
    batch=up_to(3, 1), h=up_to(49, 1), w=up_to(49, 1), channels=(34, 4, 16, 18),
)  # fmt: skip
def group_norm(batch, h, w, channels):
    return test_image_norms.normalized("group", channels, 2), {"x": random(batch, channels, h, w)}


@case(
    "winograd_line", reads_views=True, tolerance=5e-5,
    batch=up_to(3), length=up_to(577, 1), channels=(35, 24, 257), filters=(83, 31, 129),
    taps=(5, 7, 11), dilation=(1, 3, 12),
)  # fmt: skip
def winograd_line(batch, length, channels, filters, taps, dilation):
    pad = taps // 2 * dilation
    text = f"""g (float[n, {channels}, length] x) => (y) {{
        y = Conv<dilations = [{dilation}], pads = [{pad}, {pad}]>(x, w) }}"""
    model = parse(text, w=random(filters, channels, taps, seed=1))
    return model, {"x": random(batch, channels, length)}


@case(
    "depthwise", reads_views=True,
    batch=up_to(3), h=up_to(65, 1), w=up_to(385, 1), wide=(40, 17, 112),
)  # fmt: skip
def product_then_depthwise(batch, h, w, wide):
    return block("NHW", 5, wide, pads=[1, 1, 1, 1]), {"x": random(batch, 5, h, w)}


def n_bits(k, n, accuracy_level):
    blocks = -(-k // 32)
    text = f"""g (float[m, {k}] x) => (y) {{
        y = com.microsoft.MatMulNBits<K = {k}, N = {n}, bits = 4, block_size = 32,
            accuracy_level = {accuracy_level}>(x, codes, scales) }}"""
    return parse(text, codes=codes(n, blocks, 16, dtype=np.uint8), scales=random(n, blocks))


def with_dequantized_weights(model, feeds):
    packed, scales = (numpy_helper.to_array(x) for x in model.graph.initializer[:2])
    steps = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, 32) - 8.0
    weights = (steps * scales[..., None]).reshape(len(scales), -1)
    return [(feeds["x"] @ weights.T[: feeds["x"].shape[1]]).astype(np.float32)]


N_BITS = {"m": up_to(193), "k": (65, 1, 31, 32, 33, 1025), "n": (65, 1, 15, 17, 63, 64)}


@case("blockwise", with_dequantized_weights, reads_views=True, **N_BITS)
def int4_weights(m, k, n):
    return n_bits(k, n, 0), {"x": random(m, k)}


@case("round_runs blockwise", with_dequantized_weights, **N_BITS)
def int4_weights_and_int8_inputs(m, k, n):
    """Each run of 32 inputs is whole multiples of its peak over 127, so rounding loses nothing."""
    x = indices(255, m, k) - 127.0
    x[:, ::32] = 127
    scales = 2.0 ** indices(5, m, -(-k // 32)).repeat(32, 1)[:, :k]
    return n_bits(k, n, 4), {"x": (x * scales).astype(np.float32)}


@case("matmul_halves", reads_views=True, m=up_to(193), k=(1024, 1025), n=(97, 65))
def exact_halves(m, k, n):
    return node("MatMul", random(m, k), Fixed(test_exact_halves.exact(DType.bfloat16, k, n) / 32))


MIXTURES = {"tokens": up_to(193, 1), "hidden": (34, 2, 16, 66), "inner": (18, 2, 64)}


@case("experts", is_recent=True, tolerance=1e-4, **MIXTURES)
def float_experts(tokens, hidden, inner):
    return test_experts.mixture((tokens,), hidden, inner)


@case("blockwise_experts", is_recent=True, tolerance=1e-4, **MIXTURES)
def int4_experts(tokens, hidden, inner):
    return test_experts.mixture((tokens,), hidden, inner, bits=4, **test_experts.SWIGLU)


def softmax_attention(q, k, v):
    weights = np.exp(q @ k.swapaxes(1, 2))
    return weights / weights.sum(2, keepdims=True) @ v


def attention(batch, queries, keys, depth, width):
    model = parse("""g (float[b, n, d] q, float[b, m, d] k, float[b, m, e] v) => (y) {
        turned = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, turned)  p = Softmax(scores)  y = MatMul(p, v) }""")
    q = random(batch, queries, depth) / np.float32(depth**0.5)
    return model, {"q": q, "k": random(batch, keys, depth, seed=1), "v": random(batch, keys, width)}


HEADS = {"batch": up_to(3), "keys": up_to(513), "depth": up_to(129, 1), "width": up_to(129)}
ATTENTION = {"oracle": in_float64(softmax_attention), "reads_views": True, **HEADS}


@case("attention", queries=up_to(257, 9), **ATTENTION)
def attention_of_many_queries(batch, queries, keys, depth, width):
    return attention(batch, queries, keys, depth, width)


@case("decoding", queries=up_to(2), needs_unit_stride=True, **ATTENTION)
def attention_of_few_queries(batch, queries, keys, depth, width):
    return attention(batch, queries, keys, depth, width)


@case("packed_attention find_spans", batch=up_to(3, 1), length=up_to(129, 2), kept=up_to(129, 1))
def padded_sequences(batch, length, kept):
    mask = np.ones((batch, length), np.int64)
    mask[0, kept:], mask[2:, :-kept] = 0, 0
    return encoders.encoder(head="mean"), encoders.feeds(mask)


@case("extend_cache", batch=up_to(3, 1), held=up_to(513))
def growing_cache(batch, held):
    return test_group_query.step(1, [held + 1] * batch, held)


@case("extend_window", is_recent=True, batch=up_to(3, 1), window=(5, 1, 130), passed=up_to(9))
def windowed_cache(batch, window, passed):
    """With no slack, the schema specifies every row."""
    options = test_windowed_cache.OPTIONS | {"local_window_size": window}
    return test_group_query.step(1, [window + passed] * batch, window, **options)


def packed_attention(_, feeds):
    names = "query", "key", "value", "token_offset", "offsets"
    return test_ragged_attention.packed_reference(dict(zip(names, feeds.values(), strict=True)))


@case(
    "ragged_attention", packed_attention,
    first=up_to(129), second=up_to(9, 1), depth=up_to(65, 1), width=up_to(65, 1),
)  # fmt: skip
def packed_sequences(first, second, depth, width):
    given = test_ragged_attention.packed((first, second), depth=depth, width=width)
    return stateful_support.build("PackedMultiHeadAttention", given, symbolic=True)


def paged_attention(_, feeds):
    names = stateful_support.INPUTS["PagedAttention"].split()
    return test_ragged_attention.paged_reference(dict(zip(names, feeds.values(), strict=False)))


@case(
    "ragged_attention fill_slots owners",
    paged_attention, is_recent=True, new=up_to(65), past=up_to(97), page=(8, 1, 17),
)  # fmt: skip
def paged_cache(new, past, page):
    given = test_ragged_attention.paged((new, 1), (past, 3), page=page)
    return stateful_support.build("PagedAttention", given, symbolic=True)


@case("recurrence", steps=up_to(5, 1), batch=up_to(49, 1), hidden=(17, 1, 15, 16, 33))
def lstm(steps, batch, hidden):
    model, feeds = test_recurrent.recurrent("LSTM", hidden, ragged=False)
    return model, feeds(steps, batch)


@case(
    "linear_attention", is_recent=True,
    batch=up_to(2), tokens=up_to(9), depth=up_to(33, 1), width=up_to(65, 1),
)  # fmt: skip
def linear_attention(batch, tokens, depth, width):
    q, k = (random(batch, tokens, 2 * depth, seed=seed) / depth for seed in (1, 2))
    v, state = random(batch, tokens, 2 * width), random(batch, 2, depth, width)
    gates = -abs(random(batch, tokens, 2)), random(batch, tokens, 2, seed=1)
    attributes = {"domain": "com.microsoft", "q_num_heads": 2, "kv_num_heads": 2}
    return node("LinearAttention", q, k, v, state, *gates, outputs=2, **attributes)


@case(
    "delta_net", is_recent=True,
    first=up_to(9), second=up_to(3, 1), depth=up_to(65, 1), width=up_to(65, 1),
)  # fmt: skip
def delta_net(first, second, depth, width):
    tokens = first + second
    given = test_stateful.net(
        (first, second),
        query=random(tokens, 2, depth),
        key=random(tokens, 2, depth, seed=1),
        value=random(tokens, 4, width, seed=2),
        state=random(2, 4, width, depth),
    )
    return stateful_support.build("GatedDeltaNet", given, symbolic=True, outputs=2)


@case("scan_rows", on_reference, rows=up_to(17), length=up_to(65))
def running_sum_of_rows(rows, length):
    return node("CumSum", random(rows, length), Fixed(1))


@case("scan_columns", on_reference, outer=up_to(3), length=up_to(5), inner=up_to(1025))
def running_sum_of_columns(outer, length, inner):
    return node("CumSum", random(outer, length, inner), Fixed(1))


@case("count", length=(17, 1, 2, 513))
def fractional_range(length):
    return node("Range", *map(Fixed, np.float32([0.5, 0.4 + 0.3 * length, 0.3])))


@case("determinant", in_float64(np.linalg.det), batch=up_to(3), side=up_to(33))
def determinant(batch, side):
    return node("Det", (np.eye(side) + random(batch, side, side) / 8).astype(np.float32))


def spectrum(x):
    y = np.fft.fft(x[..., 0] + 1j * x[..., 1])
    return np.stack([y.real, y.imag], -1)


@case("fourier", in_float64(spectrum), rows=up_to(17), length=up_to(129, 1))
def fourier_transform(rows, length):
    model = parse("g (float[b, n, 2] x) => (y) { y = DFT(x) }")
    return model, {"x": random(rows, length, 2)}


def regions(count, channels, height, width):
    corners = np.sort(indices(20, count, 2, 2), axis=1).reshape(count, 4) / np.float32(2) - 1
    return random(2, channels, height, width), corners.astype(np.float32), indices(2, count)


REGIONS = {"channels": up_to(129, 1), "height": up_to(9, 1), "width": up_to(9, 1)}


@case("align_regions", count=up_to(3), **REGIONS)
def aligned_regions(count, channels, height, width):
    return node(
        "RoiAlign", *regions(count, channels, height, width), output_height=2, output_width=4
    )


@case("max_regions", count=up_to(3, 1), **REGIONS)
def largest_in_regions(count, channels, height, width):
    x, corners, images = regions(count, channels, height, width)
    rois = np.hstack([images[:, None], corners], dtype=np.float32)
    return node("MaxRoiPool", x, rois, pooled_shape=[2, 3])


@case("scatter", on_reference, rows=up_to(17, 1), count=up_to(17), width=up_to(65))
def scattered_sums(rows, count, width):
    inputs = random(rows, width), indices(rows, count, 1), random(count, width, seed=1)
    model = parse("""g (float[n, w] x, int64[m, 1] i, float[m, w] u) => (y) {
        y = ScatterND<reduction = "add">(x, i, u) }""")
    return model, dict(zip("xiu", inputs, strict=True))


@case("unpool", channels=up_to(3, 1), length=up_to(65, 1))
def unpooling(channels, length):
    places = 2 * np.arange(channels * length) + indices(2, channels * length)
    x = random(1, channels, length)
    return node("MaxUnpool", x, places.reshape(x.shape), kernel_shape=[2], strides=[2])


@case("top_indices", rows=up_to(33, 1), count=up_to(33), others=up_to(129))
def top_k(rows, count, others):
    return node("TopK", random(rows, count + others), np.int64([count]), outputs=2)


@case("forest", rows=up_to(257, 1), leaves=(9, 257))
def tree_ensemble(rows, leaves):
    ensemble = ensembles.Ensemble(0, trees=2, leaves=leaves)
    return ensemble.regressor(), ensemble.feeds(rows)


@case("couple", tolerance=1e-3, rows=up_to(9, 1), classes=(3,))
def svm_probabilities(rows, classes):
    return test_svm.classifier(classes, "RBF", probabilities=True), {"x": random(rows, 5)}
