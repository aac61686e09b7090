import numpy as np
import pytest

from tests.support import Fixed, check, on_reference, one_node, random


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 20)),
        ((2, 5, 7), (7,)),
        ((2, 1, 5, 7), (3, 7, 20)),
        ((2, 3, 5, 7), (2, 1, 7, 20)),
        ((5, 0), (0, 9)),
        ((0, 4), (4, 9)),
        ((150, 2100), (2100, 131)),
    ],
)
def test_matmul_follows_numpy(a, b, constant):
    weights = Fixed(random(*b)) if constant else random(*b)
    check(*one_node("MatMul", random(*a), weights), oracle=on_reference)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int32, np.int64, np.uint32])
def test_matmul_types(dtype):
    a, b = random(13, 37, dtype=dtype), random(37, 21, dtype=dtype)
    check(*one_node("MatMul", a, Fixed(b)), oracle=on_reference)


def test_one_matmul_serves_every_edge():
    model, _ = one_node("MatMul", random(1, 1), random(1, 1), symbolic=True)
    sizes = [(m, k, n) for m in (*range(1, 14), 145) for k, n in ((1, 1), (6, 17), (515, 70))]
    check(model, *({"x0": random(m, k), "x1": random(k, n)} for m, k, n in sizes))


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [None, (), (19,), (6, 1), (6, 19)])
def test_gemm(trans_a, trans_b, bias):
    a, b = random(*(6, 10)[:: 1 - 2 * trans_a]), random(*(10, 19)[:: 1 - 2 * trans_b])
    c = None if bias is None else random(*bias)
    check(*one_node("Gemm", a, b, c, alpha=0.5, beta=-2.0, transA=trans_a, transB=trans_b))
