"""The source of format_1.onnx, which the first release wrote. Never write that file again.

Its IR version and opset list were lowered afterwards, so that the oldest ORT opens it too.
"""

from pathlib import Path

import numpy as np

from tests.support import parse


def ramp(*shape):
    """No random generator promises the same numbers for ever."""
    return ((np.arange(np.prod(shape)) * 37 % 101 - 50) / 64).astype(np.float32).reshape(shape)


PATH = Path(__file__).with_suffix(".onnx")
SOURCE = parse(
    """g (float[N, 6] x, float[N] score, bool flag) => (float[K, 19] y) {
        product = MatMul(x, weights)
        hidden = LeakyRelu <alpha = 0.25> (product)
        keep = Greater(score, zero)
        positions = NonZero(keep)
        rows = Squeeze(positions, axes)
        kept = Gather <axis = 0> (hidden, rows)
        y = If(flag) <
            then_branch = first () => (float[K, 19] a) { a = Add(kept, bias) },
            else_branch = second () => (float[K, 19] b) {
                limit = Constant <value = float {0.5}> ()
                b = Clip(kept, , limit)
            }
        >
    }""",
    weights=ramp(6, 19),
    bias=ramp(19),
    zero=np.float32(0),
    axes=np.array([0]),
)
FEEDS = [
    {"x": ramp(rows, 6), "score": ramp(rows), "flag": np.array(flag)}
    for rows, flag in ((7, True), (3, False))
]
