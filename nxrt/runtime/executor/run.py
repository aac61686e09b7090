"""One call of `Compute`: its status, its memory, and its calls to ORT, libc and Python."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.bytecode import RUN_SLOTS, STRINGS_DEPTH, Event, Extent, Fed, Slot, State, Watch
from nxrt.dtypes import DType
from nxrt.kernels.dsl.memory import load, on_stack, store
from nxrt.kernels.dsl.native import call, exchange, load_acquire, pointer_to, store_release
from nxrt.kernels.dsl.values import (
    Pointer,
    Value,
    Variable,
    branch,
    current_target,
    loop,
    repeat_while,
    when,
    where,
)
from nxrt.system.native import (
    HUGE_PAGE_BYTES,
    READ_WRITE,
)

_LINE = 64
_HUGE_PAGE = HUGE_PAGE_BYTES
_MAX_BYTES = 1 << 56
_CONTEXT_WORDS = 14
"""How much of a kernel context is searched for the terminate flag."""

Word = Value | Pointer | int


def words_at(address: Value) -> Pointer:
    return pointer_to(address, DType.int64)


class Run:
    """Owns one `Slot` of memory until `finish`. The first error is kept, and skips later calls."""

    def __init__(self, state: Pointer, context: Value) -> None:
        self.state, self.context = state, context
        self._status = Variable(self.word(0))
        self._found = on_stack(state, 2)
        self._slot = self._take_slot()
        self._terminate = self._find_terminate_flag()
        self._allocator = Variable(self.word(0))
        with when((info := load(state + State.MEMORY_INFO)) != 0, likely=False):
            self.attempt(State.KernelContext_GetAllocator, context, info, self._found)
            self._allocator.value = where(self.is_ok, load(self._found), 0)

    def word(self, number: int) -> Value:
        return self.context.constant(number)

    @property
    def is_ok(self) -> Value:
        return self._status.value == 0

    def call(self, function: State | Value, *arguments: Word) -> Value:
        words = (self.word(x) if isinstance(x, int) else x for x in arguments)
        return call(load(self.state + function), *words)

    def attempt(self, function: State, *arguments: Word) -> None:
        """Call a function that gives an `OrtStatus`, unless the run has failed already."""
        with when(self.is_ok, likely=True):
            self._status.value = self.call(function, *arguments)

    def report(self, event: Event | Value, a: Word = 0, b: Word = 0, c: Word = 0) -> None:
        self.attempt(State.REPORT, event, a, b, c)

    def poll(self) -> None:
        with when(self._terminate != 0, likely=True):
            is_set = load(pointer_to(self._terminate, DType.uint8)).to(DType.int64) != 0
            with when(is_set, likely=False):
                self.report(Event.TERMINATED)

    def _find_terminate_flag(self) -> Value:
        """The address of `RunOptions.terminate`, or 0. `runtime/hooks.py` explains the method."""
        watch, context = words_at(load(self.state + State.WATCH)), words_at(self.context)
        index = Variable(load_acquire(watch + Watch.CONTEXT_WORD))
        with when(index.value == 0, likely=False):
            latest = load_acquire(watch + Watch.LATEST_FLAG)
            with loop(1, self.word(_CONTEXT_WORDS)) as word:
                is_flag = (latest != 0) & (load(context + word) == latest)
                with when(is_flag & (index.value == 0)):
                    index.value = word
                    store_release(watch + Watch.CONTEXT_WORD, word)
        return where(index.value == 0, 0, load(context + index.value))

    def finish(self) -> Value:
        with when(self._allocator.value != 0, likely=False):
            with loop(0, self.word(STRINGS_DEPTH + 2)) as number:
                self._give_back(self._slot + Slot.COPIES + 2 * number)
            self.call(State.ReleaseAllocator, self._allocator.value)
        store_release(self._slot + Slot.BUSY, self.word(0))
        return self._status.value

    def _take_slot(self) -> Pointer:
        slots, turn = words_at(load(self.state + State.SLOTS)), Variable(self.word(0))
        with repeat_while(lambda: exchange(slots + turn.value * Slot.WORDS, self.word(1)) != 0):
            turn.value = (turn.value + 1) % RUN_SLOTS
            with when(turn.value == 0):
                self.call(State.sched_yield)
        return slots + turn.value * Slot.WORDS

    def reserve(self, which: Slot, size: Value) -> Value:
        """The address of at least `size` bytes in an area of the slot. Old contents may be lost."""
        return self._reserve(which, size, self._map)

    def reserve_bulk(self, which: Slot | Value, size: Value) -> Value:
        """`reserve` for tensors, whose memory ORT lends if the session's options ask for that."""

        def obtain(area: Pointer, size: Value) -> None:
            with branch(self._allocator.value != 0) as (lent, mapped):
                with lent:
                    self._borrow(area, size)
                with mapped:
                    self._map(area, size)

        return self._reserve(which, size, obtain)

    def _reserve(
        self, which: Slot | Value, size: Value, obtain: Callable[[Pointer, Value], None]
    ) -> Value:
        area = self._slot + which
        with when((size > load(area + 1)) | (load(area) == 0), likely=False):
            obtain(area, size)
            with when(load(area) == 0):
                self.report(Event.OUT_OF_MEMORY, load(self._slot + Slot.INPUTS), size, which)
        return load(area)

    def _borrow(self, area: Pointer, size: Value) -> None:
        self._give_back(area)
        capacity = where(size < _LINE, _LINE, size)
        refusal = self.call(State.AllocatorAlloc, self._allocator.value, capacity, self._found)
        with branch(refusal == 0) as (granted, refused):
            with granted:
                store(area, load(self._found))
                store(area + 1, capacity)
            with refused:
                self.call(State.ReleaseStatus, refusal)

    def _give_back(self, area: Pointer) -> None:
        with when(load(area) != 0):
            self.call(State.AllocatorFree, self._allocator.value, load(area))
            store(area, self.word(0))
            store(area + 1, self.word(0))

    def _map(self, area: Pointer, size: Value) -> None:
        with when(load(area) != 0):
            self.call(State.munmap, load(area), load(area + 1))
        # Untouched pages cost nothing, so leave room for sizes to grow.
        is_large = size > _HUGE_PAGE // 2
        wanted = where(size < _MAX_BYTES, size + (size >> 2), _MAX_BYTES)
        capacity = where(is_large, (wanted + _HUGE_PAGE) & -_HUGE_PAGE, self.word(_HUGE_PAGE // 2))
        abi = current_target().abi
        address = self.call(State.mmap, 0, capacity, READ_WRITE, abi.private_pages, -1, 0)
        with when(is_large & (address != -1)):
            self.call(State.madvise, address, capacity, abi.use_huge_pages)
        store(area, where(address == -1, 0, address))
        store(area + 1, where(address == -1, 0, capacity))

    def nanoseconds(self) -> Value:
        self.call(State.clock_gettime, current_target().abi.monotonic_clock, self._found)
        return load(self._found) * 1_000_000_000 + load(self._found + 1)

    def on_host(self, address: Value, size: Value) -> Value:
        """Where the host can read a number of `size` bytes that is in a tensor at `address`."""
        return address

    def copy(self, to: Value, source: Value, size: Value) -> None:
        self.call(State.memmove, to, source, size)

    def _ort_index(self, order: State, position: Value) -> Value:
        table, index = load(self.state + order), Variable(position)
        with when(table != 0):
            index.value = load(words_at(table) + position)
        return index.value

    def read_inputs(self) -> Pointer:
        """A table with one `Fed` for each input."""
        count, found = load(self.state + State.INPUT_COUNT), self._found
        inputs = words_at(self.reserve(Slot.INPUTS, count * (8 * Fed.WORDS)))
        with loop(0, count) as position:
            fed = inputs + position * Fed.WORDS
            index = self._ort_index(State.INPUT_ORDER, position)
            self.attempt(State.KernelContext_GetInput, self.context, index, found)
            describe = State.GetTensorElementTypeAndShapeDataReference
            self.attempt(describe, load(found), found + 1, fed + Fed.SHAPE, fed + Fed.RANK)
            self.attempt(State.GetTensorData, load(found), fed + Fed.DATA)
        return inputs

    def _output_value(self, position: Value, shape: Pointer, rank: Value) -> Value:
        found, index = self._found, self._ort_index(State.OUTPUT_ORDER, position)
        refusal = self.call(State.KernelContext_GetOutput, self.context, index, shape, rank, found)
        with when(refusal != 0, likely=False):
            self.report(Event.NO_OUTPUT, position, refusal)
        return load(found)

    def allocate_output(self, position: Value, shape: Pointer, rank: Value) -> Value:
        value = self._output_value(position, shape, rank)
        self.attempt(State.GetTensorMutableData, value, self._found)
        return load(self._found)

    def write_strings(self, position: Value, table: Pointer, rank: Value) -> None:
        text, strings, count = load(table), words_at(load(table + 1)), load(table + 2)
        with loop(0, count) as i:
            store(strings + i, text + load(strings + i))
        value = self._output_value(position, table + 3, rank)
        self.attempt(State.FillStringTensor, value, strings, count)

    def detach(self, inputs: Pointer, extents: Pointer, output_count: Value) -> None:
        """Copies each input that overlaps an output, since a kernel may write before it reads."""
        input_count = load(self.state + State.INPUT_COUNT)
        outputs, needed = extents + input_count * Extent.WORDS, Variable(self.word(0))
        self._refuse_overlap(outputs, output_count)
        with loop(0, input_count) as position:
            fed = extents + position * Extent.WORDS
            needed.value += self._room_for_copy(fed, outputs, output_count)
        with when(needed.value > 0, likely=False):
            place = Variable(self.reserve_bulk(Slot.COPIES, needed.value))
            with loop(0, input_count) as position:
                fed = extents + position * Extent.WORDS
                room = self._room_for_copy(fed, outputs, output_count)
                with when(self.is_ok & (room > 0)):
                    self.copy(place.value, load(fed + Extent.ADDRESS), load(fed + Extent.BYTES))
                    store(fed + Extent.ADDRESS, place.value)
                    store(inputs + position * Fed.WORDS + Fed.DATA, place.value)
                    place.value += room

    def _room_for_copy(self, fed: Pointer, outputs: Pointer, count: Value) -> Value:
        """The input's size, rounded up to cache lines, if it must be copied; otherwise 0."""
        room = (load(fed + Extent.BYTES) + (_LINE - 1)) & -_LINE
        return where(self._must_copy(fed, outputs, count), room, 0)

    def _must_copy(self, fed: Pointer, outputs: Pointer, count: Value) -> Value:
        (start, stop), overlaps = _ends(fed), Variable(count.constant(0, DType.bool_))
        with loop(0, count) as position:
            first, last = _ends(outputs + position * Extent.WORDS)
            overlaps.value |= (first < stop) & (start < last)
        return overlaps.value & (start != load(fed + Extent.TWIN))

    def _refuse_overlap(self, outputs: Pointer, count: Value) -> None:
        with loop(1, count) as later, loop(0, later) as earlier:
            start, stop = _ends(outputs + later * Extent.WORDS)
            first, last = _ends(outputs + earlier * Extent.WORDS)
            overlap = (first < stop) & (start < last)
            # An empty output may lie anywhere.
            with when(overlap, likely=False), when((start < stop) & (first < last)):
                self.report(Event.OUTPUTS_OVERLAP, earlier, later)


def _ends(extent: Pointer) -> tuple[Value, Value]:
    start = load(extent + Extent.ADDRESS)
    return start, start + load(extent + Extent.BYTES)
