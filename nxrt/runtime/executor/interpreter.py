"""The bytecode interpreter: a fetch-and-dispatch loop, with one handler for each `Op`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from nxrt.bytecode import INSTRUCTION_WORDS, Event, Fed, Op, Slot, State, Variant
from nxrt.dtypes import DType
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.native import (
    address_of,
    checked_add,
    checked_multiply,
    load_acquire,
    pointer_to,
    switch,
)
from nxrt.kernels.dsl.values import (
    Pointer,
    Value,
    Variable,
    branch,
    loop,
    repeat_while,
    when,
    where,
)
from nxrt.runtime.executor import waves
from nxrt.runtime.executor.run import Run, words_at

_RUNNING, _REJECTED, _ENDED = -1, 0, 1
_INSTRUCTION_BYTES = 8 * INSTRUCTION_WORDS

Handler = Callable[[Value, Value, Value], Value | None]
"""Takes an instruction's operands, and gives its result if it has one."""


def _bits(number: Value) -> Value:
    return number.to(DType.float64).bits(DType.int64)


def _truncated(number: Value) -> Value:
    return where(abs(number) < 2.0**63, number.to(DType.int64), -(2**63))


class Interpreter:
    """Runs one variant's bytecode, on this run's own copy of the registers."""

    def __init__(self, run: Run, inputs: Pointer, variant: Pointer) -> None:
        self._run, self._inputs, self._variant = run, inputs, variant
        self._next = Variable(load(variant + Variant.CODE))
        self._outcome = Variable(run.word(_RUNNING))
        count, initial = load(variant + Variant.REGISTER_COUNT), load(variant + Variant.REGISTERS)
        self._registers = words_at(run.reserve(Slot.REGISTERS, count * 8))
        with when(run.is_ok, likely=True), loop(0, count) as register:
            store(self._registers + register, load(words_at(initial) + register))

    def interpret(self) -> Value:
        """Gives 1 if the code ran to its end, and 0 if a guard rejected the inputs."""
        with repeat_while(lambda: self._run.is_ok & (self._outcome.value == _RUNNING)):
            words = words_at(self._next.value)
            op, destination, *operands = (load(words + i) for i in range(INSTRUCTION_WORDS))
            self._next.value += _INSTRUCTION_BYTES

            def execute(handler: Handler) -> None:
                if (result := handler(*operands)) is not None:
                    store(self._registers + destination, result.to(DType.int64))

            handlers = self._handlers()
            switch(op, {each: functools.partial(execute, handlers[each]) for each in handlers})
        return self._outcome.value

    def _handlers(self) -> dict[Op, Handler]:
        run, registers, read, real = self._run, self._registers, self._read, self._real
        return {
            Op.ADD: lambda a, b, _: self._checked(*checked_add(read(a), read(b))),
            Op.MULTIPLY: lambda a, b, _: self._checked(*checked_multiply(read(a), read(b))),
            Op.FLOOR_DIVIDE: lambda a, b, _: self._floor_divide(read(a), read(b)),
            Op.MIN: lambda a, b, _: where(read(a) < read(b), read(a), read(b)),
            Op.MAX: lambda a, b, _: where(read(a) < read(b), read(b), read(a)),
            Op.LESS: lambda a, b, _: read(a) < read(b),
            Op.EQUAL: lambda a, b, _: read(a) == read(b),
            Op.SELECT: lambda a, b, c: where(read(a) != 0, read(b), read(c)),
            Op.RANK: lambda a, *_: self._fed(a, Fed.RANK),
            Op.SIZE: lambda a, b, _: load(words_at(self._fed(a, Fed.SHAPE)) + b),
            Op.ELEMENT: self._element,
            Op.INPUT: lambda a, *_: self._fed(a, Fed.DATA),
            Op.REGISTER: lambda a, *_: address_of(registers + a),
            Op.BYTE: lambda a, *_: load(pointer_to(read(a), DType.uint8)),
            Op.CALL: lambda a, b, _: run.call(a, read(b), read(b + 1), read(b + 2)),
            Op.JUMP_UNLESS: lambda a, b, _: self._jump_unless(read(a), b),
            Op.CHECK: lambda a, b, c: self._check(read(a), b, c),
            Op.GUARD: lambda a, *_: self._stop(read(a) == 0, _REJECTED),
            Op.WORKSPACE: lambda a, b, _: run.reserve_bulk(b * 2 + Slot.WORKSPACE, read(a)),
            Op.OUTPUT: lambda a, b, c: run.allocate_output(a, registers + b, c),
            Op.STRINGS: lambda a, b, c: run.write_strings(a, registers + b, c),
            Op.DETACH: lambda a, b, _: run.detach(self._inputs, registers + a, b),
            Op.LAUNCH: lambda a, b, _: self._launch(registers + a, b),
            Op.POLL: lambda *_: run.poll(),
            Op.END: lambda *_: self._stop(run.is_ok, _ENDED),
            Op.FLOAT_ADD: lambda a, b, _: _bits(real(a) + real(b)),
            Op.FLOAT_MULTIPLY: lambda a, b, _: _bits(real(a) * real(b)),
            Op.FLOAT_DIVIDE: lambda a, b, _: _bits(real(a) / real(b)),
            Op.FLOAT_LESS: lambda a, b, _: real(a) < real(b),
            Op.FLOAT_ROUND: lambda a, *_: _bits(real(a).to(DType.float32)),
            Op.FLOAT_WIDEN: lambda a, *_: _bits(read(a).to(DType.int32).bits(DType.float32)),
            Op.TO_FLOAT: lambda a, *_: _bits(read(a)),
            Op.TO_INTEGER: lambda a, *_: _truncated(real(a)),
        }

    def _read(self, register: Value) -> Value:
        return load(self._registers + register)

    def _real(self, register: Value) -> Value:
        return self._read(register).bits(DType.float64)

    def _fed(self, position: Value, word: Fed) -> Value:
        return load(self._inputs + position * Fed.WORDS + word)

    def _checked(self, result: Value, overflowed: Value) -> Value:
        with when(overflowed, likely=False):
            self._run.report(Event.OVERFLOW, self._inputs)
        return result

    def _floor_divide(self, a: Value, b: Value) -> Value:
        """As Python's `//`, but 0 where `b` is. The machine's division traps on 0 and on -1."""
        result = Variable(b)
        with when(b == -1, likely=False):
            result.value = self._checked(*checked_multiply(a, b))
        with when((b != 0) & (b != -1), likely=True):
            rounded_up = (a % b != 0) & ((a ^ b) < 0)
            result.value = a // b - rounded_up.to(DType.int64)
        return result.value

    def _element(self, position: Value, index: Value, width: Value) -> Value:
        address = self._run.on_host(self._fed(position, Fed.DATA) + index * width, width)
        result = Variable(index)
        for dtype in (DType.int8, DType.int16, DType.int32, DType.int64):
            with when(width == dtype.itemsize):
                result.value = load(pointer_to(address, dtype)).to(DType.int64)
        return result.value

    def _jump_unless(self, condition: Value, instruction: Value) -> None:
        with when(condition == 0):
            self._next.value = load(self._variant + Variant.CODE) + instruction * _INSTRUCTION_BYTES

    def _check(self, condition: Value, launch: Value, error: Value) -> None:
        with when(condition == 0, likely=False):
            self._run.report(Event.KERNEL_FAILED, self._variant, launch, error)

    def _stop(self, condition: Value, outcome: int) -> None:
        with when(condition):
            self._outcome.value = self._run.word(outcome)

    def _launch(self, wave: Pointer, number: Value) -> None:
        timings = load(self._variant + Variant.TIMINGS)
        total = words_at(timings) + number
        with when(timings != 0, likely=False):
            store(total, load(total) - self._run.nanoseconds())
        self._run.poll()
        with when(self._run.is_ok, likely=True):
            self._start(wave)
        with when(timings != 0, likely=False):
            # Never 0, which means that it did not run: a wave can end within one tick of a clock.
            store(total, load(total) + self._run.nanoseconds() + 1)

    def _start(self, wave: Pointer) -> None:
        waves.launch(self._run, self._variant, wave)


def run_variants(run: Run, interpreter: type[Interpreter]) -> Value:
    """Runs the first variant whose guards hold. If there is none, Python compiles another."""
    inputs, first = run.read_inputs(), run.state + State.FIRST_VARIANT
    following = Variable(load_acquire(first))
    event, ended = Variable(run.word(Event.NO_VARIANT)), Variable(run.word(0))
    with (
        repeat_while(lambda: run.is_ok & (ended.value == 0)),
        branch(following.value != 0, likely=True) as (try_variant, ask),
    ):
        with try_variant:
            variant = words_at(following.value)
            following.value = load_acquire(variant + Variant.NEXT)
            ended.value = interpreter(run, inputs, variant).interpret()
        with ask:
            run.report(event.value, inputs)
            following.value = load_acquire(first)
            event.value = run.word(Event.STILL_NO_VARIANT)
    return run.finish()
