"""Writes the bytecode that finds memory for waves of launches, and runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from nxrt.bytecode import Job, Op, State
from nxrt.compiler.assemble.code import Code
from nxrt.compiler.assemble.memory import plan_workspace
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Argument, Closure, Launch, Nested, Wave
from nxrt.dtypes import Array
from nxrt.primitives.control import Iteration
from nxrt.program import Kernel

_LINE = 64
_STAGGER = 5 * _LINE
"""A gap between slots, so that equal offsets in them do not fall on the same cache sets."""


@dataclass
class Frame:
    """The registers with the addresses that a partition, or a body inside it, works on."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    depth: int = 0
    bases: dict[Buffer, int] = field(default_factory=dict)


class Assembler(Code):
    _alignment, _gap = _LINE, _STAGGER

    def __init__(self) -> None:
        super().__init__()
        self.kernels: dict[int, Kernel] = {}
        self.weights: dict[int, Array] = {}
        self.errors: list[tuple[str, ...]] = []
        self.frame = Frame((), ())
        self._wave_number = 0

    def put(self, register: int, value: Argument) -> None:
        """Emit the code that sets `register` to a kernel's argument."""
        if isinstance(value, Address):
            offset = self.dim(value.offset * value.buffer.dtype.itemsize)
            self.emit(Op.ADD, self.base(value.buffer), offset, into=register)
        elif isinstance(value, Closure):
            head = self.table((0, *value.arguments))
            self.kernels[head] = value.kernel
            self.emit(Op.REGISTER, head, into=register)
        elif isinstance(value, tuple):
            self.emit(Op.REGISTER, self.table(value), into=register)
        else:
            self.set(register, value)

    def table(self, values: Sequence[Argument]) -> int:
        first = self.allocate(len(values))
        for register, value in enumerate(values, first):
            self.put(register, value)
        return first

    def base(self, buffer: Buffer) -> int:
        frame = self.frame
        if buffer.kind in ("input", "output"):
            return (frame.inputs if buffer.kind == "input" else frame.outputs)[buffer.position]
        if buffer.data is not None and buffer not in frame.bases:
            frame.bases[buffer] = self.allocate()
            self.weights[frame.bases[buffer]] = buffer.data
        return frame.bases[buffer]

    def workspace(self, waves: Sequence[Wave]) -> None:
        offsets, end = {}, self.dim(0)
        for slot in plan_workspace(waves):
            offsets[slot] = end
            size = self.reduced(Op.MAX, map(self.dim, slot.byte_sizes))
            end = self.computed(Op.ADD, end, self.rounded_up(size, self._alignment, self._gap))
        for slot, offset in offsets.items():
            area = self.computed(Op.WORKSPACE, end, self.frame.depth)
            start = self.computed(Op.ADD, area, offset)
            self.frame.bases.update(dict.fromkeys(slot.buffers, start))

    def run(self, waves: Sequence[Wave]) -> None:
        """Emit `waves`. In a profile, a body's time counts towards the outermost wave around it."""
        self.workspace(waves)
        for number, wave in enumerate(waves):
            if self.frame.depth == 0:
                self._wave_number = number
            self._launch([launch for launch in wave if launch.nested is None])
            for launch in wave:
                if launch.measures is not None:
                    size, address = launch.measures
                    self.read_size(size, self.table([address]))
                if launch.nested is not None:
                    self._control(launch, launch.nested)

    def _launch(self, wave: Wave) -> None:
        if not wave:
            return
        head = self.allocate(1 + Job.WORDS * len(wave))
        self.set(head, len(wave))
        for position, launch in enumerate(wave):
            job = head + 1 + Job.WORDS * position
            self.kernels[job + Job.FUNCTION] = launch.closure.kernel
            self._describe(job, launch)
            self._put_items(job + Job.ITEMS, launch)
        self.emit(Op.LAUNCH, head, self._wave_number)

    def _describe(self, job: int, launch: Launch) -> None:
        self.emit(Op.REGISTER, self.table(launch.closure.arguments), into=job + Job.FRAME)
        self.set(job + Job.CYCLES, launch.cycles)
        self.set(job + Job.NUMBER, self._failures(*launch.errors))

    def _put_items(self, register: int, launch: Launch) -> None:
        """A copy from an input to an output gets 0 items in a run where the two alias."""
        if launch.copied_input is None:
            self.set(register, launch.items)
        else:
            source, target = launch.copied_input
            same = self.computed(Op.EQUAL, self.frame.inputs[source], self.frame.outputs[target])
            self.emit(Op.SELECT, same, self.dim(0), self.dim(launch.items), into=register)

    def _failures(self, *messages: str) -> int:
        self.errors.append(messages)
        return len(self.errors) - 1

    def _check(self, condition: int, message: str) -> None:
        self.emit(Op.CHECK, condition, self._failures(message), 1)

    def _control(self, launch: Launch, nested: Nested) -> None:
        first, count = self.table(launch.closure.arguments), len(nested.control.results)
        operands = range(first, first + len(launch.closure.arguments))
        results, inputs = operands[:count], operands[count:]
        if nested.control.iteration is not None:
            self._loop(nested, nested.control.iteration, inputs, results)
            return
        holds = self.computed(Op.BYTE, inputs[0])
        for which, taken in enumerate((holds, self.computed(Op.EQUAL, holds, self.dim(0)))):
            with self.only_if(taken):
                self._body(nested, which, inputs, results)

    def _body(
        self, nested: Nested, which: int, inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        for condition, message in nested.control.bodies[which].checks:
            self._check(self.dim(condition), message)
        outer, self.frame = self.frame, Frame(inputs, outputs, self.frame.depth + 1)
        self.run(nested.plans[which])
        self.frame = outer

    def _loop(
        self, nested: Nested, loop: Iteration, inputs: Sequence[int], results: Sequence[int]
    ) -> None:
        """Double-buffers the loop-carried values, so that the last trip writes the results."""
        count, end = loop.states, len(results) - loop.states
        finals, spares, odd = results[:count], results[end:], self.dim(loop.trips % 2)
        current = [self.variable(address) for address in inputs[:count]]
        starts = (self.computed(Op.SELECT, odd, *pair) for pair in zip(finals, spares, strict=True))
        outputs = [self.variable(address) for address in (*starts, *results[count:end])]
        [body] = nested.control.bodies
        sizes = [self.dim(x.size * x.dtype.itemsize) for x in body.outputs]
        with self.repeat(loop.counter, loop.trips, current[0] if loop.is_conditional else None):
            self.emit(Op.POLL)
            self._body(nested, 0, [*current, *inputs[count:]], outputs)
            for state, written, final, spare in zip(current, outputs, finals, spares, strict=False):
                self.move(state, written)
                is_final = self.computed(Op.EQUAL, written, final)
                self.emit(Op.SELECT, is_final, spare, final, into=written)
            for stack, size in zip(outputs[count:], sizes[count:], strict=True):
                self.emit(Op.ADD, stack, size, into=stack)
        for final, state, size in zip(finals, current, sizes, strict=False):
            is_there = self.computed(Op.EQUAL, final, state)
            with self.only_if(self.computed(Op.EQUAL, is_there, self.dim(0))):
                self.call(State.memmove, final, state, size)
