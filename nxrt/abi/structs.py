"""The structs that we hand to ORT, most of them vtables."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from nxrt.abi import guard
from nxrt.abi.api import C_TYPES
from nxrt.abi.generated import API_VERSION, STRUCTS


class Struct:
    """A zeroed struct of ORT's that owns the callbacks and strings that it points to."""

    def __init__(self, name: str, **values: int) -> None:
        self._signatures = STRUCTS[name]
        self._memory = _layout(name)(API_VERSION)  # the first member of each is its version
        self._owned: list[object] = []
        self.address = ctypes.addressof(self._memory)
        for member, value in values.items():
            self.set(member, value)

    def set(self, member: str, value: int) -> None:
        """Stores a number, or the address of a native function."""
        if member not in self._signatures:
            raise KeyError(member)
        setattr(self._memory, member, value)

    def implement(self, member: str, function: Callable[..., object], **traits: bool) -> None:
        """Points a member to a guarded Python function. `traits` go to `guard.guarded`."""
        self._install(member, guard.guarded(self._signatures[member], function, **traits))

    def answer(self, member: str, value: int | str) -> None:
        """Implements a getter that always gives `value`."""
        if isinstance(value, str):
            text = ctypes.create_string_buffer(value.encode())
            self._owned.append(text)
            value = ctypes.addressof(text)
        self._install(member, guard.constant(self._signatures[member], value))

    def _install(self, member: str, callback: guard.Callback) -> None:
        self._owned.append(callback)
        self.set(member, callback.address)


@functools.cache
def _layout(name: str) -> Any:
    fields = [
        (member, C_TYPES.get(signature, ctypes.c_void_p))
        for member, signature in STRUCTS[name].items()
    ]
    # A newer ORT that reads a newer slot without checking our version finds NULL.
    fields.append(("newer_slots", ctypes.c_void_p * 32))
    return type(name, (ctypes.Structure,), {"_fields_": fields})
