"""Remembers the inputs of an `IOBinding` for `--capture`. ORT has no getter for them."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np
from onnxruntime.capi import _pybind_state as binding

from nxrt.dtypes import Array
from nxrt.errors import NxrtError

_Binding: Any = binding.SessionIOBinding


class RecordingBinding(_Binding):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.feeds: dict[str, Any] = {}
        """Each is an array, an `OrtValue`, or a function that reads the bound memory."""

    def bind_input(self, name: str, *value: Any) -> None:
        super().bind_input(name, *value)
        self.feeds[name] = value[0] if len(value) == 1 else functools.partial(_read, *value)

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        super().bind_ortvalue_input(name, value)
        self.feeds[name] = value

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.feeds.clear()


def _read(device: Any, element_type: Any, shape: list[int], address: int) -> Array:
    if device.device_type() != binding.OrtDevice.cpu():
        raise NxrtError("an input is bound to a device's memory")
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    content = ctypes.string_at(address, math.prod(shape) * np.dtype(element_type).itemsize)
    return np.frombuffer(content, element_type).reshape(shape)
