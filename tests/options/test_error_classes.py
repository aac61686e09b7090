"""A run that fails raises the class that it raises on ORT's CPU provider."""

import numpy as np
import pytest

from tests.options.support import by_session, configured, plain
from tests.support import Fixed, assert_all_on_nxrt, one_node, random
from tests.versions import HAS_RECENT_SCHEMAS

MICROSOFT = "com.microsoft"
pytestmark = pytest.mark.skipif(not HAS_RECENT_SCHEMAS, reason="the classes are those of ORT 1.32")


def ints(*values):
    return np.array(values, np.int64)


CASES = [
    ("Gather", [random(3, 2), ints(5)], {}),
    ("GatherElements", [random(3), ints(5)], {}),
    ("GatherND", [random(3, 2), ints(5)[None]], {}),
    ("ScatterElements", [random(3), ints(5), random(1)], {}),
    ("ScatterND", [random(3), ints(5)[None], random(1)], {}),
    ("ScatterElements", [random(3), ints(1), random(2)], {}),
    ("ScatterND", [random(3), ints(1)[None], random(2)], {}),
    ("GatherElements", [random(3, 2), np.zeros((1, 4), np.int64)], {}),
    ("Add", [random(3), random(2)], {}),
    ("Div", [ints(1), ints(0)], {}),
    ("MatMul", [random(2, 3), random(2, 3)], {}),
    ("MatMul", [random(2, 3, 3), random(3, 3, 3)], {}),
    ("Gemm", [random(2, 3), random(2, 3)], {}),
    ("Gemm", [random(2, 3), random(3, 3), random(2)], {}),
    ("Reshape", [random(6), ints(4)], {}),
    ("Reshape", [random(6), ints(-1, -1)], {}),
    ("Reshape", [random(6), ints(-1, 4)], {}),
    ("Expand", [random(3), ints(2)], {}),
    ("Tile", [random(3), ints(-1)], {}),
    ("Tile", [random(3), ints(1, 1)], {}),
    ("Concat", [random(2, 3), random(2, 4)], {"axis": 0}),
    ("Squeeze", [random(2, 3), ints(0)], {}),
    ("Unsqueeze", [random(2), ints(5)], {}),
    ("Unsqueeze", [random(2), ints(0, 0)], {}),
    ("Slice", [random(4), ints(0), ints(2), ints(3)], {}),
    ("Slice", [random(4), ints(0), ints(2), ints(0), ints(0)], {}),
    ("Slice", [random(4, 4), ints(0, 0), ints(2, 2), ints(0, 0)], {}),
    ("ReduceSum", [random(2, 3), ints(4)], {}),
    ("ArgMax", [random(0, 3)], {}),
    ("TopK", [random(3), ints(5)], {"outputs": 2}),
    ("TopK", [random(3), ints(-1)], {"outputs": 2}),
    ("CumSum", [random(3), np.array(3)], {}),
    ("ConstantOfShape", [ints(-1)], {}),
    ("Range", [np.array(0), np.array(3), np.array(0)], {}),
    ("OneHot", [ints(1), np.array(-1), random(2)], {}),
    ("Conv", [random(1, 3, 5, 5), Fixed(random(2, 2, 3, 3))], {}),
    ("Conv", [random(1, 2, 2, 2), Fixed(random(2, 2, 3, 3))], {}),
    ("ConvTranspose", [random(1, 3, 5, 5), Fixed(random(2, 2, 3, 3))], {}),
    ("MaxPool", [random(1, 1, 1, 1)], {"kernel_shape": [4, 4]}),
    ("BatchNormalization", [random(1, 3, 2)] + [Fixed(random(2))] * 4, {}),
    ("InstanceNormalization", [random(1, 3, 2)] + [Fixed(random(2))] * 2, {}),
    ("LayerNormalization", [random(2, 3), Fixed(random(2))], {}),
    (
        "GroupNormalization",
        [random(1, 3, 2), Fixed(random(2)), Fixed(random(2))],
        {"num_groups": 2},
    ),
    ("DepthToSpace", [random(1, 3, 2, 2)], {"blocksize": 2}),
    ("SpaceToDepth", [random(1, 3, 3, 2)], {"blocksize": 2}),
    ("Einsum", [random(2, 3), random(2, 3)], {"equation": "ij,jk->ik"}),
    ("Det", [random(2, 3)], {}),
    ("RoiAlign", [random(1, 1, 4, 4), random(1, 4), ints(3)], {}),
    ("LSTM", [random(2, 1, 3), Fixed(random(1, 8, 2)), Fixed(random(1, 8, 2))], {"hidden_size": 2}),
    (
        "GRU",
        [
            random(2, 1, 2),
            Fixed(random(1, 6, 2)),
            Fixed(random(1, 6, 2)),
            None,
            np.array([5], np.int32),
        ],
        {"hidden_size": 2},
    ),
    ("RNN", [random(2, 1, 3), Fixed(random(1, 2, 2)), Fixed(random(1, 2, 2))], {"hidden_size": 2}),
    ("DequantizeLinear", [random(2, 3, dtype=np.int8), Fixed(random(2))], {}),
    ("MatMulInteger", [random(2, 3, dtype=np.uint8), Fixed(random(2, 3, dtype=np.uint8))], {}),
    ("Attention", [random(1, 2, 3, 4), random(1, 2, 3, 8), random(1, 2, 3, 4)], {"opset": 23}),
    (
        "Attention",
        [random(1, 2, 3, 4), random(1, 2, 3, 4), random(1, 2, 3, 4), random(3, 7)],
        {"opset": 23},
    ),
    ("RMSNormalization", [random(2, 3), Fixed(random(2))], {"opset": 23}),
    (
        "RotaryEmbedding",
        [random(1, 1, 1, 4), Fixed(random(3, 2)), Fixed(random(3, 2)), ints(9)[None]],
        {"opset": 23},
    ),
    (
        "RotaryEmbedding",
        [random(1, 1, 1, 4), ints(9)[None], Fixed(random(3, 2)), Fixed(random(3, 2))],
        {"domain": MICROSOFT},
    ),
    ("NegativeLogLikelihoodLoss", [random(1, 3), ints(7)], {}),
    ("MaxUnpool", [random(1, 1, 1, 1), ints(99).reshape(1, 1, 1, 1)], {"kernel_shape": [2, 2]}),
    (
        "SkipLayerNormalization",
        [random(1, 2, 3), random(1, 2, 3), Fixed(random(2))],
        {"domain": MICROSOFT},
    ),
    ("BiasGelu", [random(2, 3), Fixed(random(2))], {"domain": MICROSOFT}),
    ("FastGelu", [random(2, 3), Fixed(random(2))], {"domain": MICROSOFT}),
    (
        "MultiHeadAttention",
        [random(1, 2, 4), random(1, 2, 8), random(1, 2, 4)],
        {"domain": MICROSOFT, "num_heads": 2},
    ),
    (
        "Attention",
        [random(1, 2, 4), Fixed(random(6, 12)), Fixed(random(12))],
        {"domain": MICROSOFT, "num_heads": 2},
    ),
    (
        "EmbedLayerNormalization",
        [
            np.array([[9]], np.int32),
            None,
            Fixed(random(3, 4)),
            Fixed(random(3, 4)),
            None,
            Fixed(random(4)),
            Fixed(random(4)),
        ],
        {"domain": MICROSOFT, "outputs": 2},
    ),
    ("SimplifiedLayerNormalization", [random(2, 3), Fixed(random(2))], {}),
    (
        "SkipSimplifiedLayerNormalization",
        [random(1, 2, 3), random(1, 2, 3), Fixed(random(2))],
        {"domain": MICROSOFT},
    ),
    ("FusedGemm", [random(2, 3), random(2, 3)], {"domain": MICROSOFT, "activation": "Relu"}),
    (
        "ConvInteger",
        [random(1, 2, 2, 2, dtype=np.uint8), Fixed(random(2, 2, 3, 3, dtype=np.uint8))],
        {},
    ),
    (
        "QLinearConv",
        [
            random(1, 2, 2, 2, dtype=np.uint8),
            Fixed(np.float32(1)),
            Fixed(np.uint8(0)),
            Fixed(random(2, 2, 3, 3, dtype=np.uint8)),
            Fixed(np.float32(1)),
            Fixed(np.uint8(0)),
            Fixed(np.float32(1)),
            Fixed(np.uint8(0)),
        ],
        {},
    ),
    ("Scatter", [random(3), ints(5), random(1)], {"opset": 9}),
    ("GatherND", [random(3, 2), ints(0, 0, 0)[None]], {}),
    ("Range", [random(2), random(2), random(2)], {}),
    ("OneHot", [ints(1), np.array(3), random(3)], {}),
    ("RoiAlign", [random(1, 1, 4, 4), random(1, 3), ints(0)], {}),
    ("MaxUnpool", [random(1, 1, 1, 1), ints(0, 0).reshape(1, 1, 1, 2)], {"kernel_shape": [2, 2]}),
    ("Slice", [random(4), ints(0, 0), ints(2)], {}),
    ("Expand", [random(3), ints(-2)], {}),
    ("ArgMin", [random(0, 3)], {}),
    ("Conv", [random(1, 2, 5, 5), Fixed(random(2, 2, 3, 3)), random(3)], {}),
    ("Attention", [random(1, 2, 3, 4), random(2, 2, 3, 4), random(1, 2, 3, 4)], {"opset": 23}),
    ("ArrayFeatureExtractor", [random(1, 3), ints(7)], {"domain": "ai.onnx.ml"}),
    ("Scaler", [random(1, 3)], {"domain": "ai.onnx.ml", "scale": [1.0, 2.0], "offset": [1.0, 2.0]}),
    (
        "GroupQueryAttention",
        [
            random(1, 1, 16),
            random(1, 1, 8),
            random(1, 1, 8),
            random(1, 1, 2, 8),
            random(1, 1, 2, 8),
            np.array([-5], np.int32),
            np.array(3, np.int32),
        ],
        {"domain": MICROSOFT, "num_heads": 2, "kv_num_heads": 1, "outputs": 3},
    ),
]


def raised_class(session, feeds):
    with pytest.raises(Exception, match="ONNXRuntimeError") as raised:
        session.run(None, feeds)
    return raised.type


def assert_same_class(case, **fields):
    op_type, inputs, keywords = case
    model, feeds = one_node(op_type, *inputs, symbolic=True, **keywords)
    session = by_session(model, configured(**fields))
    assert_all_on_nxrt(session)
    assert raised_class(session, feeds) is raised_class(plain(model, configured()), feeds)


@pytest.mark.parametrize("case", CASES[:10], ids=lambda case: case[0])
def test_bad_indices_and_shapes(case):
    assert_same_class(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[10:], ids=lambda case: case[0])
def test_every_other_family(case):
    assert_same_class(case)


def test_profiling_keeps_the_class(tmp_path):
    assert_same_class(CASES[0], enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
