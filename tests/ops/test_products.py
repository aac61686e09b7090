"""Products in each format, and on each kind of CPU, at sizes that leave every edge ragged."""

import dataclasses
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import nxrt.backend
from nxrt import target
from nxrt.compiler.arena import Arena
from nxrt.compiler.cpu.gemm.pairs import SafePairs
from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.dtypes import DType
from nxrt.jit import build, cache
from nxrt.kernels.specs.gemm import Matmul
from tests import support
from tests.comparison import product_terms
from tests.epcontext.models import load
from tests.support import Fixed, check, kernel_names, one_node, parse, random, recorded_plans


def pretending(**changes):
    """This CPU with another's tiles or dot products, which LLVM then spells out."""
    changed = dataclasses.replace(target.host(), **changes)
    return mock.patch.object(target, "host", lambda: changed)


def operand_types(plans):
    launches = (launch for waves in plans for wave in waves for launch in wave)
    options = (dict(launch.closure.kernel.options) for launch in launches)
    return [(each["left"], each["right"]) for each in options if "right" in each]


def codes(*shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize(("columns", "depth"), [(7, 5), (24, 1100), (131, 33)])
def test_constant_weights_at_any_number_of_rows(columns, depth):
    text = f"""g (float[M, {depth}] x, float[M, {columns}] r) => (y) {{
        p = MatMul(x, w)
        y = Add(p, r)
    }}"""
    feeds = [{"x": random(m, depth), "r": random(m, columns)} for m in (0, 1, 2, 5, 9, 13, 150)]
    check(parse(text, w=random(depth, columns)), *feeds)


def convolution(channels, filters, shape, pads=(1, 1, 1, 1)):
    batch, height, width = shape
    text = f"""g (float[{batch}, {channels}, {height}, {width}] x) => (y) {{
        c = Conv<pads = {list(pads)}>(x, w, bias)
        y = Relu(c)
    }}"""
    return parse(text, w=random(filters, channels, 3, 3), bias=random(filters))


def left_type(dots):
    return (*dots, DType.uint8 if "ssse3" in target.host().features else DType.int16)[0]


INTEGER_CPUS = pytest.mark.parametrize("dots", [(), (DType.uint8,), (DType.int8,)], ids=str)


@INTEGER_CPUS
def test_integer_products_are_exact_at_the_extremes(dots, tmp_path):
    weights = codes(1103, 37, dtype=np.int8) // 2
    weights[::500, 2:], weights[1::500, 2:] = 127, 2
    weights[:300, 0], weights[:200, 1] = 127, -128
    a = codes(14, 1103, dtype=np.uint8)
    a[0] = 255
    model, feeds = one_node("MatMulInteger", a, Fixed(weights), np.uint8(3))
    expected = (a.astype(np.int32) - 3) @ weights.astype(np.int32)
    with pretending(dot_types=dots), recorded_plans() as plans:
        check(model, feeds, oracle=lambda *_: [expected])
        [path] = nxrt.compile(model, tmp_path / "out.onnx", embed=True)
        for use in ("use", "ignore"):
            support.assert_close(load(path, stored_code=use).run(None, feeds), [expected])
    assert set(operand_types(plans)) == {(left_type(dots), DType.int8)}


@pytest.mark.parametrize("zeros", [(), (1030,)], ids=["one zero", "a zero for each column"])
@pytest.mark.parametrize("spread", [100, 256], ids=["bytes", "words"])
def test_over_a_million_weights_with_zero_points_are_packed(zeros, spread):
    a, weights = codes(3, 1028, dtype=np.uint8), codes(1028, 1030, dtype=np.uint8)
    weights, zero = (
        (weights.astype(int) % spread).astype(np.uint8),
        codes(*zeros, dtype=np.uint8) // 3,
    )
    model, feeds = one_node("MatMulInteger", a, Fixed(weights), np.uint8(3), Fixed(zero))
    expected = (a.astype(np.int32) - 3) @ (weights.astype(np.int32) - zero)
    with recorded_plans() as plans:
        check(model, feeds, oracle=lambda *_: [expected])
    [(_, right)] = operand_types(plans)
    assert right is (DType.int8 if spread == 100 else DType.int16)


def test_a_convolution_of_over_a_million_weights_with_a_zero_point():
    x, weights = codes(1, 344, 3, 3, dtype=np.uint8), codes(344, 344, 3, 3, dtype=np.uint8)
    model, feeds = one_node("ConvInteger", x, Fixed(weights), np.uint8(3), Fixed(np.uint8(119)))
    expected = ((x.astype(np.int32) - 3) * (weights.astype(np.int32) - 119)).sum((1, 2, 3))
    check(model, feeds, oracle=lambda *_: [expected.astype(np.int32).reshape(1, -1, 1, 1)])


def test_narrow_weights_that_cannot_be_folded_take_the_plain_product():
    a, weights = codes(5, 40, dtype=np.uint8), codes(40, 37, dtype=np.uint8)
    model, feeds = one_node("MatMulInteger", a, Fixed(weights), np.uint8(3), Fixed(np.uint8(119)))
    expected = (a.astype(np.int32) - 3) @ (weights.astype(np.int32) - 119)
    with (
        mock.patch("nxrt.compiler.weights._FREE_GROWTH", 0),
        mock.patch("nxrt.compiler.cpu.gemm.formats.unrepeated", lambda x: x),
        recorded_plans() as plans,
    ):
        check(model, feeds, oracle=lambda *_: [expected])
    assert operand_types(plans) == [(DType.int32, DType.int32)]


def test_weights_that_mostly_saturate_pairs_take_words():
    a, weights = codes(5, 40, dtype=np.uint8), codes(40, 37, dtype=np.int8)
    model, feeds = one_node("MatMulInteger", a, Fixed(weights))
    with pretending(dot_types=()), recorded_plans() as plans:
        check(model, feeds, oracle=lambda *_: [a.astype(np.int32) @ weights])
    assert operand_types(plans) == [(DType.int16, DType.int8)]


@pytest.mark.parametrize(("shape", "segments"), [((36, 21), 3), ((1, 8, 16), 1), ((7, 1), 1)])
def test_safe_pairs_cannot_saturate_and_can_be_undone(shape, segments):
    weights, packing = codes(*shape, dtype=np.int8), SafePairs(16, 8, segments)
    packed = packing.pack(weights, Arena())
    panels = packed[: Panels(16, 4).pack(weights, Arena()).size]
    assert abs(panels.reshape(-1, 2).sum(1)).max() * 255 < 2**15
    np.testing.assert_array_equal(packing.unpack(packed, shape), weights)


def test_weights_that_pass_a_byte_once_centred_take_words():
    a, weights = codes(5, 40, dtype=np.int8), codes(40, 37, dtype=np.uint8)
    zeros = codes(37, dtype=np.uint8)
    model, feeds = one_node("MatMulInteger", a, Fixed(weights), np.int8(-7), Fixed(zeros))
    expected = (a.astype(np.int32) + 7) @ (weights.astype(np.int32) - zeros)
    with pretending(dot_types=(DType.uint8,)), recorded_plans() as plans:
        check(model, feeds, oracle=lambda *_: [expected])
    assert operand_types(plans) == [(DType.int16, DType.int16)]


@INTEGER_CPUS
def test_a_dequantized_convolution_runs_on_integers(dots):
    text = """g (uint8[N, 3, H, W] q) => (y) {
        x = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis = 0>(codes, scales)
        y = Conv<pads = [1, 2, 1, 0], strides = [2, 1]>(x, w, bias)
    }"""
    constants = {"scale": np.float32(0.02), "zero": np.uint8(117), "bias": random(37)}
    weights = (random(37, 3, 3, 3) * 40).clip(-128, 127).astype(np.int8)
    model = parse(text, codes=weights, scales=random(37), **constants)
    with pretending(dot_types=dots), recorded_plans() as plans:
        check(model, {"q": codes(2, 3, 9, 7, dtype=np.uint8)})
    assert operand_types(plans) == [(left_type(dots), DType.int8)]


@pytest.mark.parametrize("dots", [(), (DType.uint8,)], ids=str)
def test_a_residual_block_is_two_products_that_write_bytes(dots):
    text = """g (uint8[1, 9, 7, 24] q) => (y) {
        t = Transpose<perm = [0, 3, 1, 2]>(q)
        x = DequantizeLinear(t, s0, z0)
        u = DequantizeLinear<axis = 0>(left, scales)
        v = DequantizeLinear<axis = 0>(right, scales)
        a = Conv(x, u, bias)
        b = Conv(x, v)
        aq = QuantizeLinear(a, s1, z1)
        bq = QuantizeLinear(b, s2, z0)
        ad = DequantizeLinear(aq, s1, z1)
        bd = DequantizeLinear(bq, s2, z0)
        c = Add(ad, bd)
        y = QuantizeLinear(c, s3, z1)
    }"""
    left, right = ((random(37, 24, 1, 1, seed=i) * 30).astype(np.int8) for i in (0, 1))
    grids = {f"s{i}": np.float32(x) for i, x in enumerate([0.0213, 0.0517, 0.0731, 0.0893])}
    grids |= {"z0": np.uint8(117), "z1": np.uint8(90), "scales": abs(random(37)) / 50}
    model = parse(text, left=left, right=right, bias=random(37), **grids)
    feeds = {"q": codes(1, 9, 7, 24, dtype=np.uint8)}
    with pretending(dot_types=dots), recorded_plans() as plans:
        [actual] = support.nxrt_session(model).run(None, feeds)
    distance = abs(actual.astype(int) - support.on_ort(model, feeds)[0])
    assert {0, 255} < set(actual.flat)
    assert distance.max() <= 1
    assert distance.mean() < 0.002
    launches = [
        launch for wave in plans[0] for launch in wave if "matmul" in kernel_names([[launch]])
    ]
    assert [launch.step.epilogue.store.buffer.dtype for launch in launches] == [DType.uint8] * 2
    assert not any("divide" in str(launch.closure.arguments[0].kernel) for launch in launches)


def test_scales_along_the_depth_stay_in_floats():
    text = """g (uint8[M, 32] q) => (y) {
        x = DequantizeLinear(q, scale)
        w = DequantizeLinear<axis = 0>(codes, scales)
        y = MatMul(x, w)
    }"""
    model = parse(text, codes=codes(32, 131, dtype=np.int8), scales=random(32), scale=np.float32(2))
    with recorded_plans() as plans:
        check(model, {"q": codes(5, 32, dtype=np.uint8)})
    assert operand_types(plans) == [(DType.float32, DType.float32)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_weights_stay_half_sized(dtype):
    a, weights = random(9, 301).astype(dtype), random(301, 37).astype(dtype)
    model, feeds = one_node("MatMul", a, Fixed(weights))
    with pretending(dot_types=()), recorded_plans() as plans:
        result = nxrt.backend.prepare(model).run(feeds)
    expected = a.astype(np.float64) @ weights.astype(np.float64)
    support.assert_close(result, [expected.astype(dtype)])
    assert [(str(a), str(b)) for a, b in operand_types(plans)] == [
        ("float32", np.dtype(dtype).name)
    ]


@pytest.mark.parametrize("has_instruction", [False, True])
def test_bfloat16_precision_rounds_only_where_the_cpu_gains(has_instruction):
    a, weights = random(9, 301), random(301, 131)
    model, feeds = one_node("MatMul", a, Fixed(weights))
    if has_instruction:
        a, weights = (x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in (a, weights))
    with pretending(dot_types=(DType.bfloat16,) * has_instruction):
        terms = product_terms(a, weights)
        check(model, feeds, oracle=lambda *_: [a @ weights], terms=terms, precision="bf16")


def test_the_widest_tiles_give_the_same_results():
    """With AVX-512's shapes, in whatever vectors this CPU has."""
    wide = target.LEVELS["x86-64-v4"]
    shapes = {
        name: getattr(wide, name) for name in ("vector_bytes", "tile_vectors", "tile_heights")
    }
    text = """g (float[1, 32, H, W] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w3)
        y = Conv(a, w1)
    }"""
    model = parse(text, w3=random(70, 32, 3, 3), w1=random(24, 70, 1, 1))
    with pretending(**shapes), recorded_plans() as plans:
        check(model, {"x": random(1, 32, 9, 14)})
    assert {"winograd", "matmul"} <= set(kernel_names(plans[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "left", "right", "instruction"),
    [
        ("x86-64-v4-bf16", DType.bfloat16, DType.bfloat16, "vdpbf16ps"),
        ("x86-64-v4-vnni", DType.uint8, DType.int8, "vpdpbusd"),
        ("x86-64-v3-vnni", DType.uint8, DType.int8, "vpdpbusd"),
        ("x86-64-v4", DType.uint8, DType.int8, "vpmaddubsw"),
        ("x86-64-v2", DType.uint8, DType.int8, "pmaddubsw"),
        ("x86-64-v4", DType.int16, DType.int8, "vpmaddwd"),
        ("x86-64-v2", DType.int16, DType.int8, "pmaddwd"),
        ("armv8-a-dotprod", DType.int8, DType.int8, "sdot"),
    ],
)
def test_each_level_compiles_to_its_dot_product(level, left, right, instruction):
    cpu, sums = target.LEVELS[level], DType.float32 if left.is_float else DType.int32
    spec = Matmul.unbound(left=left, right=right, dtype=sums, packed=True, vectors=cpu.tile_vectors)
    assert instruction in build.assembly(cache.optimized_module(spec.kernel(), cpu), cpu)
