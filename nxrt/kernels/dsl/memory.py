"""Vector loads and stores. None touches memory outside the active lanes of its span."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import (
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    branch,
    call_llvm,
    current_target,
    llvm_type,
    loop,
    when,
    where,
)

_INT32 = ir.IntType(32)


def _in_memory(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool_ else dtype


def _as_stored(pointer: Pointer) -> Pointer:
    return Pointer(pointer.builder, pointer.llvm, _in_memory(pointer.dtype))


def _bools_as_bytes(read: Callable[..., Value]) -> Callable[..., Value]:
    """x86 is slow to carry a vector of bits out of a branch, so bytes become bits after it."""

    @functools.wraps(read)
    def reading(pointer: Pointer, *arguments: Any) -> Value:
        return read(_as_stored(pointer), *arguments).to(pointer.dtype)

    return reading


@lanewise
def full_span(count: int) -> Span:
    return Span(count)


@lanewise
def span_of(count: int, remaining: Value) -> Span:
    """`count` lanes, or only the first `remaining` if that is fewer. At least one is active."""
    return Span(count, remaining)


@lanewise
def lane_numbers(first: Value, step: Value, span: Span) -> Value:
    """`first`, `first + step`, and so on."""
    lanes = first.spread(span.count)
    return lanes + lanes.constant(range(span.count)) * step


def lane_mask(span: Span) -> Value:
    assert span.active is not None
    active = where(span.active < span.count, span.active, span.count)
    lanes = active.to(DType.int32).spread(span.count)
    return lanes.constant(range(span.count)) < lanes


def _by_fullness(span: Span, full: Callable[[], None], partial: Callable[[Value], None]) -> None:
    if span.active is None:
        return full()
    with branch(span.active >= span.count, likely=True) as (then, otherwise):
        with then:
            full()
        with otherwise:
            partial(span.active)
    return None


def _zeros(pointer: Pointer, count: int | None) -> Value:
    zero = ir.Constant(llvm_type(pointer.dtype, count), None)
    return Value(pointer.builder, zero, pointer.dtype, count)


def _read(pointer: Pointer, count: int | None) -> Value:
    builder = pointer.builder
    address = builder.bitcast(pointer.llvm, llvm_type(pointer.dtype, count).as_pointer())
    return Value(builder, builder.load(address, align=1), pointer.dtype, count)


def _storable(pointer: Pointer, value: Value, count: int | None) -> Value:
    if value.dtype is not pointer.dtype:
        raise TypeError(f"cannot store {value.dtype} through a {pointer.dtype} pointer")
    return value.to(_in_memory(value.dtype)).spread(count)


def _write(pointer: Pointer, value: Value) -> None:
    address = pointer.builder.bitcast(pointer.llvm, value.llvm.type.as_pointer())
    pointer.builder.store(value.llvm, address, align=1)


@lanewise
@_bools_as_bytes
def load(pointer: Pointer, span: Span | None = None) -> Value:
    """Consecutive elements, with zeros in idle lanes; a scalar when there is no span."""
    if span is None:
        return _read(pointer, None)
    result = Variable(_zeros(pointer, span.count))

    def full() -> None:
        result.value = _read(pointer, span.count)

    def partial(active: Value) -> None:
        if pointer.dtype.itemsize < 4:
            result.value = _read_lanes(pointer, lambda lane: lane, span)
            return
        zeros = result.value
        kind = zeros.llvm.type
        arguments = [pointer.llvm, _INT32(1), lane_mask(span).llvm, zeros.llvm]
        result.value = zeros.holding(
            call_llvm(pointer.builder, "masked.load", [kind, pointer.llvm.type], kind, arguments)
        )

    _by_fullness(span, full, partial)
    return result.value


def _read_lanes(pointer: Pointer, offset: Callable[[Value], Value], span: Span) -> Value:
    """One element at a time, for the rare partial span."""
    assert span.active is not None
    result = Variable(_zeros(pointer, span.count))
    with loop(0, span.active) as lane:
        result.value = result.value.with_lane(lane, _read(pointer + offset(lane), None))
    return result.value


def _gather(pointer: Pointer, offset: Callable[[Value | int], Value], span: Span) -> Value:
    result = Variable(_zeros(pointer, span.count))

    def full() -> None:
        lanes = _zeros(pointer, span.count)
        for lane in range(span.count):
            lanes = lanes.with_lane(lane, _read(pointer + offset(lane), None))
        result.value = lanes

    def partial(active: Value) -> None:
        result.value = _read_lanes(pointer, offset, span)

    _by_fullness(span, full, partial)
    return result.value


@lanewise
@_bools_as_bytes
def gather(pointer: Pointer, offsets: Value, span: Span) -> Value:
    return _gather(pointer, offsets.spread(span.count).lane, span)


@lanewise
@_bools_as_bytes
def load_or_repeat(pointer: Pointer, stride: Value, span: Span) -> Value:
    """`load_strided` for a stride of 1 or 0: a broadcast that shows only at run time."""
    result = Variable(_zeros(pointer, span.count))
    with branch(stride != 0, likely=True) as (consecutive, repeated):
        with consecutive:
            result.value = load(pointer, span)
        with repeated:
            result.value = load(pointer)
    return result.value


@lanewise
@_bools_as_bytes
def load_strided(pointer: Pointer, stride: Value, span: Span) -> Value:
    """Every `stride`-th element. Strides of 1 and 0 take a fast way, chosen at run time."""
    result = Variable(_zeros(pointer, span.count))
    with branch((stride == 0) | (stride == 1)) as (simple, scattered):
        with simple:
            result.value = load_or_repeat(pointer, stride, span)
        with scattered:
            result.value = _gather(pointer, lambda lane: stride * lane, span)
    return result.value


@lanewise
@_bools_as_bytes
def load_every(pointer: Pointer, stride: int, span: Span) -> Value:
    """`load_strided` for a small constant stride, as wide loads and a shuffle."""
    result = Variable(_zeros(pointer, span.count))

    def full() -> None:
        # Two overlapping halves end exactly on the last element, so nothing is overread.
        reach = (span.count - 1) * stride + 1
        half = span.count * stride // 2
        low, high = _read(pointer, half), _read(pointer + (reach - half), half)
        positions = range(0, reach, stride)
        result.value = low.shuffle(
            [p if p < half else p + 2 * half - reach for p in positions], high
        )

    def partial(active: Value) -> None:
        result.value = _read_lanes(pointer, lambda lane: lane * stride, span)

    _by_fullness(span, full, partial)
    return result.value


@lanewise
@_bools_as_bytes
def load_backwards(pointer: Pointer, span: Span) -> Value:
    """`load_strided` for a stride of -1."""
    result = Variable(_zeros(pointer, span.count))

    def full() -> None:
        result.value = _read(pointer + (1 - span.count), span.count).shuffle(
            range(span.count)[::-1]
        )

    def partial(active: Value) -> None:
        result.value = _read_lanes(pointer, lambda lane: -lane, span)

    _by_fullness(span, full, partial)
    return result.value


@lanewise
def store(pointer: Pointer, value: Value, span: Span | None = None) -> None:
    if span is None:
        return _write(pointer, _storable(pointer, value, value.count))
    lanes = _storable(pointer, value, span.count)

    def partial(active: Value) -> None:
        if pointer.dtype.itemsize < 4 or "avx512f" not in current_target().features:
            return _write_pieces(pointer, lanes, active)
        arguments = [lanes.llvm, pointer.llvm, _INT32(1), lane_mask(span).llvm]
        overloads = [lanes.llvm.type, pointer.llvm.type]
        call_llvm(pointer.builder, "masked.store", overloads, ir.VoidType(), arguments)
        return None

    return _by_fullness(span, lambda: _write(pointer, lanes), partial)


def _write_pieces(pointer: Pointer, lanes: Value, active: Value) -> None:
    """Fewer than all lanes, as a half, a quarter and so on. AVX2's masked store is slower."""
    active = where(active < 0, 0, active)
    piece = 1 << ((lanes.count or 1) - 1).bit_length() >> 1
    while piece:
        rest = Variable(lanes.shuffle(range(piece)))
        with when((active & piece) != 0):
            _write(pointer + (active & -2 * piece), rest.value)
            rest.value = lanes.shuffle(range(piece, 2 * piece), lanes)
        lanes, piece = rest.value, piece // 2


def _write_lanes(pointer: Pointer, stride: Value | int, lanes: Value, active: Value) -> None:
    with loop(0, active) as lane:
        _write(pointer + lane * stride, lanes.lane(lane))


@lanewise
def store_strided(pointer: Pointer, stride: Value | int, value: Value, span: Span) -> None:
    lanes = _storable(pointer, value, span.count)

    def full() -> None:
        for lane in range(span.count):
            _write(pointer + stride * lane, lanes.lane(lane))

    _by_fullness(span, full, lambda active: _write_lanes(pointer, stride, lanes, active))


@lanewise
def splat(value: Value, span: Span) -> Value:
    return value.spread(span.count)


@lanewise
def active_or(value: Value, idle: Value, span: Span) -> Value:
    """`value` in the active lanes and `idle` in the rest."""
    lanes = value.spread(span.count)
    result = Variable(lanes)

    def partial(active: Value) -> None:
        result.value = where(lane_mask(span), lanes, idle)

    _by_fullness(span, lambda: None, partial)
    return result.value


@lanewise
def any_false(condition: Value, span: Span | None = None) -> Value:
    failed = ~condition
    if span is not None and span.active is not None and condition.count is not None:
        failed &= lane_mask(span)
    return any_lane(failed)


@lanewise
def prefetch(pointer: Pointer) -> None:
    """Ask for a line to be brought near. Any address is allowed."""
    address = pointer.builder.bitcast(pointer.llvm, ir.IntType(8).as_pointer())
    read, second_level, data = _INT32(0), _INT32(2), _INT32(1)
    arguments = [address, read, second_level, data]
    call_llvm(pointer.builder, "prefetch", [address.type], ir.VoidType(), arguments)


def on_stack(like: Pointer, count: int) -> Pointer:
    """Room on the stack for `count` elements of the same type as `like`, on a cache line."""
    builder, element = like.builder, like.llvm.type.pointee
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(element, count))
    room.align = 64
    return Pointer(builder, builder.bitcast(room, like.llvm.type), like.dtype)


@lanewise
def call_closure(closure: Pointer, tile: Pointer, *numbers: Value) -> Value:
    """Call the kernel whose address heads the frame `closure`, and give its error code."""
    builder, word = closure.builder, ir.IntType(64)
    arguments = [(closure + 1).llvm, tile.llvm, *(number.llvm for number in numbers)]
    signature = ir.FunctionType(word, [argument.type for argument in arguments])
    function = builder.inttoptr(load(closure).llvm, signature.as_pointer())
    return Value(builder, builder.call(function, arguments), DType.int64)
