"""Reads the declared types of values, and the contents of tensors."""

from __future__ import annotations

import ctypes
import math

import numpy as np

from nxrt.abi.api import OrtError, ort
from nxrt.abi.generated import ONNXTensorElementDataType, ONNXType, OrtMemoryInfoDeviceType
from nxrt.abi.getters import Getters, result_of
from nxrt.dtypes import SUB_BYTE_CODES, Array, DType, from_ort_code, onnx_code
from nxrt.graph import DeclaredDim, ValueType

_UNTYPED = ValueType(None, None, "a value of unknown type")
_NOT_TENSORS: dict[int, ValueType] = {
    ONNXType.ONNX_TYPE_SEQUENCE: ValueType(None, None, "a sequence"),
    ONNXType.ONNX_TYPE_MAP: ValueType(None, None, "a map"),
    ONNXType.ONNX_TYPE_OPAQUE: ValueType(None, None, "an opaque value"),
    ONNXType.ONNX_TYPE_SPARSETENSOR: ValueType(None, None, "a sparse tensor"),
    ONNXType.ONNX_TYPE_OPTIONAL: ValueType(None, None, "an optional value"),
}
_ELEMENT_NAMES = {x.value: x.name.rpartition("_")[2].lower() for x in ONNXTensorElementDataType}


def read_type(get: Getters, value_info: int) -> ValueType:
    try:
        type_info = get.word(ort.GetValueInfoTypeInfo, value_info)
    except OrtError:
        return _UNTYPED
    kind = get.integer(ort.GetOnnxTypeFromTypeInfo, type_info) if type_info else None
    if kind != ONNXType.ONNX_TYPE_TENSOR:
        return _NOT_TENSORS.get(kind or 0, _UNTYPED)
    tensor_info = get.word(ort.CastTypeInfoToTensorInfo, type_info)
    code = get.integer(ort.GetTensorElementType, tensor_info)
    dtype, shape = from_ort_code(code), _read_shape(get, tensor_info)
    if dtype is not None:
        return ValueType(dtype, shape)
    sub_byte = SUB_BYTE_CODES.get(onnx_code(code))
    element = sub_byte.name if sub_byte else _ELEMENT_NAMES.get(code, f"type {code}")
    article = "an" if element.startswith(("int", "undefined")) else "a"
    return ValueType(None, shape, f"{article} {element} tensor", sub_byte)


def _read_shape(get: Getters, tensor_info: int) -> tuple[DeclaredDim, ...] | None:
    rank = get.word(ort.GetDimensionsCount, tensor_info)
    if rank == 0:
        return () if ort.TensorTypeAndShape_HasShape(tensor_info) else None
    sizes = get.integers(ort.GetDimensions, tensor_info, rank)
    if min(sizes) >= 0:
        return tuple(sizes)
    names = get.texts(ort.GetSymbolicDimensions, tensor_info, rank)
    return tuple([size if size >= 0 else names[axis] or None for axis, size in enumerate(sizes)])


def _code_and_shape(tensor: int) -> tuple[int, tuple[int, ...]]:
    code, sizes, rank = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)(), ctypes.c_size_t()
    ort.GetTensorElementTypeAndShapeDataReference(tensor, *map(ctypes.byref, (code, sizes, rank)))
    return code.value, tuple(sizes[: rank.value])


def tensor_layout(tensor: int) -> tuple[DType | None, tuple[int, ...]]:
    """The element type and the shape of an `OrtValue`."""
    code, shape = _code_and_shape(tensor)
    return from_ort_code(code), shape


def has_type(tensor: int, declared: ValueType) -> bool:
    code, shape = _code_and_shape(tensor)
    element = SUB_BYTE_CODES.get(onnx_code(code)) if declared.sub_byte else from_ort_code(code)
    return (element, shape) == (declared.sub_byte or declared.dtype, declared.shape)


def is_on_host(tensor: int) -> bool:
    device = ort.MemoryDevice_GetDeviceType(ort.Value_GetMemoryDevice(tensor))
    return bool(device == OrtMemoryInfoDeviceType.OrtMemoryInfoDeviceType_CPU)


def borrow_tensor(tensor: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A read-only view of an `OrtValue`, valid as long as that value."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        array: Array = np.empty(shape, dtype.storage)
    else:
        address = result_of(ort.GetTensorData, tensor)
        memory = memoryview((ctypes.c_char * size).from_address(address))
        array = np.ndarray(shape, dtype.storage, memory)
    array.flags.writeable = False
    return array
