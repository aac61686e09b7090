"""Strided loads and stores under unroll and jam, where the turns are adjacent in memory.

Lane `l` of turn `t` is at `l * stride + t`. Instead of a gather for each turn, each lane's turns
are moved as one contiguous row, and the block is transposed in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from nxrt.kernels.dsl import memory
from nxrt.kernels.dsl.unroll_and_jam import Packed, Unrolled, are_adjacent, for_each, items_of
from nxrt.kernels.dsl.values import Pointer, Span, Value

_CHEAP_SHUFFLE_BYTES = 16
"""x86 shuffles are cheapest within groups of this size."""


def is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0


def pinned(pointer: Pointer) -> Pointer:
    """The same address, made opaque to LLVM by an empty piece of inline assembly.

    Strength reduction would otherwise keep each derived address in a register, and spill.
    """
    kind = ir.FunctionType(pointer.llvm.type, [pointer.llvm.type])
    nothing = ir.InlineAsm(kind, "", "=r,0")
    hidden = pointer.builder.call(nothing, [pointer.llvm], attrs=("readnone", "nounwind"))
    return Pointer(pointer.builder, hidden, pointer.dtype)


def in_registers(pointers: Unrolled) -> Unrolled:
    """Has LLVM reload these addresses now: on Zen, a load between two stores costs 8 cycles."""
    operands = [pointer.llvm for pointer in pointers.items]
    kind = ir.FunctionType(ir.VoidType(), [x.type for x in operands])
    pointers.items[0].builder.asm(kind, "", ",".join("r" * len(operands)), operands, True)
    return pointers


def joined(vectors: Sequence[Value]) -> Value:
    """Concatenates vectors of equal length. The last is repeated to make a power of two."""
    while len(vectors) > 1:
        picks = range(2 * (vectors[0].count or 1))
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [low.shuffle(picks, high) for low, high in pairs]
    return vectors[0]


def _transposed_in_groups(vectors: list[Value]) -> list[Value]:
    """Takes `n` vectors as the rows of a matrix, and transposes each `n` x `n` block of it."""
    side, lanes = len(vectors), vectors[0].count or 1
    low = [i - i % side + i % side // 2 + i % 2 * lanes for i in range(lanes)]
    high = [i + side // 2 for i in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors, vectors[side // 2 :], strict=False)
        vectors = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
    return vectors


def _square_side(pointers: Any, span: Span) -> int:
    """The side of the blocks to transpose, or 1 if each lane must be accessed alone."""
    if not are_adjacent(pointers):
        return 1
    most = min(_CHEAP_SHUFFLE_BYTES // pointers.first.dtype.itemsize, span.count)
    return min(len(pointers) & -len(pointers), most)


def _lane_rows(first: Pointer, stride: Value | int, span: Span) -> list[Pointer]:
    """Where each lane's elements start. Inactive lanes repeat the last active one."""
    rows = [pinned(first)]
    for lane in range(1, span.count):
        step = (
            stride if span.active is None else (span.active > lane).to(span.active.dtype) * stride
        )
        rows.append(rows[-1] + step)
    return rows


def load_strided(pointers: Any, stride: Value, span: Span) -> Any:
    if (side := _square_side(pointers, span)) == 1:
        return for_each(memory.load_strided)(pointers, stride, span)
    rows, turns = _lane_rows(pointers.first, stride, span), []
    for turn in range(0, len(pointers), side):
        pieces = [memory.load(row + turn, Span(side)) for row in rows]
        turns += _transposed_in_groups([joined(pieces[i::side]) for i in range(side)])
    return Unrolled(turns)


def store_strided(pointers: Any, stride: Value, values: Any, span: Span) -> None:
    if (side := _square_side(pointers, span)) == 1:
        for_each(memory.store_strided)(pointers, stride, values, span)
        return
    turns = [value.spread(span.count) for value in items_of(values, len(pointers))]
    squares = [_transposed_in_groups(turns[i : i + side]) for i in range(0, len(turns), side)]
    # An inactive lane has the last active one's address, so that one must be stored last.
    rows = list(enumerate(_lane_rows(pointers.first, stride, span)))
    for lane, row in rows if span.active is None else reversed(rows):
        picks = range(lane - lane % side, lane - lane % side + side)
        for number, square in enumerate(squares):
            memory.store(row + number * side, square[lane % side].shuffle(picks), Span(side))


def store_every(pointers: Any, stride: int, values: Any, span: Span) -> None:
    """`store_strided` for a small constant stride. Turns that fill the gaps are interleaved."""
    if span.active is not None or not are_adjacent(pointers) or len(pointers) != stride:
        for_each(memory.store_strided)(pointers, stride, values, span)
        return
    turns = joined([value.spread(span.count) for value in items_of(values, stride)])
    picks = [turn * span.count + lane for lane in range(span.count) for turn in range(stride)]
    memory.store(pointers.first, turns.shuffle(picks), Span(len(picks)))


def store(pointers: Any, values: Any, span: Span | None = None) -> None:
    if span is None and isinstance(values, Packed) and are_adjacent(pointers):
        memory.store(pointers.first, values.vector, Span(len(values)))
    else:
        for_each(memory.store)(pointers, values, span)
