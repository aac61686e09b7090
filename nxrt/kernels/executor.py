"""The native `Compute`: interprets a variant's bytecode, and runs its waves on ORT's threads.

It takes no GIL, except to report an event to Python.
"""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable
from enum import IntEnum
from types import ModuleType
from typing import Any

from numpy import int64

from nxrt import bytecode
from nxrt.bytecode import INSTRUCTION_WORDS, RUN_SLOTS
from nxrt.dtypes import DType
from nxrt.kernels.arithmetic import maximum, minimum
from nxrt.kernels.lanewise import lanewise
from nxrt.kernels.memory import load, scratch, store
from nxrt.kernels.native import (
    address_of,
    call,
    checked_add,
    checked_multiply,
    exchange,
    load_acquire,
    pointer_to,
    store_release,
)
from nxrt.kernels.values import Pointer, Value, Variable, branch, loop, when, where
from nxrt.target import Target

_TASK_CYCLES = 8000
"""The least work worth handing to another thread."""
_TASKS_PER_CORE = 32
_HUGE_PAGE = 2 << 20
_MAX_BYTES = 1 << 56


def _as_constants(table: type[IntEnum]) -> Any:
    """Numba reads a module's attributes as plain integers, but will not index by an enum's."""
    module = ModuleType(table.__name__)
    vars(module).update({member.name: member.value for member in table})
    return module


Event, Fed, Job = map(_as_constants, (bytecode.Event, bytecode.Fed, bytecode.Job))
Op, Slot, State = map(_as_constants, (bytecode.Op, bytecode.Slot, bytecode.State))
Variant = _as_constants(bytecode.Variant)


@lanewise
def _reserve(state: Pointer, area: Pointer, size: Value) -> Value:
    """The address of at least `size` bytes in a slot's area, or 0. Old contents may be lost."""

    def libc(name: int, *arguments: Value | int) -> Value:
        words = (x if isinstance(x, Value) else size.constant(x) for x in arguments)
        return call(load(state + name), *words)

    with when((size > load(area + 1)) | (load(area) == 0), likely=False):
        with when(load(area) != 0):
            libc(State.munmap, load(area), load(area + 1))
        # Untouched pages cost nothing, so leave room for sizes to grow.
        is_large = size > _HUGE_PAGE // 2
        wanted = where(size < _MAX_BYTES, size + (size >> 2), _MAX_BYTES)
        capacity = where(is_large, (wanted + _HUGE_PAGE) & -_HUGE_PAGE, _HUGE_PAGE // 2)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = libc(State.mmap, 0, capacity, access, flags, -1, 0)
        with when(is_large & (address != -1)):
            libc(State.madvise, address, capacity, mmap.MADV_HUGEPAGE)
        store(area, where(address == -1, 0, address))
        store(area + 1, where(address == -1, 0, capacity))
    return load(area)


@lanewise
def _nanoseconds(state: Pointer, moment: Pointer) -> Value:
    function = load(state + State.clock_gettime)
    call(function, function.constant(time.CLOCK_MONOTONIC), moment)
    return load(moment) * 1_000_000_000 + load(moment + 1)


@lanewise
def _element(data: Value, index: Value, width: Value) -> Value:
    result = Variable(index)
    for dtype in (DType.int8, DType.int16, DType.int32, DType.int64):
        with when(width == dtype.itemsize):
            result.value = load(pointer_to(data, dtype) + index).to(DType.int64)
    return result.value


def run_task(target: Target) -> Callable[..., int]:
    """What ORT's threads call, once for each task of a wave."""

    def function(wave: Any, task: int) -> int:
        job = wave + 1
        while task >= job[Job.TASKS]:
            task -= job[Job.TASKS]
            job += Job.WORDS
        items, tasks = job[Job.ITEMS], job[Job.TASKS]
        start, stop = items * task // tasks, items * (task + 1) // tasks
        error = call(job[Job.FUNCTION], job[Job.FRAME], start, stop)
        if error:
            store_release(job + Job.ERROR, error)
        return 0

    return function


def compute(target: Target) -> Callable[..., int]:
    def function(this: int, state: Any, context: int) -> int:
        report, found = state[State.REPORT], scratch(state, 2)
        slots, turn = pointer_to(state[State.SLOTS], int64), 0
        while exchange(slots + turn * Slot.WORDS, 1):
            turn = (turn + 1) % RUN_SLOTS
            if turn == 0:
                call(state[State.sched_yield])
        slot, status = slots + turn * Slot.WORDS, 0

        size = 8 * Fed.WORDS * state[State.INPUT_COUNT]
        inputs = pointer_to(_reserve(state, slot + Slot.INPUTS, size), int64)
        if not address_of(inputs):
            status = call(report, Event.OUT_OF_MEMORY, size, 0, 0)
        for position in range(state[State.INPUT_COUNT]):
            fed = inputs + position * Fed.WORDS
            if not status:
                status = call(state[State.KernelContext_GetInput], context, position, found)
            if not status:
                describe = state[State.GetTensorElementTypeAndShapeDataReference]
                status = call(describe, found[0], found + 1, fed + Fed.SHAPE, fed + Fed.RANK)
            if not status:
                status = call(state[State.GetTensorData], found[0], fed + Fed.DATA)

        following, event, done = load_acquire(state + State.FIRST_VARIANT), Event.NO_VARIANT, False
        while not (status or done):
            if not following:
                status = call(report, event, inputs, 0, 0)
                following, event = load_acquire(state + State.FIRST_VARIANT), Event.STILL_NO_VARIANT
                continue
            variant = pointer_to(following, int64)
            following, count = load_acquire(variant + Variant.NEXT), variant[Variant.REGISTER_COUNT]
            registers = pointer_to(_reserve(state, slot + Slot.REGISTERS, 8 * count), int64)
            if not address_of(registers):
                status = call(report, Event.OUT_OF_MEMORY, 8 * count, 0, 0)
                break
            initial, code = (
                pointer_to(variant[Variant.REGISTERS], int64),
                pointer_to(variant[Variant.CODE], int64),
            )
            for register in range(count):
                registers[register] = initial[register]

            while not status:
                op, destination, a, b, c = code[0], code[1], code[2], code[3], code[4]
                code += INSTRUCTION_WORDS
                result, overflowed = 0, False
                if op == Op.ADD:
                    result, overflowed = checked_add(registers[a], registers[b])
                elif op == Op.MULTIPLY:
                    result, overflowed = checked_multiply(registers[a], registers[b])
                elif op == Op.FLOOR_DIVIDE:
                    result = registers[a] // registers[b]
                elif op == Op.MIN:
                    result = min(registers[a], registers[b])
                elif op == Op.MAX:
                    result = max(registers[a], registers[b])
                elif op == Op.LESS:
                    result = int(registers[a] < registers[b])
                elif op == Op.EQUAL:
                    result = int(registers[a] == registers[b])
                elif op == Op.SELECT:
                    result = registers[b] if registers[a] else registers[c]
                elif op == Op.RANK:
                    result = inputs[a * Fed.WORDS + Fed.RANK]
                elif op == Op.SIZE:
                    result = pointer_to(inputs[a * Fed.WORDS + Fed.SHAPE], int64)[b]
                elif op == Op.ELEMENT:
                    result = _element(inputs[a * Fed.WORDS + Fed.DATA], b, c)
                elif op == Op.INPUT:
                    result = inputs[a * Fed.WORDS + Fed.DATA]
                elif op == Op.REGISTER:
                    result = address_of(registers + a)
                elif op == Op.GUARD:
                    if not registers[a]:
                        break
                elif op == Op.WORKSPACE:
                    result = _reserve(state, slot + Slot.WORKSPACE, registers[a])
                    if not result:
                        status = call(report, Event.OUT_OF_MEMORY, registers[a], 0, 0)
                elif op == Op.OUTPUT:
                    status = call(
                        state[State.KernelContext_GetOutput], context, a, registers + b, c, found
                    )
                    if not status:
                        status = call(state[State.GetTensorMutableData], found[0], found)
                    result = found[0]
                elif op == Op.LAUNCH:
                    timings = pointer_to(variant[Variant.TIMINGS], int64)
                    if address_of(timings):
                        timings[b] -= _nanoseconds(state, found)
                    status = _launch(state, context, variant, registers + a)
                    if address_of(timings):
                        timings[b] += _nanoseconds(state, found)
                else:
                    done = True
                    break
                registers[destination] = result
                if overflowed:
                    status = call(report, Event.OVERFLOW, 0, 0, 0)
        store_release(slot + Slot.BUSY, 0)
        return status

    return function


@lanewise
def _launch(state: Pointer, context: Value, variant: Pointer, wave: Pointer) -> Value:
    """Cut each job of a wave into tasks, run them all, and give ORT's status."""
    zero, cores = context.constant(0), load(state + State.CORES)
    total, shares, status = Variable(zero), Variable(zero), Variable(zero)
    with loop(0, load(wave)) as position:
        job = wave + 1 + position * Job.WORDS
        items = load(job + Job.ITEMS)
        work, overflowed = checked_multiply(items, load(job + Job.CYCLES))
        tasks = minimum(where(overflowed, items, work // _TASK_CYCLES), cores * _TASKS_PER_CORE)
        shares.value += minimum(tasks, items)
        tasks = minimum(
            where(tasks > cores, tasks - tasks % cores, maximum(tasks, zero + 1)), items
        )
        store(job + Job.TASKS, tasks)
        total.value += tasks
    run = load(state + State.RUN_TASK)
    with branch(shares.value > 1) as (threaded, alone):
        with threaded:
            parallel_for = load(state + State.KernelContext_ParallelFor)
            status.value = call(parallel_for, context, run, total.value, zero, wave)
        with alone, loop(0, total.value) as task:
            call(run, wave, task)
    with loop(0, load(wave)) as position:
        job = wave + 1 + position * Job.WORDS
        with when((load(job + Job.ERROR) != 0) & (status.value == 0), likely=False):
            details = variant, load(job + Job.NUMBER), load(job + Job.ERROR)
            status.value = call(load(state + State.REPORT), zero + Event.KERNEL_FAILED, *details)
    return status.value
