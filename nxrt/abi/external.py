"""Maps the files that hold a model's external data.

ORT has refused any location outside the model's folder before it shows a provider the graph.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os

import numpy as np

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
    """Each file is mapped once, and stays so while an array from it lives."""

    def __init__(self) -> None:
        self._mapped: dict[str, mmap.mmap] = {}

    def view(
        self, name: str, path: str, offset: int, dtype: DType, shape: tuple[int, ...]
    ) -> Array:
        """The values of the initializer `name`."""
        failure, count = f"cannot read the initializer {name!r} from {path}", math.prod(shape)
        if path not in self._mapped:
            try:
                with open(path, "rb") as file:
                    self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError) as error:
                raise NxrtError(f"{failure}: {getattr(error, 'strerror', error)}") from None
        if not 0 <= offset <= len(self._mapped[path]) - count * dtype.itemsize:
            raise NxrtError(f"{failure}: the file is cut short")
        return np.frombuffer(self._mapped[path], dtype.storage, count, offset).reshape(shape)
