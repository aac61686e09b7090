"""Maps the files that hold a model's external data.

ORT has refused any location outside the model's folder before it shows a provider the graph.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from nxrt.abi.api import ort
from nxrt.abi.getters import released, result_of
from nxrt.dtypes import Array, DType
from nxrt.errors import NxrtError
from nxrt.system.files import PATH_TYPE

Shape = tuple[int, ...]


def location_of(value_info: int) -> tuple[str, int] | None:
    """The file, relative to the model, and the offset of an initializer that is still external."""
    if not (info := result_of(ort.ValueInfo_GetExternalInitializerInfo, value_info)):
        return None
    with released("ExternalInitializerInfo", info):
        path = os.fsdecode(PATH_TYPE(ort.ExternalInitializerInfo_GetFilePath(info)).value)
        return path, ort.ExternalInitializerInfo_GetFileOffset(info)


def view(
    map_file: Callable[[str], Any], name: str, path: str, offset: int, dtype: DType, shape: Shape
) -> Array:
    """The values of the initializer `name`. The file stays mapped while they live."""
    failure, count = f"cannot read the initializer {name!r} from {path}", math.prod(shape)
    try:
        content = map_file(path)
    except OSError as error:
        raise NxrtError(f"{failure}: {error.strerror}") from None
    if not 0 <= offset <= len(content) - count * dtype.itemsize:
        raise NxrtError(f"{failure}: the file is cut short")
    return np.frombuffer(content, dtype.storage, count, offset).reshape(shape)
