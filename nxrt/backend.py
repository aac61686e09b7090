"""nxrt as an ONNX backend: `onnx.backend.test.BackendTest(nxrt.backend)`.

Nothing falls back to ORT's CPU provider unless `strict=False` is given.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnx.backend import base

from nxrt import dtypes
from nxrt.ep.sessions import session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _is_raw_bits(code: int) -> bool:
    """ORT's Python API converts neither bfloat16 nor float8 arrays."""
    dtype = dtypes.from_code(code)
    return dtype is not None and dtype.is_raw_bits


def _to_ort(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value, order="C")
    if array.dtype.kind in "OSU" or not _is_raw_bits(helper.np_dtype_to_tensor_dtype(array.dtype)):
        return array
    code, bits = helper.np_dtype_to_tensor_dtype(array.dtype), array.view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)


def _from_ort(value: ort.OrtValue) -> Any:
    if not _is_raw_bits(value.element_type()):
        return value.numpy()
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


class _Prepared(base.BackendRep):
    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes one array, a sequence in the order of the graph's inputs, or a mapping."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(names):
                raise ValueError(f"the model takes the inputs {names}, but got {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        feeds = {name: _to_ort(value) for name, value in inputs.items()}
        outputs = self.session.get_outputs()
        if any(each.type.startswith(("tensor(bfloat16", "tensor(float8")) for each in outputs):
            values = {
                name: x if isinstance(x, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(x)
                for name, x in feeds.items()
            }
            results = [_from_ort(each) for each in self.session.run_with_ort_values(None, values)]
        else:
            results = self.session.run(None, feeds)
        return base.namedtupledict("Outputs", [each.name for each in outputs])(*results)


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
    """`options` go to `nxrt.session`. The result's `run` takes and gives NumPy arrays."""
    # The test runner passes its own tolerances along.
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    kind = device.partition(":")[0].lower()
    return _Prepared(session(model, device=kind, **{"strict": True, **options}))


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """`prepare` is what finds out, and it gives the reason where a node is declined."""
    return supports_device(device)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int = 21,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node on arrays for the inputs that it names. Output types are inferred."""
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    graph = helper.make_graph(
        [node],
        node.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    imports = [helper.make_opsetid(*pair) for pair in {node.domain: 1, "": opset_version}.items()]
    version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version)
    return run_model(model, feeds, device, **options)
