"""Products with weights of a few bits, against ORT and against a plain reading of the schemas."""

import ml_dtypes
import numpy as np
import pytest

import nxrt
from nxrt.dtypes import DType
from tests.ops.test_products import codes, pretending
from tests.support import (
    Fixed,
    assert_close,
    check,
    kernel_names,
    on_ort,
    one_node,
    random,
    recorded_plans,
)  # fmt: skip
from tests.versions import recent_schema

ROWS = (0, 1, 2, 3, 8, 9, 17, 33, 64, 101)
COLUMNS = 75


def fields(packed, bits):
    shifted = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (shifted & (2**bits - 1)).reshape(len(packed), -1)


def n_bits(depth, bits, block, zeros=None, dtype=np.float32, given=Fixed, **attributes):
    """A model, its feeds, and its weights as a float64 matrix."""
    blocks = -(-depth // block)
    b = codes(COLUMNS, blocks, block * bits // 8, dtype=np.uint8)
    scales, bias = random(COLUMNS, blocks, dtype=dtype) / 16, random(COLUMNS, dtype=dtype)
    stored, centres = None, np.full(scales.shape, 2 ** (bits - 1))
    if zeros == "packed":
        stored = codes(COLUMNS, -(-blocks * bits // 8), dtype=np.uint8, seed=1)
        centres = fields(stored, bits)[:, :blocks]
    elif zeros == "floats":
        stored = centres = random(COLUMNS, blocks, dtype=dtype, seed=1) + 8
    steps = fields(b.reshape(COLUMNS, -1), bits) - centres.astype(float).repeat(block, 1)
    weights = (steps * scales.repeat(block, 1))[:, :depth].T
    inputs = given(b), given(scales), None if stored is None else given(stored), None, Fixed(bias)
    attributes |= {"K": depth, "N": COLUMNS, "bits": bits, "block_size": block}
    a = random(1, 5, depth, dtype=dtype)
    model, feeds = one_node("MatMulNBits", a, *inputs, domain="com.microsoft", **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "M"
    return model, feeds, lambda _, fed: [(fed["x0"] @ weights + bias).astype(dtype)]


def check_rows(model, oracle, depth, dtype=np.float32, **options):
    feeds = ({"x0": random(1, rows, depth, dtype=dtype)} for rows in ROWS)
    with recorded_plans() as plans:
        check(model, *feeds, oracle=oracle, **options)
    [waves] = plans
    assert "blockwise" in kernel_names(waves)
    return kernel_names(waves)


@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros", "dtype"),
    [
        (1100, 4, 32, None, np.float32),
        (90, 2, 16, "packed", np.float32),
        (200, 8, 64, "packed", np.float16),
        (300, 4, 128, "floats", np.float32),
    ],
)
def test_n_bits_at_every_number_of_rows(depth, bits, block, zeros, dtype):
    model, feeds, oracle = n_bits(depth, bits, block, zeros, dtype)
    assert_close(oracle(model, feeds), on_ort(model, feeds))
    check_rows(model, oracle, depth, dtype)


@pytest.mark.parametrize(
    ("bits", "block", "dots"),
    [(4, 64, ()), (2, 16, (DType.int8,)), (8, 32, (DType.uint8,))],
    ids=str,
)
def test_accuracy_level_4_rounds_the_input(bits, block, dots):
    model, _, oracle = n_bits(200, bits, block, "packed", accuracy_level=4)

    def on_rounded(_, fed):
        a, run = fed["x0"], min(block, 32)
        runs = np.pad(a, [(0, 0), (0, 0), (0, 56)]).reshape(-1, run)
        peaks = np.maximum(np.abs(runs).max(1, keepdims=True), np.float32(1e-30))
        rounded = np.rint(runs * (127 / peaks)) * (peaks / 127)
        return oracle(_, {"x0": rounded.reshape(1, -1, 256)[..., :200]})

    with pretending(**({"dot_types": dots} if dots else {})):
        assert "round_runs" in check_rows(model, on_rounded, 200)
        # Inputs that lose nothing to rounding show that no sum saturates.
        check(model, {"x0": np.full((1, 3, 200), -127, np.float32)}, oracle=oracle)


def test_weights_that_arrive_at_run_time():
    model, feeds, oracle = n_bits(70, 4, 32, "packed", given=np.asarray)
    check(model, feeds, oracle=oracle)


def test_g_idx_is_declined_by_name():
    inputs = random(2, 32), Fixed(codes(4, 1, 16, dtype=np.uint8)), Fixed(random(4, 1))
    attributes = {"domain": "com.microsoft", "K": 32, "N": 4, "block_size": 32}
    model, _ = one_node("MatMulNBits", *inputs, None, np.zeros(32, np.int32), **attributes)
    [declined] = nxrt.explain(model).declined
    assert "g_idx" in declined.reason


def small_floats(op_type, *inputs, **attributes):
    model, _ = one_node(op_type, *inputs, domain="com.microsoft", **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "M"
    return model


@pytest.mark.parametrize("a_scale", [None, np.float32(0.25)])
@recent_schema
def test_fp8_weights(a_scale):
    b, scales = (random(COLUMNS, 150) * 40).astype(ml_dtypes.float8_e4m3fn), random(COLUMNS, 3) / 99
    a, given_scale = random(1, 1, 150, dtype=np.float16), a_scale and Fixed(a_scale)
    inputs = a, Fixed(b), Fixed(scales), given_scale
    model = small_floats("MatMulBlockQuantizedFp8Weight", *inputs, block_size=64)
    weights = (b.astype(float) * scales.repeat(64, 1)[:, :150]).T

    def oracle(_, fed):
        a = fed["x0"].astype(np.float32)
        if a_scale:
            a = (a / a_scale).astype(ml_dtypes.float8_e4m3fn).astype(float) * a_scale
        return [(a @ weights).astype(np.float16)]

    check_rows(model, oracle, 150, np.float16)


@pytest.mark.parametrize("block", [16, 6])
@recent_schema
def test_fp4_weights(block):
    b, bias = codes(COLUMNS, 45, dtype=np.uint8), random(COLUMNS, dtype=np.float16)
    scales = random(COLUMNS, -(-90 // block)).astype(ml_dtypes.float8_e4m3fn)
    tables = Fixed(b), Fixed(scales.view(np.uint8)), Fixed(np.float32(0.3)), None, Fixed(bias)
    a = random(1, 1, 90, dtype=np.float16)
    model = small_floats("MatMulBlockQuantizedFp4Weight", a, *tables, block_size=block)
    steps = fields(b, 4).view(ml_dtypes.float4_e2m1fn).astype(float)
    weights = (steps * 0.3 * scales.astype(float).repeat(block, 1)[:, :90]).T

    def oracle(_, fed):
        return [(fed["x0"] @ weights + bias).astype(np.float16)]

    if block == 16:
        check_rows(model, oracle, 90, np.float16)
    else:
        check(model, {"x0": a}, oracle=oracle)
