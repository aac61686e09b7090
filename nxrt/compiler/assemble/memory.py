"""Workspace planning: buffers whose live ranges do not overlap share a slot.

    for each buffer, in order of first use:
        free the slots whose buffers were last used in an earlier wave
        take a free slot, or else add one

Typical sizes only guide the choice. Each run computes the slots' sizes, so any size is safe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Wave
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.measured import largest

_CANDIDATES = 32
"""How many of the most recently freed slots to consider, which keeps planning linear."""


@dataclass(eq=False)
class Slot:
    """A range of the workspace, as large as the largest buffer that is assigned to it."""

    buffers: list[Buffer] = field(default_factory=list)
    typical_bytes: int = 0

    @property
    def byte_sizes(self) -> list[Dim]:
        return list(dict.fromkeys(largest(b.size) * b.dtype.itemsize for b in self.buffers))


def _choose(free: list[Slot], needed: int) -> Slot:
    """The last freed (so cached) slot within 2x of the best fit. If none fits, the largest."""
    recent = free[: -_CANDIDATES - 1 : -1]
    fitting = [slot for slot in recent if slot.typical_bytes >= needed]
    if fitting:
        snuggest = min(slot.typical_bytes for slot in fitting)
        return next(slot for slot in fitting if slot.typical_bytes <= 2 * snuggest)
    return max(recent, key=lambda slot: slot.typical_bytes)


def plan_workspace(waves: Sequence[Wave]) -> list[Slot]:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, wave in enumerate(waves):
        for address in (address for launch in wave for address in launch.addresses):
            if address.buffer.kind == "workspace":
                first.setdefault(address.buffer, time)
                last[address.buffer] = time
    slots: list[Slot] = []
    free: list[Slot] = []
    returning: dict[int, list[Slot]] = defaultdict(list)
    now = 0
    for buffer, time in first.items():
        for passed in range(now, time):
            free += returning.pop(passed, [])
        now = time
        needed = dim.typical(buffer.size) * buffer.dtype.itemsize
        if free:
            slot = _choose(free, needed)
            del free[next(i for i in reversed(range(len(free))) if free[i] is slot)]
        else:
            slots.append(slot := Slot())
        slot.buffers.append(buffer)
        slot.typical_bytes = max(slot.typical_bytes, needed)
        returning[last[buffer]].append(slot)
    return slots
