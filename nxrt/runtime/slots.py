"""Owns the workspaces of a session's runs: the executor gets them, and this module frees them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable

import numpy as np

from nxrt.bytecode import RUN_SLOTS, Slot
from nxrt.dtypes import Array
from nxrt.runtime import hooks
from nxrt.system.memory import unmap

_TABLES = range(Slot.INPUTS, Slot.COPIES, 2)
_TENSORS = range(Slot.COPIES, Slot.DOWNLOAD, 2)


def _free_areas(slots: Array, areas: range, free: Callable[[int, int], None]) -> None:
    """`free` takes an area's address and its capacity."""
    for area in areas:
        for slot in np.flatnonzero(slots[:, area]):
            address, capacity = slots[slot, area : area + 2].tolist()
            slots[slot, area : area + 2] = 0
            free(address, capacity)


class RunSlots:
    """One slot for each concurrent run, shared by all partitions of a session."""

    def __init__(self, borrows: bool = False, free: Callable[[int, int], None] = unmap) -> None:
        """`free` is for the areas that hold tensors."""
        self._free = free
        self.borrows = borrows
        """Whether each run takes its workspace from ORT's allocator, and gives it back."""
        self._table = np.zeros((RUN_SLOTS, Slot.WORDS), np.int64)
        self.address: int = self._table.ctypes.data
        # Not at exit, when a daemon thread may still be running.
        for areas, release in (_TABLES, unmap), (_TENSORS, free):
            weakref.finalize(self, _free_areas, self._table, areas, release).atexit = False

    @property
    def busy(self) -> int:
        return int(np.count_nonzero(self._table[:, Slot.BUSY]))

    def last_register(self, number: int) -> int:
        """A register as the last run left it. That run must have been the only one under way."""
        return ctypes.c_int64.from_address(int(self._table[0, Slot.REGISTERS]) + 8 * number).value

    def release(self) -> None:
        """Gives the system the workspace of each slot that no run is in."""
        if self.borrows:
            return
        for number in np.flatnonzero(self._table[:, Slot.INPUTS]):
            slot = self._table[number : number + 1]
            if not hooks.exchange(slot.ctypes.data, 1):
                try:
                    _free_areas(slot, _TENSORS, self._free)
                finally:
                    hooks.exchange(slot.ctypes.data, 0)
