"""The child process of `gate`. It names each step first, so that a crash or a hang has a place."""

from __future__ import annotations

import ctypes
import faulthandler
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
from numpy.testing import assert_allclose, assert_array_equal, assert_equal, assert_raises_regex

from nxrt.ep import gate, sessions
from nxrt.jit import loader

_THREADS = 4
_random = np.random.default_rng(0)


def _floats(*shape: int) -> Any:
    return _random.standard_normal(shape, np.float32)


def _session(graph: str, **weights: Any) -> ort.InferenceSession:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    options = ort.SessionOptions()
    options.intra_op_num_threads = _THREADS
    return sessions.session(model, options, strict=True)


def _stub() -> None:
    sessions.register()
    assert_equal(sessions.get_ep_name() in [x.ep_name for x in ort.get_ep_devices()], True)


def _linker() -> None:
    """Users' kernels import such names, whose underscore is their own."""
    source = "declare void @_Py_Dealloc()\n@nxrt_self_test = constant ptr @_Py_Dealloc"
    linked = ctypes.c_void_p.from_address(loader.load("nxrt_self_test", loader.assemble(source)))
    assert_equal(linked.value, ctypes.cast(ctypes.pythonapi._Py_Dealloc, ctypes.c_void_p).value)


def _loops() -> None:
    session = _session("(float[N] a, float[N] b) => (float[N] y) { e = Exp(a) y = Add(e, b) }")
    for size in 0, 1, 1003:
        a, b = _floats(size), _floats(size)
        assert_allclose(session.run(None, {"a": a, "b": b})[0], np.exp(a) + b, 1e-5, 1e-5)
    with assert_raises_regex(Exception, "Add"):  # Native code calls Python to explain it.
        session.run(None, {"a": _floats(2), "b": _floats(3)})


def _integer_product() -> None:
    a, w = (_random.integers(-128, 128, shape, np.int8) for shape in ((14, 203), (203, 37)))
    session = _session("(int8[N, 203] a) => (int32[N, 37] y) { y = MatMulInteger(a, w) }", w=w)
    assert_array_equal(session.run(None, {"a": a})[0], a.astype(np.int32) @ w)


def _threads() -> None:
    """Runs at once share ORT's pool. Each maps a workspace, and each thread has scratch memory."""
    session = _session(
        "(float[N, 70] x, float[70, 131] w) => (float[N, 131] y) "
        "{ p = MatMul(x, w) y = Softmax(p) }"
    )

    def run(x: Any, w: Any) -> None:
        powers = np.exp(x.astype(np.float64) @ w)
        wanted = powers / powers.sum(1, keepdims=True)
        for _ in range(8):
            assert_allclose(session.run(None, {"x": x, "w": w})[0], wanted, 1e-4)

    rows = [_floats(count, 70) / 8 for count in (1, 5, 150, 3000) * 2]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(run, rows, [_floats(70, 131) for _ in rows]))


def main() -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(gate.LIMIT_SECONDS - 5, exit=True)  # Even as an orphan.
    gate.is_self_test = True
    for step in _stub, _linker, _loops, _integer_product, _threads:
        print(f"Testing the{step.__name__.replace('_', ' ')}.")
        step()
    print(gate.PASSED)
