"""Tracks the structs that ORT creates and releases, and keeps ORT out of Python at exit."""

from __future__ import annotations

import atexit
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from nxrt.abi.structs import Struct, callback_for

Item = TypeVar("Item")

created: Counter[str] = Counter()
released: Counter[str] = Counter()
"""By the name of the struct. The two are equal once ORT has let go of everything."""


def implement_release(
    struct: Struct, member: str, function: Callable[..., object], no_op: int
) -> None:
    """Installs a release callback. At exit it becomes a no-op, as Python may be gone."""
    struct.implement(member, function, must_finish=True)
    atexit.register(struct.set, member, no_op)


class Shared:
    """A struct without state, which ORT may take any number of times. It is never freed."""

    def __init__(self, name: str) -> None:
        self._name, self.struct = name, Struct(name)

    def lend(self) -> int:
        created[self._name] += 1
        return self.struct.address

    def take_back(self, this: int) -> None:
        released[self._name] += 1


class Loans(Generic[Item]):
    """One struct for each Python object. They share callbacks, so a release can free one."""

    def __init__(
        self,
        name: str,
        no_op: int,
        destroy: Callable[[Item], None],
        **members: Callable[..., object],
    ) -> None:
        """Each of `members` takes the item, and then the arguments that follow `this`."""
        self._name, self._destroy = name, destroy
        self._live: dict[int, tuple[Struct, Item]] = {}
        self._callbacks = {
            member: callback_for(
                name, member, self._with_item(function), must_finish=member == "GetHandle"
            )
            for member, function in members.items()
        }
        self._callbacks["Release"] = callback_for(name, "Release", self._release, must_finish=True)
        self._slots = {member: callback.address for member, callback in self._callbacks.items()}
        atexit.register(self._disarm, no_op)

    def lend(self, item: Item) -> int:
        struct = Struct(self._name, **self._slots)
        self._live[struct.address] = struct, item
        created[self._name] += 1
        return struct.address

    def _with_item(self, function: Callable[..., object]) -> Callable[..., object]:
        return lambda this, *arguments: function(self._live[this][1], *arguments)

    def _release(self, this: int) -> None:
        released[self._name] += 1
        if loan := self._live.pop(this, None):
            self._destroy(loan[1])

    def _disarm(self, no_op: int) -> None:
        self._slots["Release"] = no_op
        for struct, _ in list(self._live.values()):
            struct.set("Release", no_op)
