"""The loops of a thin convolution, for a generated kernel whose body is the epilogue.

With a small depth, storing the sums and reading them back would cost as much as making them.
So the epilogue gets each tile while it is still in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at
from nxrt.kernels.dsl.arithmetic import minimum, multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.iteration import indices
from nxrt.kernels.dsl.memory import load, on_stack, prefetch, store
from nxrt.kernels.dsl.shuffles import joined
from nxrt.kernels.dsl.unroll_and_jam import Unrolled
from nxrt.kernels.dsl.values import (
    Pointer,
    Span,
    Value,
    Variable,
    branch,
    current_target,
    loop,
    repeat_while,
    when,
)

_LINE_FLOATS = 16
_FLOATS_AHEAD = 512


def result_blocks(
    start: Value, stop: Value, rows: Value, height: Value, columns: Value, width: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Yields each item's first row, end of rows, first column and end of columns."""
    for down, across in indices(start, stop, rows, ceil_divide(columns, width)):
        top, left = down * height, across * width
        yield top, minimum(top + height, rows), left, minimum(left + width, columns)


def row_offsets(table: Pointer, top: Value, bottom: Value, most: int) -> Pointer:
    """An array of `offset_at(table, row)` for at most `most` rows, with few divisions."""
    offsets, row = on_stack(table, most), Variable(top)
    length, step = load(table + 1), load(table + 2)
    with repeat_while(lambda: row.value < bottom):
        first = row.value
        offset = offset_at(table, first)
        row.value = minimum(first + length - quotient_and_remainder(first, length)[1], bottom)
        with loop(0, row.value - first) as i:
            store(offsets + (first - top + i), offset + i * step)
    return offsets


class Depth(NamedTuple):
    """A row of `a`: runs of `length` elements."""

    starts: Pointer | None
    """Where each run starts. None if there is only one."""
    runs: Value
    length: Value
    unroll: int
    """It divides `length`."""


class _Stream:
    """Prefetches consecutive memory at an even pace."""

    def __init__(self, start: Pointer, floats: Value, steps: Value) -> None:
        self._start, self._fetched = start, Variable(steps.constant(0))
        self._pace = minimum(ceil_divide(floats, steps), steps.constant(_LINE_FLOATS))

    def step(self) -> None:
        prefetch(self._start + self._fetched.value)
        self._fetched.value += self._pace

    def restart(self, start: Pointer) -> None:
        self._start, self._fetched.value = start, self._pace.constant(0)


def _multiply(
    sums: list[list[Variable]],
    rows: list[Pointer],
    depth: Depth,
    panel: Pointer,
    streams: list[_Stream],
) -> None:
    """`sums += rows @ panel`."""
    span = Span(current_target().lanes(DType.float32))
    width = span.count * len(sums[0])

    def run(start: Value | int, lines: Pointer) -> None:
        k = Variable(depth.length.constant(0))
        with repeat_while(lambda: k.value < depth.length):
            for stream in streams:
                stream.step()
            # Constant offsets from these need no strength reduction, which LLVM may give up on.
            first_line, places = lines + k.value * width, [row + start + k.value for row in rows]
            for turn in range(depth.unroll):
                line = first_line + turn * width
                weights = [load(line + j, span) for j in range(0, width, span.count)]
                for place, totals in zip(places, sums, strict=False):
                    factor = load(place + turn)
                    for total, weight in zip(totals, weights, strict=True):
                        total.value = multiply_add(factor, weight, total.value)
            k.value += depth.unroll

    if depth.starts is None:
        return run(0, panel)
    with loop(0, depth.runs) as segment:
        return run(load(depth.starts + segment), panel + segment * depth.length * width)


def product_tiles(
    a: Pointer,
    offsets: Pointer,
    count: Value,
    depth: Depth,
    panels: Pointer,
    bias: Pointer | None,
    first: Value,
    last: Value,
    vectors: int,
    multiple: int,
) -> Iterator[tuple[Unrolled, Value, Span, Unrolled]]:
    """Yields (row, column, span, sums) for each piece of `(bias + a @ panels)[:, first:last]`.

    Row `i` of `count` starts at `offsets[i]`, and may be yielded twice. A panel is `vectors` wide,
    and `multiple` divides the columns. The next rows and the next panels are prefetched.
    """
    target = current_target().with_tile(vectors)
    lanes, height = target.lanes(DType.float32), target.tile_rows
    width, terms = lanes * vectors, depth.runs * depth.length
    # A whole cache line at a time takes the least work on addresses.
    piece = _LINE_FLOATS if multiple % width == width % _LINE_FLOATS == 0 else lanes
    tiles = ceil_divide(count, count.constant(height))
    next_rows = _Stream(a, count.constant(height * depth.unroll * width), last - first)
    # `| 1` avoids a division by zero. With `maximum` instead, LLVM spills in the inner loop.
    next_panels = _Stream(panels + last * terms, count.constant(depth.unroll * width), tiles | 1)
    streams = [next_rows, next_panels][: 2 if depth.starts is None else 0]
    top = Variable(count.constant(0))
    with loop(0, tiles) as tile:
        # The last tiles are a row shorter, as many as it takes to end on the last row.
        is_tall = count - top.value > (tiles - tile) * (height - 1)
        rows = [minimum(top.value + i, count - 1) for i in range(height - 1)]
        rows.append(rows[-1] + is_tall.to(DType.int64))
        starts = [a + load(offsets + row) for row in rows]
        next_rows.restart(starts[-1] + (terms + _FLOATS_AHEAD))
        with loop(first, last, width) as left:
            initial = [left.constant(0, DType.float32).spread(lanes) for _ in range(vectors)]
            if bias is not None:
                for j in range(vectors):
                    rest = last - left - j * lanes if multiple % width else None
                    initial[j] = load(bias + (left + j * lanes), Span(lanes, rest))
            sums = [[Variable(value) for value in initial] for _ in rows]
            with branch(is_tall) as (tall, short):
                with tall:
                    _multiply(sums, starts, depth, panels + left * terms, streams)
                with short:
                    _multiply(sums, starts[:-1], depth, panels + left * terms, streams)
                    for unused, above in zip(sums[-1], sums[-2], strict=True):
                        unused.value = above.value
            for j in range(0, width, piece):
                span = Span(piece, last - left - j if multiple % lanes else None)
                own = slice(j // lanes, (j + piece) // lanes)
                values = Unrolled([joined([x.value for x in row[own]]) for row in sums])
                with when(left + j < last) if j and multiple % width else nullcontext():
                    yield Unrolled(rows), left + j, span, values
        top.value += is_tall.to(DType.int64) + (height - 1)
