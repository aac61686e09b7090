"""Element types, named without importing onnx or ml_dtypes."""

from __future__ import annotations

from enum import Enum
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Kind = Literal["bool", "int", "uint", "float"]


class DType(Enum):
    """A whole-byte ONNX element type. `DType(code)` takes ONNX's number for it."""

    kind: Kind
    storage: np.dtype[Any]
    """How NumPy holds it: raw unsigned bits where NumPy has no such type."""

    def __new__(cls, code: int, kind: Kind = "float", storage: str = "") -> DType:
        member = object.__new__(cls)
        member._value_, member.kind, member.storage = code, kind, np.dtype(storage)
        return member

    float32 = 1, "float", "float32"
    uint8 = 2, "uint", "uint8"
    int8 = 3, "int", "int8"
    uint16 = 4, "uint", "uint16"
    int16 = 5, "int", "int16"
    int32 = 6, "int", "int32"
    int64 = 7, "int", "int64"
    bool_ = 9, "bool", "bool"
    float16 = 10, "float", "float16"
    float64 = 11, "float", "float64"
    uint32 = 12, "uint", "uint32"
    uint64 = 13, "uint", "uint64"
    bfloat16 = 16, "float", "uint16"
    float8e4m3fn = 17, "float", "uint8"
    float8e4m3fnuz = 18, "float", "uint8"
    float8e5m2 = 19, "float", "uint8"
    float8e5m2fnuz = 20, "float", "uint8"
    float8e8m0 = 24, "float", "uint8"

    def __repr__(self) -> str:
        return self.name.rstrip("_")

    __str__ = __repr__

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow_float(self) -> bool:
        """Stored in fewer than 32 bits and computed in float32."""
        return self.is_float and self.itemsize < 4

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.itemsize == 1

    @property
    def is_raw_bits(self) -> bool:
        """Whether NumPy lacks the type, and holds it as unsigned integers."""
        return self.is_float and self.storage.kind != "f"

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same size."""
        return DType[f"uint{8 * self.itemsize}"]

    @property
    def compute(self) -> DType:
        """The type that its values have in registers."""
        return DType.float32 if self.is_narrow_float else self


class SubByte(Enum):
    """An element type of fewer than 8 bits. ONNX packs these in row-major order, low bits first."""

    bits: int
    holder: DType
    """The whole-byte type that it is unpacked to."""
    lowest: int
    highest: int

    def __new__(cls, code: int, *facts: Any) -> SubByte:
        member = object.__new__(cls)
        member._value_ = code
        member.bits, member.holder, member.lowest, member.highest = facts
        return member

    uint4 = 21, 4, DType.uint8, 0, 15
    int4 = 22, 4, DType.int8, -8, 7
    float4e2m1 = 23, 4, DType.float32, -6, 6
    uint2 = 25, 2, DType.uint8, 0, 3
    int2 = 26, 2, DType.int8, -2, 1


SUB_BYTE_CODES = {kind.value: kind for kind in SubByte}
_BY_CODE = {dtype.value: dtype for dtype in DType}
_BY_STORAGE = {dtype.storage: dtype for dtype in DType if not dtype.is_raw_bits}


def from_code(code: int) -> DType | None:
    """The type with this ONNX number, or None for strings, complex and sub-byte types."""
    return _BY_CODE.get(code)


def onnx_code(ort_code: int) -> int:
    """ORT's C API numbers types as ONNX does, but for float8e8m0 and the two 2-bit types."""
    return {24: 25, 25: 26, 26: 24}.get(ort_code, ort_code)


def from_ort_code(code: int) -> DType | None:
    return from_code(onnx_code(code))


def from_numpy(dtype: npt.DTypeLike) -> DType:
    return _BY_STORAGE[np.dtype(dtype)]
