"""Copies the value of a node's attribute."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from nxrt.abi.api import OrtError, decode, ort
from nxrt.abi.generated import OrtOpAttrType
from nxrt.abi.getters import Getters, released
from nxrt.abi.values import borrow_tensor, tensor_layout
from nxrt.graph import Initializer

_USUAL_SIZE = 256
_DECODERS: dict[int, Callable[[bytes], Any]] = {
    OrtOpAttrType.ORT_OP_ATTR_INT: lambda data: memoryview(data).cast("q")[0],
    OrtOpAttrType.ORT_OP_ATTR_INTS: lambda data: tuple(memoryview(data).cast("q")),
    OrtOpAttrType.ORT_OP_ATTR_FLOAT: lambda data: memoryview(data).cast("f")[0],
    OrtOpAttrType.ORT_OP_ATTR_FLOATS: lambda data: tuple(memoryview(data).cast("f")),
    OrtOpAttrType.ORT_OP_ATTR_STRING: decode,
    OrtOpAttrType.ORT_OP_ATTR_STRINGS: lambda data: tuple(decode(data).split("\0")[:-1]),
}
_UNSET: dict[int, Any] = {
    OrtOpAttrType.ORT_OP_ATTR_INT: 0,
    OrtOpAttrType.ORT_OP_ATTR_FLOAT: 0.0,
    OrtOpAttrType.ORT_OP_ATTR_STRING: "",
}
"""What ORT's kernels read from an attribute whose value was left out, and its C API refuses."""


def read_attribute(get: Getters, attribute: int) -> Any:
    """The attribute's value. None for a subgraph, which its node gives, or an unknown kind."""
    try:
        kind = get.integer(ort.OpAttr_GetType, attribute)
    except OrtError:
        # The C API has no name for sparse tensors, types and lists of tensors.
        return None
    if kind == OrtOpAttrType.ORT_OP_ATTR_TENSOR:
        return _read_tensor(get, attribute)
    if kind in _DECODERS:
        try:
            return _DECODERS[kind](_read_bytes(attribute, kind))
        except OrtError:
            return _UNSET.get(kind)
    return None


def _read_bytes(attribute: int, kind: int) -> bytes:
    size = ctypes.c_size_t()
    buffer = (ctypes.c_char * _USUAL_SIZE)()
    # A buffer that is too small fails, and `size` says what is needed.
    with contextlib.suppress(OrtError):
        ort.ReadOpAttr(attribute, kind, buffer, _USUAL_SIZE, ctypes.byref(size))
        return buffer.raw[: size.value]
    buffer = (ctypes.c_char * size.value)()
    ort.ReadOpAttr(attribute, kind, buffer, len(buffer), ctypes.byref(size))
    return buffer.raw


def _read_tensor(get: Getters, attribute: int) -> Initializer | None:
    try:
        tensor = get.word(ort.OpAttr_GetTensorAttributeAsOrtValue, attribute)
    except OrtError:
        # ORT does not convert every tensor. That is a reason to decline the node, not to fail.
        return None
    with released("Value", tensor):
        dtype, shape = tensor_layout(tensor)
        if dtype is None:
            return None
        array = borrow_tensor(tensor, dtype, shape).copy()
    array.flags.writeable = False
    return Initializer(dtype, shape, lambda: array)
