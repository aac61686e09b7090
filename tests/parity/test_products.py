"""Matrix products, determinants and losses."""

import numpy as np
import pytest

from tests.parity.sweep import (
    SMALL_SIZES,
    between,
    compare,
    odd_shape,
    odd_tensor,
    odd_values,
    pick,
    plain_values,
    seeded,
    typed,
)
from tests.versions import recent_kernels

pytestmark = recent_kernels
NOT_FINITE = [np.nan, np.inf, -np.inf, 0]
SLOW = pytest.mark.slow


def operands(name, ranks, count):
    rng = seeded(name)
    return [[odd_tensor(rng, rank) for rank in ranks] for _ in range(count)]


@pytest.mark.parametrize(
    "ranks",
    [(3, 3), (1, 2), *(pytest.param(x, marks=SLOW) for x in [(1, 1), (2, 1), (2, 3), (4, 3)])],
    ids=str,
)
def test_matmul_of_odd_shapes(ranks):
    compare("MatMul", operands("MatMul", ranks, 150), least=15)


@pytest.mark.parametrize(("op_type", "dtype"), typed(["MatMul"], np.float32, np.int32))
def test_matmul_of_odd_values(op_type, dtype):
    rng, among = seeded(op_type), NOT_FINITE if dtype is np.float32 else None
    shapes = (2, 3, 4), (2, 4, 5)
    compare(op_type, [[odd_values(rng, s, dtype, 0.1, among) for s in shapes] for _ in range(10)])


@pytest.mark.parametrize(
    "node",
    [
        {"alpha": 0.5, "transB": 2},
        *(pytest.param(x, marks=SLOW) for x in [{"alpha": 0.0}, {"beta": 0.0, "transA": 1}]),
    ],
    ids=str,
)
def test_gemm(node):
    rng = seeded("Gemm")
    odd = [[odd_values(rng, (2, 2), among=NOT_FINITE) for _ in range(3)] for _ in range(20)]
    compare("Gemm", [*operands("Gemm", (2, 2, 2), 300), *odd], least=35, **node)


@pytest.mark.parametrize(
    ("equation", "ranks"),
    [
        ("ij,jk", (2, 2)),
        ("ii->i", (2,)),
        ("...i,...i", (3, 3)),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [("bA, Az", (2, 2)), ("ij,j,k->ik", (2, 1, 1)), ("ij,ij->ij", (2, 2))]
        ),
    ],
    ids=str,
)
def test_einsum(equation, ranks):
    compare("Einsum", operands(equation, ranks, 60), equation=equation, least=5)


def test_determinants():
    rng = seeded("Det")
    odd = [(odd_values(rng, (2, 3, 3), share=0.1, among=[np.nan, 0, 0]),) for _ in range(20)]
    compare("Det", [*operands("Det", (3,), 40), *odd], least=25)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize(
    ("weighted", "node"),
    [
        (False, {}),
        pytest.param(True, {"ignore_index": 1}, marks=SLOW),
        pytest.param(True, {"reduction": "none"}, marks=SLOW),
        pytest.param(False, {"ignore_index": -1, "reduction": "sum"}, marks=SLOW),
    ],
    ids=str,
)
def test_losses(op_type, weighted, node):
    rng, cases = seeded(op_type), []
    for _ in range(80):
        batch, classes, length = odd_shape(rng, 3, SMALL_SIZES)
        x = odd_values(rng, (batch, classes, length), share=0.1, among=NOT_FINITE)
        target = between(rng, -1, 1, (pick(rng, (batch, batch, 1)), length))
        weights = abs(plain_values(rng, classes + pick(rng, (0, 0, 1))))
        cases.append((x, target, weights if weighted else None))
    compare(op_type, cases, least=20, **node)
