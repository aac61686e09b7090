"""Finds the fields of ORT's options for which its C API has a setter and no getter.

    before = the bytes of a fresh object
    call the setter
    the field = the one number that changed from its default to the value set

So no layout is assumed. In a release that keeps a field in another way, none is found.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nxrt.abi.api import ort
from nxrt.abi.getters import released, result_of
from nxrt.system.memory import heap_block, peek


def fresh(kind: str) -> AbstractContextManager[int]:
    """The handle of a new "SessionOptions" or "RunOptions", released when the block ends."""
    return released(kind, result_of(getattr(ort, f"Create{kind}")))


def offset_of(
    options: int, change: Callable[[int], object], ctype: Any, old: int, new: int
) -> int | None:
    """The offset of the number that `change` turns from `old` to `new`. None unless unique."""
    before = np.frombuffer(heap_block(options), ctype)
    change(options)
    after = np.frombuffer(heap_block(options), ctype)
    [places] = np.nonzero((before == old) & (after == new))
    return int(places[0]) * before.itemsize if len(places) == 1 else None


def peek_words(address: int, count: int) -> list[int]:
    """Follows what may not be a pointer. Empty if it is none."""
    return memoryview(peek(address, 8 * count)).cast("Q").tolist()
