"""The structs that we hand to ORT, most of them vtables."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from nxrt.abi import guard
from nxrt.abi.api import C_TYPES
from nxrt.abi.generated import API_VERSION, STRUCTS

BYTES = 512
"""Room to spare: a newer ORT that reads a newer slot without checking our version finds NULL."""


def callback_for(
    struct: str, member: str, function: Callable[..., object], **traits: bool
) -> guard.Callback:
    """A guarded Python function with the signature of a member. `traits` go to `guard.guarded`."""
    return guard.guarded(STRUCTS[struct][member][1], function, **traits)


class Struct:
    """A zeroed struct of ORT's that owns the callbacks and strings that it points to."""

    def __init__(self, name: str, **values: int) -> None:
        self._name, self._memory = name, ctypes.create_string_buffer(BYTES)
        self._owned: list[object] = []
        self.pinned: set[str] = set()
        """The members that `set` leaves as they are."""
        self.address = ctypes.addressof(self._memory)
        self.set_version(API_VERSION)
        for member, value in values.items():
            self.set(member, value)

    def set_version(self, version: int) -> None:
        """The first member of each struct tells ORT which of the others it may read."""
        ctypes.c_uint32.from_buffer(self._memory).value = version

    def set(self, member: str, value: int) -> None:
        """Stores a number, or the address of a native function."""
        offset, signature = STRUCTS[self._name][member]
        if member not in self.pinned:
            C_TYPES.get(signature, ctypes.c_void_p).from_buffer(self._memory, offset).value = value

    def implement(self, member: str, function: Callable[..., object], **traits: bool) -> None:
        self._install(member, callback_for(self._name, member, function, **traits))

    def answer(self, member: str, value: int | str) -> None:
        """Implements a getter that always gives `value`."""
        if isinstance(value, str):
            text = ctypes.create_string_buffer(value.encode())
            self._owned.append(text)
            value = ctypes.addressof(text)
        self._install(member, guard.constant(STRUCTS[self._name][member][1], value))

    def _install(self, member: str, callback: guard.Callback) -> None:
        self._owned.append(callback)
        self.set(member, callback.address)
