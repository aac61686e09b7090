"""Float32 weights that are exact in 16 bits: they are stored so, and no result changes."""

from unittest import mock

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.compiler.arena import Arena
from nxrt.compiler.cpu.gemm.exact_halves import FEWEST_WEIGHTS, exact_half_type
from nxrt.compiler.cpu.gemm.panels import HalfPanels
from nxrt.dtypes import DType
from nxrt.primitives import constant
from tests.support import check, kernel_names, nxrt_session, parse, random, recorded_plans

DEPTH, COLUMNS = 1096, 123


def exact(dtype, *shape):
    w = random(*shape, seed=1)
    if dtype is DType.float16:
        return w.astype(np.float16).astype(np.float32)
    return (w.view(np.uint32) & 0xFFFF0000).view(np.float32)


def product(w):
    return parse(f"g (float[m, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w)


def assert_same_bits(model, *feed_sets):
    with recorded_plans() as plans:
        halved = check(model, *feed_sets, terms=DEPTH)
        with mock.patch("nxrt.compiler.cpu.launches.half_panels", return_value=None):
            whole = nxrt_session(model)
    assert "matmul_halves" in kernel_names(plans[0])
    assert "matmul_halves" not in kernel_names(plans[-1])
    for feeds in feed_sets:
        assert halved.run(None, feeds)[0].tobytes() == whole.run(None, feeds)[0].tobytes()


def rows():
    return [{"x": random(count, DEPTH)} for count in (1, 2, 3, 6, 7, 50, 170)]


@pytest.mark.parametrize(
    ("dtype", "adders"),
    [
        (DType.bfloat16, False),
        (DType.bfloat16, True),
        pytest.param(DType.float16, False, marks=pytest.mark.slow),
        pytest.param(DType.float16, True, marks=pytest.mark.slow),
    ],
)
def test_results_keep_their_bits(dtype, adders):
    with mock.patch("nxrt.target.host_has_spare_adders", return_value=adders):
        assert_same_bits(product(exact(dtype, DEPTH, COLUMNS)), *rows())


@pytest.mark.slow
def test_a_grouped_convolution_keeps_its_bits():
    text = "g (float[1, 120, h, 9] x) => (y) { y = Conv<group = 2, strides = [2, 2]>(x, w) }"
    model = parse(text, w=exact(DType.bfloat16, 130, 60, 3, 3))
    assert_same_bits(model, *({"x": random(1, 120, height, 9)} for height in (3, 21)))


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float16])
def test_only_large_tensors_that_are_exact_throughout_are_halved(dtype):
    w = exact(dtype, 5 * FEWEST_WEIGHTS)
    assert exact_half_type(constant(w)) is exact_half_type(constant(w[:FEWEST_WEIGHTS])) is dtype
    assert exact_half_type(constant(w[: FEWEST_WEIGHTS - 1])) is None
    assert exact_half_type(constant(np.rint(w))) is None
    w[-2] = np.nextafter(w[-2], np.float32(9))
    assert exact_half_type(constant(w)) is None


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float16])
@pytest.mark.parametrize("order", ["C", "F"])
def test_unpacking_gives_every_bit_back(dtype, order):
    w = np.array(exact(dtype, 3000, 411), order=order)
    w[0, :6] = np.inf, -np.inf, np.nan, -0.0, 2.0**-24, -(2.0**-20)
    packing = HalfPanels(16, exact_half_type(constant(w)))
    packed = packing.pack(w, Arena())
    assert packed.nbytes < 0.51 * w.nbytes
    assert packing.unpack(packed, w.shape).tobytes() == w.tobytes()


def test_a_compiled_model_holds_the_exact_weights(tmp_path):
    source, compiled, feeds = tmp_path / "source.onnx", tmp_path / "compiled.onnx", rows()[3]
    onnx.save(product(exact(DType.bfloat16, DEPTH, COLUMNS)), source)
    nxrt.compile(source, compiled)
    expected = nxrt_session(source).run(None, feeds)[0]
    for stored_code in ({}, {"stored_code": "ignore"}):
        result = nxrt.session(compiled, **stored_code).run(None, feeds)[0]
        assert result.tobytes() == expected.tobytes()
