"""The memory that a session's runs work in. The executor maps it; this owns it."""

from __future__ import annotations

import ctypes
import functools
import weakref

import numpy as np

from nxrt.bytecode import RUN_SLOTS, Slot
from nxrt.dtypes import Array


@functools.cache
def _libc() -> ctypes.CDLL:
    """Not at import, which must work on Windows too, so that the refusal is a clear one."""
    return ctypes.CDLL(None)


def libc_address(name: str) -> int:
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


def _unmap(table: Array) -> None:
    for area in range(Slot.INPUTS, Slot.WORDS - 1, 2):
        for address, capacity in table[table[:, area] != 0, area : area + 2].tolist():
            _libc().munmap(ctypes.c_void_p(address), ctypes.c_size_t(capacity))


class RunSlots:
    """One slot for each concurrent run, shared by all partitions of a session."""

    def __init__(self) -> None:
        self._table = np.zeros((RUN_SLOTS, Slot.WORDS), np.int64)
        self.address: int = self._table.ctypes.data
        # Not at exit, when a daemon thread may still be running.
        weakref.finalize(self, _unmap, self._table).atexit = False

    @property
    def busy(self) -> int:
        return int(np.count_nonzero(self._table[:, Slot.BUSY]))
