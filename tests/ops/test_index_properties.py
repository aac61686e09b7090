"""Seeded random nodes against ORT, ONNX's reference evaluator or NumPy: types, shapes, values."""

import zlib

import numpy as np
import pytest

from nxrt import backend
from tests.comparison import Expected
from tests.ops.image_cases import on_ort_in_float32
from tests.ops.index_cases import DRAWERS, Dice
from tests.support import assert_all_on_nxrt, assert_close, one_node, session_options

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", DRAWERS)
def test_random_node(op_type, seed):
    case = DRAWERS[op_type](Dice(seed, zlib.crc32(op_type.encode())))
    settings = {"outputs": case.outputs, "opset": case.opset, "symbolic": bool(seed % 2)}
    model, feeds = one_node(op_type, *case.inputs, **settings, **case.attributes)
    if op_type == "Resize":
        # ORT rejects `axes` beside scales or sizes of an undeclared length.
        for value in model.graph.input[1:]:
            value.type.tensor_type.shape.dim[0].dim_value = feeds[value.name].size
    expected = Expected(case.oracle, model, feeds)
    is_coarse = (
        getattr(case.oracle, "func", case.oracle) is on_ort_in_float32
        and expected[0].dtype == np.float64
    )
    prepared = backend.prepare(model, sess_options=session_options())
    assert_all_on_nxrt(prepared.session)
    actual = prepared.run(feeds)
    assert_close(actual, expected, 2e-5 if is_coarse else None)
