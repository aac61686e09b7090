"""Copies the value of a node's attribute."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from nxrt.abi.api import OrtError, decode, ort
from nxrt.abi.generated import OrtOpAttrType
from nxrt.abi.getters import Getters, released
from nxrt.abi.values import borrow_tensor, tensor_layout
from nxrt.dtypes import Array, from_numpy
from nxrt.graph import Initializer, LongList

_USUAL_SIZE = 256
_LONG_BYTES = 2 << 10
_SPLIT_AT_ONCE = 1 << 18
_LISTS = (
    OrtOpAttrType.ORT_OP_ATTR_INTS,
    OrtOpAttrType.ORT_OP_ATTR_FLOATS,
    OrtOpAttrType.ORT_OP_ATTR_STRINGS,
)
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


def has_long_lists(domain: str, op_type: str) -> bool:
    """Whether the op keeps a whole model in its attributes."""
    return domain == "ai.onnx.ml" and op_type.startswith(("TreeEnsemble", "SVM"))


def read_attribute(get: Getters, attribute: int, may_be_long: bool = False) -> Any:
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
            data = _read_bytes(attribute, kind)
        except OrtError:
            return _UNSET.get(kind)
        if may_be_long and kind in _LISTS and len(data) > _LONG_BYTES:
            return _long_list(data, kind)
        return _DECODERS[kind](bytes(data))
    return None


def _narrowed(values: Array) -> Array:
    low, high = values.min(), values.max()
    fitting = (
        x
        for x in (np.int8, np.int16, np.int32)
        if -np.iinfo(x).max <= low and high <= np.iinfo(x).max
    )
    return values.astype(next(fitting, np.int64))


def _number_strings(data: bytes | bytearray) -> tuple[Array, tuple[str, ...]]:
    """A piece at a time, so that a million strings are never a million objects."""
    numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
    pieces, start = [], 0
    while start < len(data):
        end = data.index(0, min(start + _SPLIT_AT_ONCE, len(data) - 1))
        words = bytes(data[start:end]).split(b"\0")
        pieces.append(np.fromiter(map(numbers.__getitem__, words), np.int32, len(words)))
        start = end + 1
    return np.concatenate(pieces), tuple(map(decode, numbers))


def _long_list(data: bytes | bytearray, kind: int) -> LongList:
    words, values = None, np.empty(0)
    if kind == OrtOpAttrType.ORT_OP_ATTR_FLOATS:
        values = np.frombuffer(data, np.float32)
    elif kind == OrtOpAttrType.ORT_OP_ATTR_INTS:
        values = _narrowed(np.frombuffer(data, np.int64))
    else:
        numbers, words = _number_strings(data)
        values = _narrowed(numbers)
    values.flags.writeable = False
    return LongList(Initializer(from_numpy(values.dtype), values.shape, lambda: values), words)


def _read_bytes(attribute: int, kind: int) -> bytes | bytearray:
    size = ctypes.c_size_t()
    buffer = (ctypes.c_char * _USUAL_SIZE)()
    # A buffer that is too small fails, and `size` says what is needed.
    with contextlib.suppress(OrtError):
        ort.ReadOpAttr(attribute, kind, buffer, _USUAL_SIZE, ctypes.byref(size))
        return buffer.raw[: size.value]
    data = bytearray(size.value)
    buffer = (ctypes.c_char * size.value).from_buffer(data)
    ort.ReadOpAttr(attribute, kind, buffer, len(buffer), ctypes.byref(size))
    return data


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
