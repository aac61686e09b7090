"""A debug mode in which a kernel's out-of-bounds access is a segmentation fault.

Each buffer (workspace, weight, input or output) lies between two inaccessible pages, flush against
one of them. Uninitialized memory reads as NaN or -1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nxrt.bytecode import Op, State
from nxrt.compiler.assemble.assembler import Assembler
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Launch, Wave
from nxrt.shape.measured import largest
from nxrt.system.native import NO_ACCESS, PAGE_BYTES, READ_WRITE

_POISON = 0xFF


def _buffers_of(waves: Sequence[Wave]) -> Iterator[Buffer]:
    return (address.buffer for wave in waves for launch in wave for address in launch.addresses)


class GuardingAssembler(Assembler):
    def __init__(self, side: str) -> None:
        super().__init__()
        self._side = side
        self._moved: dict[object, int] = {}

    def _identity(self, buffer: Buffer) -> object:
        """Several `Buffer` objects may refer to the same input or output."""
        if buffer.kind in ("input", "output"):
            return buffer.kind, buffer.position, self.frame.depth
        return buffer

    def _bytes(self, buffer: Buffer) -> int:
        size = largest(buffer.size) * buffer.dtype.itemsize
        return self.dim(size if buffer.data is None else buffer.data.nbytes)

    def _own_buffers(self, waves: Sequence[Wave]) -> list[Buffer]:
        """A body's inputs and outputs are buffers of the graph around it."""
        kinds = ("workspace", "weight") + ("input", "output") * (self.frame.depth == 0)
        return list({self._identity(x): x for x in _buffers_of(waves) if x.kind in kinds}.values())

    def base(self, buffer: Buffer) -> int:
        return self._moved.get(self._identity(buffer)) or super().base(buffer)

    def _put_items(self, register: int, launch: Launch) -> None:
        """Inputs and outputs never alias here, so no copy is skipped."""
        self.set(register, launch.items)

    def workspace(self, waves: Sequence[Wave]) -> None:
        page, spans = self.dim(PAGE_BYTES), []
        end = page
        for buffer in self._own_buffers(waves):
            room = self.rounded_up(self._bytes(buffer), PAGE_BYTES)
            spans.append((buffer, end, room))
            end = self.computed(Op.ADD, self.computed(Op.ADD, end, room), page)
        area = self.computed(Op.WORKSPACE, end, self.frame.depth)
        self.call(State.mprotect, area, end, self.dim(NO_ACCESS))
        for buffer, offset, room in spans:
            self._place(buffer, self.computed(Op.ADD, area, offset), room)

    def _place(self, buffer: Buffer, start: int, room: int) -> None:
        self.call(State.mprotect, start, room, self.dim(READ_WRITE))
        self.call(State.memset, start, self.dim(_POISON), room)
        size = self._bytes(buffer)
        if self._side == "after":
            slack = self.computed(Op.ADD, room, self.computed(Op.MULTIPLY, size, self.dim(-1)))
            start = self.computed(Op.ADD, start, slack)
        if buffer.kind in ("input", "weight"):
            self.call(State.memmove, start, super().base(buffer), size)
        self._moved[self._identity(buffer)] = start

    def run(self, waves: Sequence[Wave]) -> None:
        super().run(waves)
        for buffer in self._own_buffers(waves):
            if buffer.kind == "output":
                real = super().base(buffer)
                self.call(State.memmove, real, self.base(buffer), self._bytes(buffer))
