"""The layers that ORT's optimiser makes, against its kernels."""

import numpy as np
import pytest

from tests.parity.sweep import (
    compare,
    extremes,
    odd_shape,
    odd_values,
    pick,
    pin_difference,
    plain_values,
    seeded,
)
from tests.support import Fixed
from tests.versions import since_1_32

MICROSOFT = "com.microsoft"
NOT_FINITE = np.nan, np.inf, -np.inf
TOLERANCE = 1e-4, 1e-5
slow = pytest.mark.slow


@since_1_32("statistics among the outputs")
@pytest.mark.parametrize(
    ("name", "parameters", "skip_rank"),
    [
        ("SkipLayerNormalization", 3, 3),
        pytest.param("SkipSimplifiedLayerNormalization", 2, 3, marks=slow),
        pytest.param("SkipLayerNormalization", 1, 2, marks=slow),
    ],
)
def test_skip_norms(name, parameters, skip_rank):
    rng, cases = seeded(name, skip_rank), []
    for _ in range(40):
        batch, tokens, width = *odd_shape(rng, 2), pick(rng, (1, 5, 37))
        skip = (pick(rng, (batch, 1, 2, 7)), tokens, width)[-skip_rank:]
        x = odd_values(rng, (batch, tokens, width), share=0.02, among=[np.nan])
        cases.append((x, plain_values(rng, skip), *plain_values(rng, (parameters, width))))
    compare(name, cases, domain=MICROSOFT, outputs=4, epsilon=1e-3, tolerance=TOLERANCE, least=40)


@slow
@since_1_32("statistics among the outputs")
def test_the_mean_of_a_row_with_an_infinity_is_infinite():
    x, ones = np.float32([[np.inf, 1]]), np.ones(2, np.float32)
    pin_difference(
        "SkipLayerNormalization", [x, x, ones], domain=MICROSOFT, outputs=2, output=1,
        ort_gives=np.float32([[np.nan]]), nxrt_gives=np.float32([[np.inf]]),
    )  # fmt: skip


@slow
@pytest.mark.parametrize("axis", [0, -2, 2])
def test_simplified_norm(axis):
    rng, cases = seeded("SimplifiedLayerNormalization", axis), []
    for _ in range(30):
        shape = odd_shape(rng, 3)
        scale = [pick(rng, (size, size, 1)) for size in shape[1:]]
        x = odd_values(rng, shape, share=0.02, among=NOT_FINITE)
        cases.append((x, plain_values(rng, scale)))
    compare("SimplifiedLayerNormalization", cases, outputs=2, axis=axis, least=15)


@pytest.mark.parametrize(
    "given",
    [
        ("segment table",),
        pytest.param(("segments", "segment table", "mask", "positions"), marks=slow),
        pytest.param(("mask",), marks=slow),
    ],
)
def test_embedding_norm(given):
    rng, cases = seeded("EmbedLayerNormalization", given), []
    shapes = (9, 5), (17, 5), (2, 5), (5,), (5,)
    words, places, kinds, gamma, beta = (Fixed(plain_values(rng, shape)) for shape in shapes)
    for _ in range(20):
        shape = odd_shape(rng, 2)
        optional = {
            "segments": rng.integers(0, 2, shape, np.int32),
            "segment table": kinds,
            "mask": rng.integers(-1, 3, shape, np.int32),
            "positions": rng.integers(0, 17, (pick(rng, (1, shape[0])), shape[1]), np.int32),
        }
        segments, table, *rest = (x if name in given else None for name, x in optional.items())
        ids = rng.integers(0, 9, shape, np.int32)
        cases.append((ids, segments, words, places, table, gamma, beta, *rest))
    node = {"domain": MICROSOFT, "outputs": 3, "epsilon": 1e-3}
    compare("EmbedLayerNormalization", cases, tolerance=TOLERANCE, least=20, **node)


@slow
@since_1_32("guard against dividing by the size of an empty bias")
@pytest.mark.parametrize(("name", "biased"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 1)])
def test_gelus(name, biased):
    rng, among = seeded(name), [x for x in extremes(np.float32) if x != -np.inf]
    shapes = [odd_shape(rng, 2) for _ in range(20)]
    cases = [
        (odd_values(rng, shape, among=among), *plain_values(rng, (biased, shape[1])))
        for shape in shapes
    ]
    compare(name, cases, domain=MICROSOFT, least=20)


@slow
@since_1_32("sound product of empty operands")
@pytest.mark.parametrize(
    "flags", [(0, 1, 0, 0), (2, 0, 0, 0), (1, 1, 1, 0), (0, -1, 2, 1)], ids=str
)
def test_fused_matmul(flags):
    def operand(batch, rows, columns, matrix_flag, batch_flag):
        x = plain_values(rng, (pick(rng, (1, batch)), rows, columns))
        x = x.swapaxes(1, 2) if matrix_flag else x
        return (x.swapaxes(0, 1) if batch_flag else x).copy()

    rng = seeded("FusedMatMul", flags)
    sizes = [odd_shape(rng, 4) for _ in range(30)]
    cases = [
        (operand(b, m, k, *flags[::2]), operand(b, k, n, *flags[1::2])) for b, m, k, n in sizes
    ]
    names = "transA", "transB", "transBatchA", "transBatchB"
    node = {"domain": MICROSOFT, "alpha": -0.5, **dict(zip(names, flags, strict=True))}
    compare("FusedMatMul", cases, tolerance=TOLERANCE, least=25, **node)


@slow
def test_a_matrix_is_transposed_before_a_vector_too():
    """ORT reads the matrix as if it had been stored transposed."""
    case = np.float32([[1, 2], [3, 4]]), np.float32([1, 0])
    pin_difference(
        "FusedMatMul", case, domain=MICROSOFT, transA=1,
        ort_gives=np.float32([1, 3]), nxrt_gives=np.float32([1, 2]),
    )  # fmt: skip


@slow
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [2.0]), ("HardSigmoid", [0.2, 0.4])],
)
def test_fused_activations(activation, parameters):
    x, one = extremes(np.float32), Fixed(np.ones((1, 1, 1, 1), np.float32))
    node = {"domain": MICROSOFT, "activation": activation}
    conv = x.reshape(1, 1, 1, -1), one
    compare("FusedConv", [conv], activation_params=parameters or None, **node)
    node |= dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
    products = [(x.reshape(-1, 1)[:, :depth], one.value[0, 0, :depth]) for depth in (1, 0)]
    compare("FusedGemm", products, least=2, **node)
