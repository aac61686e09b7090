"""Finds the fields of ORT's options for which its C API has a setter and no getter.

The setter is tried on a fresh object, and the bytes that it changes are the field. So no layout is
assumed, and a release that keeps a field in another way is noticed.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nxrt.abi.api import ort


@contextmanager
def fresh(kind: str) -> Iterator[int]:
    """A new "SessionOptions" or "RunOptions"."""
    handle = ctypes.c_size_t()
    getattr(ort, f"Create{kind}")(ctypes.byref(handle))
    try:
        yield handle.value
    finally:
        getattr(ort, f"Release{kind}")(handle.value)


def allocated_bytes(address: int) -> bytes:
    """All of an object that ORT made with `new`."""
    size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
    return ctypes.string_at(address, size(("malloc_usable_size", ctypes.CDLL(None)))(address))


def offset_of(
    options: int, change: Callable[[int], object], ctype: Any, old: int, new: int
) -> int | None:
    """Where the one number lies that `change` turns from `old` into `new`, if there is just one."""
    if sys.platform != "linux":
        return None
    before = np.frombuffer(allocated_bytes(options), ctype)
    change(options)
    [places] = np.nonzero((before == old) & (np.frombuffer(allocated_bytes(options), ctype) == new))
    return int(places[0]) * before.itemsize if len(places) == 1 else None
