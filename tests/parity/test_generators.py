"""Ops that make a tensor from a few numbers."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.parity.sweep import (
    EXACT,
    between,
    compare,
    fixed,
    ints,
    odd_tensor,
    odd_values,
    ort_session,
    plain_values,
    seeded,
    typed,
)
from tests.support import Fixed, nxrt_session, one_node
from tests.versions import recent_kernels

pytestmark = recent_kernels


@pytest.mark.parametrize(("op_type", "dtype"), typed(["Range"], np.int64, np.int32, np.float32))
def test_range(op_type, dtype):
    rng = seeded(op_type)
    cases = [[plain_values(rng, (), dtype) * dtype(3) for _ in range(3)] for _ in range(20)]
    compare(op_type, cases, tolerance=EXACT, least=15)


def test_a_range_may_span_all_of_int64():
    low, high = -(2**63), 2**63 - 1
    cases = [tuple(ints(*triple)) for triple in [(low, high, 2**62), (5, 0, low), (0, 5, high)]]
    compare("Range", cases, least=3)


def test_pin_a_range_of_whole_floats_does_not_stall():
    ends, first = np.float32([2**24, 2**24 + 4, 1]), np.float32(2**24)
    model, feeds = one_node("Range", *map(Fixed, ends))
    assert (ort_session(model).run(None, feeds)[0] == first).all()
    assert (nxrt_session(model).run(None, feeds)[0] - first).tolist() == [0, 0, 2, 4]
    compare("Range", [tuple(ends)], tolerance=EXACT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fractional_range_rounds_at_each_step(dtype):
    triples = [(0, 1000, 0.1), (0, 1 - 1e-6, 1 / 27), (0.3, -9, -1), (0, 0.3, 0.1), (1, 0, 0.5)]
    cases = [tuple(map(dtype, triple)) for triple in triples]
    compare("Range", [*cases, *fixed(cases[:1], 0, 1, 2)], tolerance=EXACT, least=6)


def test_constant_of_shape():
    rng, value = seeded("ConstantOfShape"), numpy_helper.from_array(np.float32([np.nan]))
    cases = [(between(rng, -1, 3, i % 3),) for i in range(24)]
    compare("ConstantOfShape", cases, value=value, least=12)


@pytest.mark.parametrize("k", [0, -2, 2**63 - 1])
def test_eye_like(k):
    rng = seeded("EyeLike")
    compare("EyeLike", [(odd_tensor(rng, 2),) for _ in range(20)], k=k)


@pytest.mark.parametrize("opset", [9, 11])
def test_one_hot_of_fractions_and_stray_indices(opset):
    rng, stray = seeded("OneHot"), [-9, -3.5, -1, -0.5, 2.9, 9, 1e10]
    cases = [
        (odd_values(rng, i % 7, share=0.6, among=stray), np.float32(depth), odd_values(rng, 2))
        for i, depth in enumerate(rng.choice([-1, 0.5, 1, 3, 3.7], 30))
    ]
    compare("OneHot", cases, opset=opset, least=10)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("rank", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_affine_grid(align_corners, rank):
    rng = seeded("AffineGrid")
    cases = [
        (plain_values(rng, (batch, rank, rank + 1)), ints(batch, 1, *between(rng, 0, 3, rank)))
        for batch in (0, 1, 2) * 12
    ]
    compare("AffineGrid", cases, align_corners=align_corners, least=8)
