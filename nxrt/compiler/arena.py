"""The memory that holds a session's weights."""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from nxrt.dtypes import Array
from nxrt.system.memory import map_huge_pages
from nxrt.system.native import HUGE_PAGE_BYTES

_LINE = 64
_CHUNK = 64 << 20
_SMALL_BYTES = 128 << 10


class Arena:
    """A bump allocator. Large arrays lie side by side on huge pages, to save TLB misses."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self._lock = threading.Lock()
        """Runs may build variants of several partitions at once."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL_BYTES:
            room = aligned_bytes(size)
        else:
            with self._lock:
                if size > self._free.size:
                    self._free = _huge_pages(max(size, _CHUNK))
                room, self._free = self._free, _aligned(self._free[size:], _LINE)
        return room[:size].view(dtype).reshape(shape)


class Staging(Arena):
    """For weights on their way to a GPU. Each is freed by itself, as soon as it is dropped."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.zeros(shape, dtype)


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a cache line."""
    return _aligned(np.zeros(size + _LINE, np.uint8), _LINE)[:size]


def _aligned(room: Array, boundary: int) -> Array:
    return room[-room.ctypes.data % boundary :]


def _huge_pages(size: int) -> Array:
    pages = map_huge_pages(size + HUGE_PAGE_BYTES)
    return _aligned(np.frombuffer(pages, np.uint8), HUGE_PAGE_BYTES)
