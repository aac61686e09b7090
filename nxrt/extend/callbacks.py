"""A kernel that calls back into Python with NumPy arrays. `nxrt.check` runs references this way."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nxrt.abi.api import read_words
from nxrt.dtypes import Array
from nxrt.extend.calls import Layout, Operand, describe
from nxrt.runtime import failures
from nxrt.target import Target

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Callback:
    """Calls `function(inputs, outputs)`, which fills the outputs. The arrays last for that call."""

    def __init__(
        self, layout: Layout, function: Callable[[Sequence[Array | None], Sequence[Array]], None]
    ) -> None:
        self._layout, self._function = layout, function
        self._entry = _Entry(self._call)

    def _call(self, frame: int, start: int, stop: int) -> int:
        try:
            count, split = self._layout.count, len(self._layout.inputs)
            words = read_words(frame, 2 * count)
            arrays: list[Any] = [
                slot and _view(slot[0], words[slot[1]], words[slot[1] + count])
                for slot in self._layout.slots()
            ]
            self._function(arrays[:split], arrays[split:])
        except BaseException as error:  # ctypes would return 0, which means success.
            return failures.post(describe(error))
        return 0

    def address(self, target: Target) -> int:
        return ctypes.cast(self._entry, ctypes.c_void_p).value or 0

    def object_code(self, target: Target) -> None:
        """There is none to store."""

    def source(self) -> str:
        return "# A call of the Python interpreter."

    def llvm_ir(self) -> str:
        return ""

    def assembly(self) -> str:
        return ""


def _view(operand: Operand, data: int, sizes: int) -> Array:
    shape, dtype = read_words(sizes, operand.rank), operand.dtype.storage
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(data)))
