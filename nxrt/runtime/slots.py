"""Owns the workspaces of a session's runs: the executor maps them, and this module unmaps them."""

from __future__ import annotations

import ctypes
import weakref

import numpy as np

from nxrt.bytecode import RUN_SLOTS, Slot
from nxrt.dtypes import Array
from nxrt.runtime import hooks
from nxrt.system.memory import unmap


def _unmap(slots: Array, first: Slot) -> None:
    """Unmaps the area `first` of each slot, and all areas after it."""
    for area in range(first, Slot.WORDS - 1, 2):
        for slot in np.flatnonzero(slots[:, area]):
            address, capacity = slots[slot, area : area + 2].tolist()
            slots[slot, area : area + 2] = 0
            unmap(address, capacity)


class RunSlots:
    """One slot for each concurrent run, shared by all partitions of a session."""

    def __init__(self, borrows: bool = False) -> None:
        self.borrows = borrows
        """Whether each run takes its workspace from ORT's allocator, and gives it back."""
        self._table = np.zeros((RUN_SLOTS, Slot.WORDS), np.int64)
        self.address: int = self._table.ctypes.data
        # Not at exit, when a daemon thread may still be running.
        weakref.finalize(self, _unmap, self._table, Slot.INPUTS).atexit = False

    @property
    def busy(self) -> int:
        return int(np.count_nonzero(self._table[:, Slot.BUSY]))

    def last_register(self, number: int) -> int:
        """A register as the last run left it. That run must have been the only one under way."""
        return ctypes.c_int64.from_address(int(self._table[0, Slot.REGISTERS]) + 8 * number).value

    def shrink(self) -> None:
        """Gives the system the workspace of each slot that no run is in."""
        if self.borrows:
            return
        for number in np.flatnonzero(self._table[:, Slot.INPUTS]):
            slot = self._table[number : number + 1]
            if not hooks.exchange(slot.ctypes.data, 1):
                try:
                    _unmap(slot, Slot.COPIES)
                finally:
                    hooks.exchange(slot.ctypes.data, 0)
