"""A user's program: Numba compiles a small model and a kernel of the user's, in this process."""

import platform

import numpy as np
import onnx.parser
from numpy.testing import assert_allclose, assert_raises_regex

import nxrt


@nxrt.kernel("my", "FromFirst")
def from_first(x, y):
    if np.isnan(x.sum()):
        raise ValueError("not a number")
    for row in range(len(x)):
        y[row] = np.sin(x[row] - x[row, 0])


model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17, "my": 1]>
    g (float[N, 70] x) => (float[N, 37] y) { p = MatMul(x, w) s = Softmax(p) y = my.FromFirst(s) }
""")
x, w = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32) / 3
model.graph.initializer.append(onnx.numpy_helper.from_array(w := w[:, :37], "w"))
session = nxrt.session(model, strict=True)

powers = np.exp(x.astype(np.float64) @ w)
shares = powers / powers.sum(1, keepdims=True)
assert_allclose(session.run(None, {"x": x})[0], np.sin(shares - shares[:, :1]), atol=1e-6)
with assert_raises_regex(Exception, "not a number"):
    session.run(None, {"x": x * np.nan})
print(platform.machine(), nxrt.__file__)
