"""Sums of millions of terms keep their digits, whichever kernel adds them."""

import numpy as np
import pytest

from tests.support import check, parse

DEPTH = 2_000_000
CASES = {
    "run-time operands": (
        "(float[n, c] x) => (y) { t = Transpose(x)  y = MatMul(t, x) }",
        (DEPTH, 3),
        None,
        lambda x, w: x.T @ x,
    ),
    "weights": (
        "(float[m, k] x) => (y) { y = MatMul(x, w) }",
        (2, DEPTH // 4),
        (DEPTH // 4, 4),
        lambda x, w: x @ w,
    ),
    "depthwise": (
        "(float[1, 2, n] x) => (y) { y = Conv<group = 2>(x, w) }",
        (1, 2, DEPTH),
        (2, 1, DEPTH),
        lambda x, w: (x * w[:, 0]).sum(-1, keepdims=True),
    ),
    "attention": (
        """(float[1, t, 4] x) => (y) { q = Gather<axis = 1>(x, first)  z = Sub(q, q)
        k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(z, k)  p = Softmax(s)  y = MatMul(p, x) }""",
        (1, DEPTH, 4),
        None,
        lambda x, w: x.mean(1, keepdims=True),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_deep_product_does_not_drift(case):
    """Terms of one sign and nearly one size lose most when they are added one by one."""
    text, *shapes, formula = CASES[case]
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(0.1, 0.11, shape or ()).astype(np.float32) for shape in shapes)
    wanted = formula(x.astype(float), w.astype(float)).astype(np.float32)
    model = parse(f"g {text}", w=w, first=np.array([0]))
    check(model, {"x": x}, oracle=lambda *_: [wanted], tolerance=2e-5)
