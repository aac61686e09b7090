"""Products with block-quantized weights, which stay packed in memory.

A few rows decode the weights in registers. More rows decode a piece of a panel once, and run the
float microkernel on it. Rows that were rounded to int8 multiply the codes themselves, which for
many rows are likewise first unpacked to bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle
from typing import Any

from numpy import float32

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.codes import Coding, Panel
from nxrt.kernels.cpu.gemm.dot import SmallCodeDot
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product, tiles_of
from nxrt.kernels.dsl.arithmetic import (
    across_add,
    across_maximum,
    minimum,
    multiply_add,
    quotient_and_remainder,
    rint,
)
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, prefetch, store
from nxrt.kernels.dsl.native import pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, branch, loop, when, where
from nxrt.kernels.specs.gemm import BlockCoded, Blockwise, Gemm, RoundRuns
from nxrt.target import Target

_TILE_ROWS = 4
_MOST_DECODING_ROWS = 8
_FEWEST_UNPACKING_ROWS = 24
_UNPACKED_BYTES = 14 << 10
_AHEAD_BYTES = 2 << 10
_LINE_BYTES = 64
_SMALLEST_PEAK = 1e-30
"""Below this the reciprocal could overflow, so the run counts as zeros."""

Sums = list[list[Value]]
"""By row, then by vector."""


def _fetch_ahead(coding: Coding, panel: Panel, word: Value) -> None:
    for offset in range(0, 4 * coding.width, _LINE_BYTES):
        prefetch(panel.words + word * (4 * coding.width) + (_AHEAD_BYTES + offset))


def _float_run(coding: Coding, panel: Panel, rows: list[Pointer], first: Value, end: Value) -> Sums:
    """The sums over some words of one block, before their scale."""
    zeros, nothing = coding.zeros(panel, first), first.constant(0, DType.float32)
    copies = 2 if len(rows) * coding.spec.vectors < 4 else 1
    totals = [
        [[Variable(nothing.spread(coding.lanes)) for _ in range(copies)] for _ in zeros]
        for _ in rows
    ]
    with loop(first, end) as word:
        _fetch_ahead(coding, panel, word)
        words = coding.words(panel, word)
        for position in range(coding.per_word):
            columns = [
                coding.steps(w, position, zero) for w, zero in zip(words, zeros, strict=True)
            ]
            for row, row_totals in zip(rows, totals, strict=True):
                factor = load(row + word * coding.per_word + position)
                for column, turns in zip(columns, row_totals, strict=True):
                    total = turns[position % copies]
                    total.value = multiply_add(factor, column, total.value)
    return [[sum((x.value for x in rest), one.value) for one, *rest in row] for row in totals]


def _fields(coding: Coding, panel: Panel, first: Value) -> Iterator[list[Value]]:
    """The lines of one run, with a byte for each code."""
    bits = coding.spec.bits
    for word in range(coding.spec.run_words):
        _fetch_ahead(coding, panel, first + word)
        words = coding.words(panel, first + word)
        for shift in range(0, 8, bits):
            yield [((w >> shift) & (2**bits - 1) * 0x01010101).bits(DType.int32) for w in words]


def _byte_run(
    coding: Coding, dot: SmallCodeDot, panel: Panel, rows: list[Pointer], first: Value,
    lines: Iterable[list[Value]],
) -> Sums:  # fmt: skip
    """Like `_float_run`, for one run of int8 rows, as `round_runs` writes them."""
    size, has_zeros = coding.spec.run_words * coding.per_word, coding.spec.has_zeros
    run = (first.to(DType.uint64) // coding.spec.run_words).to(DType.int64)
    starts = [(row + run * (size + 8)).reinterpreted(DType.int32) for row in rows]
    extras = [start + (size // 4 + 1) for start in starts]
    totals = [
        [dot.start(first.constant(0, DType.int32) if has_zeros else load(x))] * coding.spec.vectors
        for x in extras
    ]
    for position, columns in enumerate(lines):
        for start, row in zip(starts, totals, strict=True):
            row[:] = map(dot.accumulate, row, columns, [load(start + position)] * len(row))
    sums = []
    for start, extra, row in zip(starts, extras, totals, strict=True):
        scale = load((start + size // 4).reinterpreted(DType.float32))
        products = [dot.finish(x).to(DType.float32) * scale for x in row]
        if has_zeros:
            total, zeros = load(extra.reinterpreted(DType.float32)), coding.zeros(panel, first)
            products = [multiply_add(-z, total, x) for x, z in zip(products, zeros, strict=True)]
        sums.append(products)
    return sums


def _multiply_unpacked(
    coding: Coding, dot: SmallCodeDot, sums: Pointer, sums_stride: Value, a: Pointer,
    row_offsets: Pointer, row_count: Value, panel: Panel, word_count: Value,
) -> None:  # fmt: skip
    """Whole tiles of int8 rows. They share a copy of each run: its lines, and then its scales."""
    span, run_words = Span(coding.lanes), coding.spec.run_words
    lines = run_words * 8 // coding.spec.bits
    run_size = (lines + 1) * coding.width
    piece_runs = _UNPACKED_BYTES // (4 * run_size)
    piece = scratch(sums, piece_runs * run_size)

    def places(line: Pointer) -> list[Pointer]:
        return [line + j for j in range(0, coding.width, coding.lanes)]

    with loop(0, row_count) as row:
        for place in places(sums + row * sums_stride):
            store(place, row.constant(0, DType.float32).spread(span.count), span)
    with loop(0, word_count, piece_runs * run_words) as begin:
        runs = minimum((word_count - begin) // run_words, begin.constant(piece_runs))
        with loop(0, runs) as run:
            first, copy = begin + run * run_words, piece + run * run_size
            parts = [*_fields(coding, panel, first), coding.scales(panel, first)]
            for number, line in enumerate(parts):
                for place, x in zip(places(copy + number * coding.width), line, strict=True):
                    store(place, x.bits(DType.float32), span)
        with loop(0, row_count, _TILE_ROWS) as top:
            starts = [a + load(row_offsets + top + i) for i in range(_TILE_ROWS)]
            results = [places(sums + (top + i) * sums_stride) for i in range(_TILE_ROWS)]
            with loop(0, runs) as run:
                *codes, scales = (
                    places(piece + run * run_size + n * coding.width) for n in range(lines + 1)
                )
                copied = ([load(x, span).bits(DType.int32) for x in line] for line in codes)
                run_sums = _byte_run(coding, dot, panel, starts, begin + run * run_words, copied)
                # The totals stay in memory: beside the integer sums they would spill.
                factors = [load(x, span) for x in scales]
                for row_results, row_sums in zip(results, run_sums, strict=True):
                    for place, part, scale in zip(row_results, row_sums, factors, strict=True):
                        store(place, multiply_add(part, scale, load(place, span)), span)


def _panel_functions(target: Target, coding: Coding, run_words: int) -> tuple[Any, Any]:
    span, dot = Span(coding.lanes), SmallCodeDot(target)

    @lanewise
    def multiply_packed(
        sums: Pointer, sums_stride: Value, a: Pointer, row_offsets: Pointer, row_count: Value,
        parts: tuple[Pointer, Pointer, Pointer], word_count: Value,
    ) -> None:  # fmt: skip
        panel, nothing = Panel(*parts), row_count.constant(0, DType.float32).spread(coding.lanes)
        if a.dtype is DType.int8 and coding.spec.bits < 8:
            done = where(row_count >= _FEWEST_UNPACKING_ROWS, row_count & -_TILE_ROWS, 0)
            with when(done > 0):
                rows_done = sums, sums_stride, a, row_offsets, done
                _multiply_unpacked(coding, dot, *rows_done, panel, word_count)
            sums, row_offsets = sums + done * sums_stride, row_offsets + done
            row_count -= done
        with when(row_count > 0):
            for rows in tiles_of(row_count, _TILE_ROWS):
                starts = [a + load(row_offsets + row) for row in rows]
                totals = [[Variable(nothing) for _ in range(coding.spec.vectors)] for _ in rows]
                with loop(0, word_count, run_words) as first:
                    coding.fetch_scales(panel, first + _AHEAD_BYTES // (4 * coding.width))
                    if a.dtype is DType.int8:
                        lines = _fields(coding, panel, first)
                        run = _byte_run(coding, dot, panel, starts, first, lines)
                    else:
                        end = minimum(first + run_words, word_count)
                        run = _float_run(coding, panel, starts, first, end)
                    scales = coding.scales(panel, first)
                    for total, part, scale in zip(chain(*totals), chain(*run), cycle(scales)):
                        total.value = multiply_add(part, scale, total.value)
                for row, row_totals in zip(rows, totals, strict=True):
                    for j, total in enumerate(row_totals):
                        store(sums + row * sums_stride + j * coding.lanes, total.value, span)

    @lanewise
    def decode(
        out: Pointer, parts: tuple[Pointer, Pointer, Pointer], first: Value, end: Value
    ) -> None:
        panel = Panel(*parts)
        with loop(first, end) as word:
            _fetch_ahead(coding, panel, word)
            line = out + (word - first) * (coding.per_word * coding.width)
            tables = (read(panel, word) for read in (coding.words, coding.zeros, coding.scales))
            for j, (words, zero, scale) in enumerate(zip(*tables, strict=True)):
                for position in range(coding.per_word):
                    place = line + (position * coding.width + j * coding.lanes)
                    store(place, coding.steps(words, position, zero) * scale, span)

    return multiply_packed, decode


def coded_panel_product(spec: BlockCoded, target: Target) -> Callable[..., None]:
    """Builds the function that multiplies any number of rows by one panel of codes."""
    target, coding = target.with_tile(spec.vectors), Coding(spec, target.lanes(DType.float32))
    per_word, panel_room = coding.per_word, Gemm.copied_bytes // 4
    multiply_packed, decode = _panel_functions(target, coding, spec.run_words)
    multiply = panel_product(target, prefetching=False)
    piece_words = panel_room // (coding.width * per_word)

    @lanewise
    def multiply_panel(
        sums: Pointer, sums_stride: Value, a: Pointer, row_offsets: Pointer, row_count: Value,
        parts: tuple[Pointer, Pointer, Pointer], word_count: Value,
    ) -> None:  # fmt: skip
        if spec.left is DType.int8:
            multiply_packed(sums, sums_stride, a, row_offsets, row_count, parts, word_count)
            return
        with branch(row_count <= _MOST_DECODING_ROWS) as (few, many):
            with few:
                multiply_packed(sums, sums_stride, a, row_offsets, row_count, parts, word_count)
            with many, loop(0, word_count, piece_words) as first:
                piece, one_run = scratch(sums, panel_room), scratch(row_offsets, 1)
                one, end = first.constant(1), minimum(first + piece_words, word_count)
                decode(piece, parts, first, end)
                store(one_run, first * per_word)
                multiply(
                    sums, sums_stride, first > 0, a, row_offsets, row_count, one > 0, one,
                    one_run, one, (end - first) * per_word, piece, piece,
                )  # fmt: skip

    return multiply_panel


def blockwise(spec: Blockwise, target: Target) -> Callable[..., int]:
    multiply_panel, block_words = coded_panel_product(spec, target), spec.block_words
    width = spec.vectors * target.lanes(DType.float32)
    block_room, most_rows = spec.block_bytes // 4, spec.most_rows

    def kernel(start: int, stop: int, args: Blockwise) -> int:
        sums, stride = scratch(pointer_to(0, float32), block_room), args.block_columns
        row_offsets = scratch(args.a_rows, most_rows)
        blocks = ceil_divide(args.words, block_words)
        column_blocks = ceil_divide(args.columns, args.block_columns)
        for item in range(start, stop):
            row_block, column_block = quotient_and_remainder(item, column_blocks)
            top, left = row_block * args.block_rows, column_block * args.block_columns
            height = min(args.block_rows, args.rows - top)
            right = min(left + args.block_columns, args.columns)
            for row in range(height):
                row_offsets[row] = offset_at(args.a_rows, top + row)
            for column in range(left, right, width):
                codes = args.codes + column * args.words * 4
                panel = codes, args.scales + column * blocks, args.zeros + column * blocks
                place = sums + (column - left)
                multiply_panel(place, stride, args.a, row_offsets, height, panel, args.words)
            error = call_closure(args.finish, sums, stride, 0, top, top + height, left, right)
            if error:
                return error
        return 0

    return kernel


def round_runs(spec: RoundRuns, target: Target) -> Callable[..., int]:
    """Rounds rows to int8, in the order in which shifts and masks take a word of codes apart."""
    size, per_byte = spec.size, spec.per_byte
    span, per_word = Span(size), 4 * per_byte
    order = [
        word + byte * per_byte + field
        for word in range(0, size, per_word)
        for field in range(per_byte)
        for byte in range(4)
    ]

    @lanewise
    def round_run(out: Pointer, x: Pointer) -> None:
        values = load(x, span)
        peak = across_maximum(abs(values))
        levels = rint(values * where(peak > _SMALLEST_PEAK, 127 / peak, 0))
        ordered = levels.to(DType.int8).shuffle(order)
        store(out, ordered, span)
        scale, after = peak / 127, (out + size).reinterpreted(DType.float32)
        store(after, scale)
        if spec.zero:
            start = SmallCodeDot(target).sum_of(ordered, -spec.zero)
            store(after.reinterpreted(DType.int32) + 1, start)
        else:
            store(after + 1, scale * across_add(levels))

    def kernel(start: int, stop: int, args: RoundRuns) -> int:
        for run in range(start, stop):
            round_run(args.out + run * (size + 8), args.x + run * size)
        return 0

    return kernel
