"""Calls to ORT's many functions of the form `OrtStatus* Get(..., T* out)`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nxrt.abi.api import decode, ort

Getter = Callable[..., Any]


def result_of(getter: Getter, *arguments: object) -> int:
    """Calls a function whose last parameter receives a pointer or a size."""
    result = ctypes.c_size_t()
    getter(*arguments, ctypes.byref(result))
    return result.value


@contextmanager
def released(kind: str, handle: int) -> Iterator[int]:
    """Gives the handle of an `Ort{kind}` that we own, and releases it when the block ends."""
    try:
        yield handle
    finally:
        getattr(ort, f"Release{kind}")(handle)


def c_strings(texts: Iterable[bytes]) -> Any:
    return (ctypes.c_char_p * len(items := list(texts)))(*items)


class Getters:
    """Reuses one buffer for every result, to keep calls cheap. For one thread at a time."""

    def __init__(self) -> None:
        self._allocate(64)

    def _allocate(self, count: int) -> None:
        self._integers = buffer = (ctypes.c_int64 * count)()
        self._out = ctypes.addressof(buffer)
        self._texts: Any = (ctypes.c_char_p * count).from_buffer(buffer)
        self._word = ctypes.c_size_t.from_buffer(buffer)
        self._integer = ctypes.c_int.from_buffer(buffer)
        self._flag = ctypes.c_bool.from_buffer(buffer)

    def word(self, getter: Getter, handle: int) -> int:
        """A handle or a size."""
        getter(handle, self._out)
        return self._word.value

    def text(self, getter: Getter, handle: int) -> str:
        getter(handle, self._out)
        return decode(self._texts[0])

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
        return self.integers(getter, handle, count) if count else []

    def integers(self, getter: Getter, handle: int, count: int) -> list[int]:
        """An array of 64-bit values."""
        if count > len(self._integers):
            self._allocate(count)
        getter(handle, self._out, count)
        return self._integers[:count]

    def texts(self, getter: Getter, handle: int, count: int) -> list[str]:
        self.integers(getter, handle, count)
        return list(map(decode, self._texts[:count]))
