"""Types of fewer than 8 bits, as constants and between two nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import nxrt
from tests import support
from tests.comparison import product_terms
from tests.epcontext import models
from tests.support import Fixed, check, kernel_names, one_node, parse, random, recorded_plans
from tests.versions import HAS_RECENT_SCHEMAS, since_1_32

INT4, UINT4, FLOAT4 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn
SUB_BYTE = [INT4, UINT4, ml_dtypes.int2, ml_dtypes.uint2, FLOAT4]


def codes(*shape, dtype, seed=0):
    if dtype is FLOAT4:
        return (random(*shape, seed=seed) * 3).clip(-6, 6).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return abs(random(*shape, seed=1)) / 4 + np.float32(0.1)


def model_of(text, **constants):
    model = parse(text, opset=25, **constants)
    model.ir_version = 13
    return model


def code_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_a_constant_with_an_odd_number_of_elements(dtype):
    text = """g (float[5] scale) => (y, z) {
        y = DequantizeLinear(table, scale)
        z = Cast<to = 1>(table)
    }"""
    table, scale = codes(7, 5, dtype=dtype), scales(5)
    values = table.astype(np.float32)
    check(model_of(text, table=table), {"scale": scale}, oracle=lambda *_: [values * scale, values])


@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_quantize_then_dequantize(dtype):
    text = """g (float[N, 7] x) => (y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    zero = np.zeros(7, dtype) if dtype is FLOAT4 else codes(7, dtype=dtype)
    model = model_of(text, scale=np.float32([0.25, 0.5, 1, 2, 0.3, 0.7, 3]), zero=zero)
    x = np.arange(-70, 70, dtype=np.float32).repeat(7).reshape(-1, 7) / 8
    check(model, {"x": x}, oracle=support.on_reference, tolerance=0)


def test_integers_wrap_as_they_are_cast():
    text = f"""g (int32[N] x) => (y) {{
        q = Cast<to = {code_of(INT4)}>(x)
        y = Cast<to = 6>(q)
    }}"""
    check(model_of(text), {"x": np.arange(-40, 40, dtype=np.int32)})


@pytest.mark.parametrize(
    ("signature", "rest", "reason"),
    [
        ("(float[4, 2] x) => (q)", "", "fewer than 8 bits"),
        (
            "(float[4, 2] x) => (y)",
            "t = Transpose(q) y = DequantizeLinear(t, one)",
            "takes no int4",
        ),
    ],
)
def test_a_value_never_crosses_the_border(signature, rest, reason):
    text = f"g {signature} {{ n = Neg(x) q = QuantizeLinear(n, one, zero) {rest} }}"
    model = model_of(text, one=np.float32(1), zero=np.zeros((), INT4))
    with pytest.raises(Exception, match=reason):
        support.nxrt_session(model)
    session, _ = support.mixed_session(model, claim="all")
    assert support.assignment(session)[nxrt.get_ep_name()] == [["Neg"]]


def blocked_product(dtype, has_zeros, depth=96, columns=36, block=32):
    """The model, and its weights as floats."""
    blocks = -(-depth // block), columns
    constants = {"codes": codes(depth, columns, dtype=dtype), "scales": scales(*blocks)}
    zeros = codes(*blocks, dtype=dtype, seed=1) if has_zeros else np.zeros(blocks)
    constants |= {"zeros": zeros} if has_zeros else {}
    text = f"""g (float[M, {depth}] x) => (y) {{
        w = DequantizeLinear<axis = 0, block_size = {block}>({", ".join(constants)})
        y = MatMul(x, w)
    }}"""
    zero, scale = (
        x.astype(np.float32).repeat(block, 0)[:depth] for x in (zeros, constants["scales"])
    )
    return model_of(text, **constants), (constants["codes"].astype(np.float32) - zero) * scale


@pytest.mark.parametrize(
    ("dtype", "has_zeros"),
    [
        *((INT4, False), (INT4, True), (UINT4, False), (ml_dtypes.int2, False)),
        *((FLOAT4, False), (np.int8, False), (np.uint8, True)),
    ],
)
def test_blocked_weights_stay_packed(dtype, has_zeros):
    model, weights = blocked_product(dtype, has_zeros)
    with recorded_plans() as plans:
        check(
            model, *({"x": random(m, 96)} for m in (1, 70)), oracle=lambda _, f: [f["x"] @ weights]
        )
    assert kernel_names(plans[0]) == ["blockwise"]


def test_ragged_blocks_are_dequantized_ahead():
    model, weights = blocked_product(INT4, True, depth=45, columns=7)
    check(model, {"x": random(3, 45)}, oracle=lambda _, f: [f["x"] @ weights])


def test_large_weights_stay_packed_in_a_compiled_model(tmp_path):
    model, weights = blocked_product(INT4, False, depth=2048, columns=1100, block=128)
    with recorded_plans() as plans:
        [path] = nxrt.compile(model, tmp_path / "out.onnx", embed=True, strict=True)
    assert kernel_names(plans[0]) == ["blockwise"]
    assert path.stat().st_size < 0.7 * weights.size
    x = random(2, 2048)
    for options in ({}, {"stored_code": "ignore"}):
        results = models.load(path, **options).run(None, {"x": x})
        support.assert_close(results, [x @ weights], terms=product_terms(x, weights))


def gather(*inputs, **attributes):
    data, indices, *tables = inputs
    inputs = Fixed(data), indices, *map(Fixed, tables)
    return one_node("GatherBlockQuantized", *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "blocked"),
    [
        (INT4, (9, 64), 0, 1),
        (UINT4, (9, 37), 0, 1),
        (INT4, (40, 6), 0, 0),
        (UINT4, (3, 20, 5), 2, 1),
    ],
)
def test_gather_from_nibbles(dtype, shape, axis, blocked):
    table = [-(-n // 16) if d == blocked else n for d, n in enumerate(shape)]
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], (2, 3))
    inputs = codes(*shape, dtype=dtype), indices, scales(*table), codes(*table, dtype=dtype, seed=1)
    check(*gather(*inputs, block_size=16, gather_axis=axis, quantize_axis=blocked))


def fields(packed, bits):
    """Each byte's, from its lowest bits up."""
    shifted = packed[..., None] >> np.arange(0, 8, bits)
    return (shifted % 2**bits).reshape(len(packed), -1).astype(np.float32)


@pytest.mark.parametrize(("bits", "has_zeros"), [(2, False), (4, True), (8, False)])
def test_gather_from_bytes(bits, has_zeros):
    zeros = [codes(9, -(-3 * bits // 8), dtype=np.uint8, seed=1)] * has_zeros
    data, indices = codes(9, 48 * bits // 8, dtype=np.uint8), np.array([8, 0, -2])
    model, feeds = gather(data, indices, scales(9, 3), *zeros, bits=bits, block_size=16)
    zero = fields(zeros[0], bits)[:, :3].repeat(16, 1) if has_zeros else 2 ** (bits - 1)
    table = (fields(data, bits) - zero) * scales(9, 3).repeat(16, 1)
    session = check(model, feeds, oracle=lambda *_: [table[indices]])
    # ORT 1.24's kernel lacks 2 bits, and overlooks the padding after an odd number of zero points.
    if HAS_RECENT_SCHEMAS:
        support.assert_close(session.run(None, feeds), support.on_ort(model, feeds))
    [rows] = session.run(None, {"x1": np.array([0, 9, -10])})
    support.assert_close([rows], [table[[0, 0, 0]] * np.float32([[1], [0], [0]])])


@since_1_32("GatherBlockQuantized of floats")
def test_gather_from_floats_with_one_scale():
    data, scale = codes(9, 12, dtype=FLOAT4), scales(1, 1)
    model, feeds = gather(data, np.array([8, 0]), scale, block_size=0)
    check(model, feeds, oracle=lambda *_: [data.astype(np.float32)[[8, 0]] * scale])
