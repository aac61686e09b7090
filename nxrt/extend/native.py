"""Validates the structs that a plugin hands over, and releases its objects in order."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from nxrt.errors import NxrtError
from nxrt.extend.contract import STRUCTS, Code

_WORD = ctypes.sizeof(ctypes.c_size_t)


class PluginError(NxrtError):
    """A plugin failed, or broke the contract."""


def new(kind: str, /, **members: Any) -> Any:
    return STRUCTS[kind](ctypes.sizeof(STRUCTS[kind]), **members)


def pointers(structs: Sequence[Any]) -> Any:
    """An array of their addresses, with NULL for None. It does not keep them alive."""
    return (ctypes.c_void_p * len(structs))(*(x and ctypes.addressof(x) for x in structs))


def _size_at(address: int | None) -> int:
    return ctypes.c_size_t.from_address(address).value if address else 0


def read(kind: str, address: int | None) -> Any:
    """The struct at `address`, once its `struct_size` and its function pointers are checked."""
    if not address:
        raise PluginError(f"its {kind} is NULL")
    if (size := _size_at(address)) < (needed := ctypes.sizeof(STRUCTS[kind])):
        raise PluginError(f"its {kind} is too short: struct_size is {size}, not {needed}")
    struct = STRUCTS[kind].from_address(address)
    for member, _ in struct._fields_:
        if callable(function := getattr(struct, member)) and not function:
            raise PluginError(f"its {kind} lacks the function {member}")
    return struct


def outcome(status: Any) -> tuple[Code, str]:
    """The code and the message of an `NxrtStatus`. A malformed one counts as an error."""
    try:
        message = read("NxrtStatus", ctypes.addressof(status)).message.decode(errors="replace")
    except PluginError as error:
        return Code.ERROR, str(error)
    if status.code not in list(Code):
        return Code.ERROR, f"unknown status code {status.code}: {message}".removesuffix(": ")
    return Code(status.code), message or "it gave no message"


def check(status: Any, function: str) -> None:
    code, message = outcome(status)
    if code != Code.OK:
        raise PluginError(f"{function} failed: {message}")


class Owned:
    """An object of the plugin's. It is released once, before the `parent` that it came from."""

    def __init__(self, kind: str, address: int | None, parent: object) -> None:
        self.address = address or 0
        # `release` comes first, so that even a struct that is refused can be released.
        if _size_at(address) >= 2 * _WORD and (
            release := STRUCTS[kind].from_address(address).release
        ):
            # Not at exit, when a daemon thread may still be running.
            self.release = weakref.finalize(self, _release, release, address, parent)
            self.release.atexit = False
        self._kind = kind

    @property
    def struct(self) -> Any:
        return read(self._kind, self.address)


def _release(function: Any, address: int | None, parent: object) -> None:
    function(address)
