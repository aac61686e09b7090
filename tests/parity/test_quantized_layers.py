"""ORT's ops that fuse quantization with a whole layer."""

import numpy as np
import pytest

from tests.parity.sweep import compare, odd_shape, pick, plain_values, seeded
from tests.parity.test_codes import codes, grid, quantized, scales, weights

pytestmark = pytest.mark.slow
NODE = {"domain": "com.microsoft"}


def test_sigmoid():
    rng = seeded("QLinearSigmoid")
    cases = [(*quantized(rng, odd_shape(rng, 2)), *grid(rng)) for _ in range(30)]
    # A value that lies on a tie may round either way.
    compare("QLinearSigmoid", cases, tolerance=(0, 1), least=30, **NODE)


def test_a_product_that_quantizes_its_input():
    rng, cases = seeded("DynamicQuantizeMatMul"), []
    for _ in range(30):
        rows, columns, depth = *odd_shape(rng, 2), pick(rng, (1, 2, 5))
        a = plain_values(rng, (rows, depth)) * np.float32(pick(rng, (0, 1, 1, 1e3)))
        length, b = pick(rng, (1, columns)), weights(rng, (depth, columns))
        cases.append((a, b, scales(rng, length), weights(rng, length), plain_values(rng, columns)))
    compare("DynamicQuantizeMatMul", cases, least=20, **NODE)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(unidirectional):
    rng, cases = seeded("QAttention"), []
    for _ in range(20):
        batch, length = odd_shape(rng, 2, (1, 2, 5))
        x, projection = codes(rng, (batch, length, 8)), weights(rng, (8, 24))
        ends = rng.integers(1, length + 1, batch).astype(np.int32)
        steps = np.float32(0.01), np.float32(0.005)
        cases.append((x, projection, plain_values(rng, 24), *steps, ends, codes(rng)))
    node = {"num_heads": 2, "unidirectional": unidirectional, **NODE}
    compare("QAttention", cases, tolerance=(1e-4, 1e-4), least=20, **node)
