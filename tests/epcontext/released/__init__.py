"""The sources of the compiled models in this folder, which release 0.1.0 wrote. None is signed.

Never write those files again. Their IR versions and opset lists were lowered afterwards, so that
the oldest ORT opens them too.
"""

from pathlib import Path

import numpy as np
from onnx import helper

from tests.epcontext.format_1 import ramp
from tests.support import parse

FOLDER = Path(__file__).parent

# Has all three files: ORT runs the Gemm, and its weights are in products_ort.bin.
PRODUCTS = parse(
    """g (float[N, 3, 6, 6] x) => (float[N, 9] y, int32[N, 5] counts) {
        features = Conv <pads = [1, 1, 1, 1]> (x, filters, bias)
        active = Relu(features)
        pooled = GlobalAveragePool(active)
        flat = Flatten(pooled)
        hidden = MatMul(flat, weights)
        y = Gemm(hidden, last)
        bytes = QuantizeLinear(flat, scale)
        counts = MatMulInteger(bytes, small)
    }""",
    filters=ramp(8, 3, 3, 3),
    bias=ramp(8),
    weights=ramp(8, 40),
    last=ramp(40, 9),
    scale=np.float32(1 / 16),
    small=(ramp(8, 5) * 16).astype(np.int8),
)
# Has a side file.
ATTENTION = parse(
    """g (float[B, S, 16] x) => (float[B, S, 16] y) {
        normal = LayerNormalization(x, gain, shift)
        projected = MatMul(normal, weights)
        heads = Reshape(projected, split)
        q = Transpose <perm = [0, 2, 1, 3]> (heads)
        k = Transpose <perm = [0, 2, 3, 1]> (heads)
        scores = MatMul(q, k)
        scaled = Mul(scores, scale)
        shares = Softmax <axis = -1> (scaled)
        mixed = MatMul(shares, q)
        rows = Transpose <perm = [0, 2, 1, 3]> (mixed)
        joined = Reshape(rows, join)
        y = Add(joined, x)
    }""",
    gain=ramp(16),
    shift=ramp(16),
    weights=ramp(16, 16),
    split=np.array([0, 0, 2, 8]),
    join=np.array([0, 0, 16]),
    scale=np.float32(0.125),
)
# Embedded, as is the next.
LOOP = parse(
    """g (int64 turns, float[N, 4] x) => (float[N, 4] y, float[T, N, 4] history) {
        y, history = Loop(turns, yes, x) <
            body = turn (int64 i, bool go, float[N, 4] state)
                    => (bool again, float[N, 4] next, float[N, 4] seen) {
                again = Identity(go)
                moved = Mul(state, decay)
                next = Add(moved, x)
                seen = Neg(next)
            }
        >
    }""",
    yes=np.array(True),
    decay=ramp(4),
)
USER_OP = parse(
    "g (float[N] x) => (float[N] y) { clipped = my.SoftClip <limit = 2.0> (x) y = Neg(clipped) }"
)
USER_OP.opset_import.append(helper.make_opsetid("my", 1))

FEEDS = {
    "products": (PRODUCTS, {"x": ramp(2, 3, 6, 6)}),
    "attention": (ATTENTION, {"x": ramp(2, 7, 16)}),
    "loop": (LOOP, {"turns": np.array(3), "x": ramp(5, 4)}),
}


def soft_clip(x, *, limit=1.0):
    return x / (1 + abs(x) / limit)
