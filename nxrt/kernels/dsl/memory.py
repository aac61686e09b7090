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
_Offset = Callable[[Any], Value]


def _in_memory(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool_ else dtype


def _bools_as_bytes(read: Callable[..., Value]) -> Callable[..., Value]:
    """Loads bools as bytes and converts last: x86 is slow to merge `i1` vectors after a branch."""

    @functools.wraps(read)
    def reading(pointer: Pointer, *arguments: Any) -> Value:
        stored = Pointer(pointer.builder, pointer.llvm, _in_memory(pointer.dtype))
        return read(stored, *arguments).to(pointer.dtype)

    return reading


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


def _read_span(
    pointer: Pointer, span: Span, full: Callable[[], Value], offset: _Offset | None = None
) -> Value:
    """`full()` if all lanes are active. Otherwise a partial load, or a loop over `offset`."""
    result = Variable(_zeros(pointer, span.count))

    def whole() -> None:
        result.value = full()

    def partial(active: Value) -> None:
        if offset is None and pointer.dtype.itemsize < 4:
            result.value = _read_pieces(pointer, span.count, active)
            return
        if offset is None:
            kind = (zeros := result.value).llvm.type
            arguments = [pointer.llvm, _INT32(1), lane_mask(span).llvm, zeros.llvm]
            overloads = [kind, pointer.llvm.type]
            masked = call_llvm(pointer.builder, "masked.load", overloads, kind, arguments)
            result.value = zeros.holding(masked)
            return
        with loop(0, active) as lane:
            result.value = result.value.with_lane(lane, _read(pointer + offset(lane), None))

    _by_fullness(span, whole, partial)
    return result.value


@lanewise
@_bools_as_bytes
def load(pointer: Pointer, span: Span | None = None) -> Value:
    """Consecutive elements, with zeros in inactive lanes; a scalar when there is no span."""
    if span is None:
        return _read(pointer, None)
    return _read_span(pointer, span, lambda: _read(pointer, span.count))


def _read_pieces(pointer: Pointer, count: int, active: Value) -> Value:
    """A partial load as one load for each set bit of `active`: AVX2 cannot mask narrow lanes."""
    active, lanes, piece = where(active < 0, 0, active), _zeros(pointer, 1), 1
    while piece < count:
        both = range(2 * piece)
        grown = Variable(lanes.shuffle(both, _zeros(pointer, piece)))
        with when((active & piece) != 0):
            grown.value = _read(pointer + (active & -2 * piece), piece).shuffle(both, lanes)
        lanes, piece = grown.value, 2 * piece
    return lanes.shuffle(range(count))


def _gather(pointer: Pointer, offset: _Offset, span: Span) -> Value:
    def full() -> Value:
        lanes = _zeros(pointer, span.count)
        for lane in range(span.count):
            lanes = lanes.with_lane(lane, _read(pointer + offset(lane), None))
        return lanes

    return _read_span(pointer, span, full, offset)


@lanewise
@_bools_as_bytes
def gather(pointer: Pointer, offsets: Value, span: Span) -> Value:
    return _gather(pointer, offsets.spread(span.count).lane, span)


@lanewise
@_bools_as_bytes
def load_or_repeat(pointer: Pointer, stride: Value, span: Span) -> Value:
    """`load_strided` for a stride of 1 or 0: whether an axis is broadcast shows at run time."""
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
    """Every `stride`-th element. Strides of 1 and 0 have a fast path, chosen at run time."""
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
    """`load_strided` for a small constant stride, as two wide loads and a shuffle."""
    # The halves overlap so as to end exactly on the last element: nothing is read past it.
    reach, half = (span.count - 1) * stride + 1, span.count * stride // 2
    picks = [p if p < half else p + 2 * half - reach for p in range(0, reach, stride)]

    def full() -> Value:
        return _read(pointer, half).shuffle(picks, _read(pointer + (reach - half), half))

    return _read_span(pointer, span, full, lambda lane: lane * stride)


@lanewise
@_bools_as_bytes
def load_backwards(pointer: Pointer, span: Span) -> Value:
    """`load_strided` for a stride of -1."""

    def full() -> Value:
        return _read(pointer + (1 - span.count), span.count).shuffle(range(span.count)[::-1])

    return _read_span(pointer, span, full, lambda lane: -lane)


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
    """A partial store as one store for each set bit of `active`: faster than AVX2's masked one."""
    active = where(active < 0, 0, active)
    piece = 1 << ((lanes.count or 1) - 1).bit_length() >> 1
    while piece:
        rest = Variable(lanes.shuffle(range(piece)))
        with when((active & piece) != 0):
            _write(pointer + (active & -2 * piece), rest.value)
            rest.value = lanes.shuffle(range(piece, 2 * piece), lanes)
        lanes, piece = rest.value, piece // 2


@lanewise
def store_strided(pointer: Pointer, stride: Value | int, value: Value, span: Span) -> None:
    lanes = _storable(pointer, value, span.count)

    def one_by_one() -> None:
        for lane in range(span.count):
            _write(pointer + stride * lane, lanes.lane(lane))

    def full() -> None:
        if isinstance(stride, int):
            return one_by_one()
        with branch(stride == 1) as (consecutive, scattered):
            with consecutive:
                _write(pointer, lanes)
            with scattered:
                return one_by_one()

    def partial(active: Value) -> None:
        with loop(0, active) as lane:
            _write(pointer + lane * stride, lanes.lane(lane))

    _by_fullness(span, full, partial)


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
def prefetch(pointer: Pointer, nearest: int = False) -> None:
    """Prefetch a line into the L2 cache, or the L1 if `nearest`. The address need not be valid."""
    address = pointer.builder.bitcast(pointer.llvm, ir.IntType(8).as_pointer())
    read, level, data = _INT32(0), _INT32(2 + nearest), _INT32(1)
    arguments = [address, read, level, data]
    call_llvm(pointer.builder, "prefetch", [address.type], ir.VoidType(), arguments)


def on_stack(like: Pointer, count: int) -> Pointer:
    """Allocates `count` elements of the type of `like` on the stack, aligned to a cache line."""
    builder, element = like.builder, like.llvm.type.pointee
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(element, count))
    room.align = 64
    return Pointer(builder, builder.bitcast(room, like.llvm.type), like.dtype)


@lanewise
def call_closure(closure: Pointer, tile: Pointer, *numbers: Value) -> Value:
    """Calls another kernel, and gives its error code. `closure` is `[address, *arguments]`."""
    builder, word = closure.builder, ir.IntType(64)
    arguments = [(closure + 1).llvm, tile.llvm, *(number.llvm for number in numbers)]
    signature = ir.FunctionType(word, [argument.type for argument in arguments])
    function = builder.inttoptr(load(closure).llvm, signature.as_pointer())
    return Value(builder, builder.call(function, arguments), DType.int64)
