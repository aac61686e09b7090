"""Finds the fields of ORT's options for which its C API has a setter and no getter.

The setter is tried on a fresh object, and the bytes that it changes are the field. So no layout is
assumed, and a release that keeps a field in another way is noticed.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nxrt import system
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


def offset_of(
    options: int, change: Callable[[int], object], ctype: Any, old: int, new: int
) -> int | None:
    """Where the one number lies that `change` turns from `old` into `new`, if there is just one."""
    before = np.frombuffer(system.heap_block(options), ctype)
    change(options)
    after = np.frombuffer(system.heap_block(options), ctype)
    [places] = np.nonzero((before == old) & (after == new))
    return int(places[0]) * before.itemsize if len(places) == 1 else None
