"""Loops for generated kernels: `for i in counting(0, n)` emits a machine loop around its body.

Each is a generator, and the body is traced once for each `yield`. One that yields twice emits
a main loop over full vectors or blocks, and then a remainder loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import minimum, quotient_and_remainder
from nxrt.kernels.dsl.unroll_and_jam import Progression
from nxrt.kernels.dsl.values import (
    Span,
    Value,
    Variable,
    align,
    branch,
    loop,
    repeat_while,
    when,
    where,
)


def counting(start: Value | int, stop: Value) -> Iterator[Value]:
    with loop(start, stop) as index:
        yield index


def vectors(
    start: Value | int, stop: Value, lanes: int, registers: int = 1, multiple: int = 1
) -> Iterator[tuple[Value, Span]]:
    """Yields (index, span), `registers` vectors at a time. `multiple` divides the length."""
    width = lanes * registers
    whole = stop if multiple % width == 0 else stop - ((stop - start) & (width - 1))
    with loop(start, whole, width) as index:
        yield index, Span(width)
    if multiple % width:
        with loop(whole, stop, lanes) as index:
            yield index, Span(lanes, stop - index if multiple % lanes else None)


def vectors_then_scalars(count: Value, lanes: int) -> Iterator[tuple[Value, Span | None]]:
    """`vectors` from 0, but the remainder goes one by one, with no span."""
    whole = count & -lanes
    with loop(0, whole, lanes) as index:
        yield index, Span(lanes)
    with loop(whole, count) as index:
        yield index, None


def overlapping(
    start: Value | int, stop: Value, lanes: int, registers: int = 1, roomy: bool = False
) -> Iterator[tuple[Value, Span]]:
    """`vectors`, but the last one overlaps the one before it, which is faster than a masked tail.

    `roomy` promises a range of at least `lanes`. Without it, a shorter range is masked.
    """
    if registers > 1 or not roomy:
        whole = stop - ((stop - start) & (lanes * registers - 1))
        yield from vectors(start, whole, lanes, registers, lanes * registers)
    else:
        whole = align(start, stop)[0]
    with loop(whole, stop, lanes) as index:
        index = minimum(index, stop - lanes)
        if not roomy:
            index = where(index < start, start, index)
        yield index, Span(lanes, None if roomy else stop - index)


def blocks(
    start: Value | int, stop: Value, count: int, roomy: bool = False
) -> Iterator[Progression]:
    """Unroll and jam: yields `count` indices at once. The last block overlaps the one before it.

    `roomy` promises a range of at least `count`. Without it, a shorter range goes one by one.
    """

    def whole() -> Iterator[Progression]:
        with loop(start, stop, count) as index:
            yield Progression(minimum(index, stop - count), 1, count)

    if roomy:
        yield from whole()
        return
    with branch(stop - start >= count) as (enough, too_few):
        with enough:
            yield from whole()
        with too_few, loop(start, stop) as index:
            yield Progression(index, 1, 1)


def separate_blocks(start: Value, stop: Value, count: int) -> Iterator[Progression]:
    """`blocks` without the overlap: the remainder goes one by one."""
    whole = stop - (stop - start) % count
    with loop(start, whole, count) as index:
        yield Progression(index, 1, count)
    with loop(whole, stop) as index:
        yield Progression(index, 1, 1)


def all_at_once(count: int) -> Progression:
    return Progression(0, 1, count)


def stretches(
    start: Value | int, stop: Value, length: Value | int
) -> Iterator[tuple[Value, Value]]:
    """Strip mining: yields the bounds of each run of `length` indices."""
    with loop(start, stop, length) as first:
        yield first, minimum(first + length, stop)


def share(part: Value, parts: Value, width: Value, size: Value) -> tuple[Value, Value]:
    """The bounds of chunk `part` of `parts`, each `width` long. The last takes the remainder."""
    return part * width, where(part + 1 == parts, size, (part + 1) * width)


def unravel(position: Value, *sizes: Value) -> list[Value]:
    """`np.unravel_index(position, sizes)`."""
    digits = []
    for size in sizes[:0:-1]:
        position, digit = quotient_and_remainder(position, size)
        digits.append(digit)
    return [position, *reversed(digits)][: len(sizes)]


def _advance(digits: Sequence[Variable], sizes: Sequence[Value]) -> None:
    if digits:
        digits[-1].value += 1
        if len(digits) > 1:
            with when(digits[-1].value == sizes[-1]):
                digits[-1].value = sizes[-1].constant(0)
                _advance(digits[:-1], sizes[:-1])


def indices(start: Value, stop: Value, *sizes: Value) -> Iterator[list[Value]]:
    """Yields `unravel(position, *sizes)` for each position, by carrying instead of dividing."""
    digits = [Variable(digit) for digit in unravel(start, *sizes)]
    with loop(start, stop):
        yield [digit.value for digit in digits]
        _advance(digits, sizes)


def runs(start: Value, stop: Value, *sizes: Value) -> Iterator[list[Value]]:
    """`indices`, but a run of consecutive positions along the last axis at a time.

    Yields `[*outer indices, start of the run, its stop, positions done so far]`.
    """
    *digits, first = (Variable(digit) for digit in unravel(start, *sizes))
    position = Variable(start)
    with repeat_while(lambda: position.value < stop):
        length = stop - position.value
        if digits:
            length = minimum(length, sizes[-1] - first.value)
        outer = (digit.value for digit in digits)
        yield [*outer, first.value, first.value + length, position.value - start]
        position.value += length
        first.value = start.constant(0)
        _advance(digits, sizes[:-1])


def within(position: Value, length: Value) -> AbstractContextManager[object]:
    return when(position.bits(DType.uint64) < length.bits(DType.uint64), likely=True)


def sliding(
    turns: int, window: int, stride: int, dilation: int, *padding: Any
) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Lets `turns` neighbouring windows share loads: yields each input offset with its readers.

        readers[turn * stride + tap * dilation] += [(turn, tap)]

    `padding` is the input position of offset 0, the input's length, and the largest padding
    before and after it. Offsets that fall outside the input are skipped at run time.
    """
    readers: dict[int, list[tuple[int, int]]] = {}
    for turn in range(turns):
        for tap in range(window):
            readers.setdefault(turn * stride + tap * dilation, []).append((turn, tap))
    inside = sorted(readers)
    if padding:
        origin, length, before, after = padding
        inside = [place for place in inside if before <= place <= max(readers) - after]
        # Checked offsets go first: LLVM sinks sums past branches, and then spills registers.
        for place in sorted(readers.keys() - inside):
            with within(origin + place, length):
                yield place, readers[place]
    for place in inside:
        yield place, readers[place]
