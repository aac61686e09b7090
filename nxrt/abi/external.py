"""Maps the files that hold a model's external data.

ORT has refused any location outside the model's folder before it shows a provider the graph.
"""

from __future__ import annotations

import ctypes
import math
import os
from typing import Any

import numpy as np

from nxrt import system
from nxrt.abi.api import ort
from nxrt.dtypes import Array, DType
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
    """Memory-maps each data file once. A mapping lasts while an array from it lives."""

    def __init__(self) -> None:
        self._mapped: dict[str, Any] = {}

    def view(
        self, name: str, path: str, offset: int, dtype: DType, shape: tuple[int, ...]
    ) -> Array:
        """The values of the initializer `name`."""
        failure, count = f"cannot read the initializer {name!r} from {path}", math.prod(shape)
        if path not in self._mapped:
            try:
                self._mapped[path] = system.map_file(path)
            except OSError as error:
                raise NxrtError(f"{failure}: {error.strerror}") from None
        if not 0 <= offset <= len(self._mapped[path]) - count * dtype.itemsize:
            raise NxrtError(f"{failure}: the file is cut short")
        return np.frombuffer(self._mapped[path], dtype.storage, count, offset).reshape(shape)
