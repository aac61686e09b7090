"""Keeps freed device memory for the next request, since the driver's allocator is slow."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

_SMALLEST = 512
_CLASS_BITS = 3
"""Sizes round up to one of eight classes between two powers of two."""


def _size_class(size: int) -> int:
    step = max(1 << max(size.bit_length() - 1 - _CLASS_BITS, 0), _SMALLEST)
    return -(-size // step) * step


class Cache(Protocol):
    def release(self) -> None:
        """Returns its idle memory to the driver."""


class Pool:
    """It takes no lock, because a collection may free a tensor in the middle of any call here."""

    def __init__(self, obtain: Callable[[int], int], give_back: Callable[[int], None]) -> None:
        """`obtain` gives 0 if there is no room."""
        self._obtain, self.give_back = obtain, give_back
        self._idle: dict[int, list[int]] = defaultdict(list)
        self.in_use: dict[int, int | None] = {}
        """The size class of each block that is handed out, or None if it is not to be pooled."""
        self.caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
        """Whatever else keeps idle memory of this GPU: the workspaces of sessions."""

    def allocate(self, size: int) -> int:
        """The address of a block, or 0 if there is no room."""
        size = _size_class(size)
        try:
            address = self._idle[size].pop()
        except IndexError:
            address = self.reserve(size)
        if address:
            self.in_use[address] = size
        return address

    def reserve(self, size: int) -> int:
        """As `allocate`, for a long-lived block, which is neither rounded up nor pooled."""
        if not 0 < size < 2**63:
            return 0
        if not (address := self._obtain(size)):
            self.make_room()
            address = self._obtain(size)
        if address:
            self.in_use[address] = None
        return address

    def free(self, address: int) -> None:
        if address in self.in_use:
            if (size := self.in_use.pop(address)) is None:
                self.give_back(address)
            else:
                self._idle[size].append(address)

    def trim(self) -> None:
        """Returns idle blocks to the driver."""
        for blocks in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    self.give_back(blocks.pop())

    def make_room(self) -> None:
        self.trim()
        for reference in self.caches.valuerefs():
            if cache := reference():
                cache.release()
