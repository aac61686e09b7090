"""Maps the files that hold a model's external data."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from typing import Any

import numpy as np

from nxrt.abi.api import ort
from nxrt.dtypes import Array
from nxrt.errors import NxrtError


def location_of(value_info: int) -> tuple[str, int] | None:
    """The file, relative to the model, and the offset of an initializer that is still external."""
    found = ctypes.c_size_t()
    ort.ValueInfo_GetExternalInitializerInfo(value_info, ctypes.byref(found))
    if not (info := found.value):
        return None
    try:
        path = os.fsdecode(ctypes.string_at(ort.ExternalInitializerInfo_GetFilePath(info)))
        return path, ort.ExternalInitializerInfo_GetFileOffset(info)
    finally:
        ort.ReleaseExternalInitializerInfo(info)


class ExternalFiles:
    """Each file is mapped once, and stays so while an array from it lives."""

    def __init__(self) -> None:
        self._mapped: dict[str, mmap.mmap] = {}

    def view(self, path: str, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        try:
            if path not in self._mapped:
                with open(path, "rb") as file:
                    self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            values = np.frombuffer(self._mapped[path], dtype, math.prod(shape), offset)
        except (OSError, ValueError) as error:
            raise NxrtError(f"cannot map the external data in {path}: {error}") from None
        return values.reshape(shape)
