"""Calls to ORT's many functions of the form `OrtStatus* Get(handle, T* out)`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from nxrt.abi.api import decode

Getter = Callable[..., Any]


class Getters:
    """Reuses its out parameters, which halves the cost of a call. For one thread at a time."""

    def __init__(self) -> None:
        cell = (ctypes.c_size_t * 1)()
        self._out = ctypes.byref(cell)
        self._word = ctypes.c_size_t.from_buffer(cell)
        self._text = ctypes.c_char_p.from_buffer(cell)
        self._integer = ctypes.c_int.from_buffer(cell)
        self._flag = ctypes.c_bool.from_buffer(cell)

    def word(self, getter: Getter, handle: int) -> int:
        """A handle or a size."""
        getter(handle, self._out)
        return self._word.value

    def text(self, getter: Getter, handle: int) -> str:
        getter(handle, self._out)
        return decode(self._text.value)

    def integer(self, getter: Getter, handle: int) -> int:
        """An int or an enum."""
        getter(handle, self._out)
        return self._integer.value

    def flag(self, getter: Getter, handle: int) -> bool:
        getter(handle, self._out)
        return self._flag.value

    def handles(self, count_getter: Getter, getter: Getter, handle: int) -> list[int]:
        count_getter(handle, self._out)
        count = self._word.value
        if count == 0:
            return []
        if count == 1:
            getter(handle, self._out, 1)
            return [self._word.value]
        array = (ctypes.c_size_t * count)()
        getter(handle, array, count)
        return array[:]
