"""GEMM by Winograd's inner product (1968), which trades multiplications for additions:

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

Sums of `a0 a1` depend only on the row, and those of `b0 b1` only on the column, so both are cheap.
Two of every four terms are paired in this way. That leaves three multiply-adds of four, and the
additions run on units that a plain product leaves idle. Every other pair has its signs flipped, so
that the unwanted sums stay small also for inputs of one sign.

`a0 + b1` rounds the smaller operand away, so each block of a row is first scaled to the size of the
weights, by a power of two. A row that no scale suits is multiplied directly.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.halves import widen_panel
from nxrt.kernels.cpu.gemm.matmul import stream_at
from nxrt.kernels.cpu.gemm.scaled_rows import CHUNK, HEADER, ROWS, scale_rows, tile_size
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at
from nxrt.kernels.dsl.arithmetic import multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, prefetch, store
from nxrt.kernels.dsl.native import address_of, pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.shuffles import pinned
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
    where,
)
from nxrt.kernels.math.narrow import widened
from nxrt.kernels.specs.inner_product import InnerProduct
from nxrt.target import Target

_LINE_BYTES = 64
_STRIP = InnerProduct.strip


def _in_turn(x: Value, *kept: Value) -> Value:
    """`x`, computed here and in a register other than those of `kept`.

    All units are busy, so the order of instructions matters: LLVM's own costs 10%.
    """
    if "fma" not in current_target().features:
        return x
    signature = ir.FunctionType(x.llvm.type, [x.llvm.type] * (1 + len(kept)))
    operands, constraints = [x.llvm, *(y.llvm for y in kept)], "=v,0" + ",v" * len(kept)
    return x.holding(x.builder.asm(signature, "", constraints, operands, side_effect=True))


def _add_chunk(totals: list[list[Variable]], a: Pointer, b: Pointer, span: Span) -> None:
    """The microkernel: adds eight terms to each sum of a tile."""
    vectors = len(totals[0])

    def weights(k: int) -> list[Value]:
        return [load(b + (k * vectors + j) * span.count, span) for j in range(vectors)]

    def factor(row: int, k: int) -> Value:
        return load(a + (row * CHUNK + k)).spread(span.count)

    def accumulate(total: Variable, x: Value, y: Value, subtracts: bool = False) -> None:
        total.value = _in_turn(multiply_add(-x if subtracts else x, y, total.value), x, y)

    for k, is_flipped in ((0, False), (4, True)):
        b0, b1 = weights(k), weights(k + 1)
        for i, row in enumerate(totals):
            a0, a1 = factor(i, k), factor(i, k + 1)
            _in_turn(a0, a1)  # Both loads come first.
            for j in range(0, vectors, 2):
                xs, ys = (
                    [_in_turn(x - w if is_flipped else x + w) for w in line[j : j + 2]]
                    for x, line in ((a0, b1), (a1, b0))
                )
                for total, x, y in zip(row[j:], xs, ys, strict=False):
                    accumulate(total, x, y, is_flipped)
        for plain in (k + 2, k + 3):
            columns = weights(plain)
            for i, row in enumerate(totals):
                x = factor(i, plain)
                for total, w in zip(row, columns, strict=True):
                    accumulate(total, x, w)


def _panel_stages(span: Span, width: int, right: DType) -> tuple[Callable[..., None], ...]:
    per_line = _LINE_BYTES // right.itemsize
    places, chunk_lines = range(0, width, span.count), CHUNK * width // per_line

    def add_chunks(
        totals: list[list[Variable]], starts: list[Pointer], chunks: Value, pace: Value,
        fetch: Callable[[Pointer], None],
    ) -> None:  # fmt: skip
        """`starts` are the rows, the panel and the next one. Indexing them would cost 3%."""
        cursors = [Variable(address_of(x)) for x in starts]
        end = cursors[0].value + chunks * (4 * CHUNK * ROWS)
        with repeat_while(lambda: cursors[0].value != end):
            a, b, upcoming = (
                pinned(pointer_to(x.value, start.dtype))
                for x, start in zip(cursors, starts, strict=True)
            )
            fetch(upcoming)
            _add_chunk(totals, a, b, span)
            moved = a + CHUNK * ROWS, b + CHUNK * width, upcoming + pace
            for cursor, x in zip(cursors, moved, strict=True):
                cursor.value = address_of(x)

    def fetch(upcoming: Pointer, first: int, last: int) -> None:
        for line in range(first, last):
            prefetch(upcoming + line * per_line)

    @lanewise
    def multiply(
        sums: Pointer, accumulate: Value, scaled: Pointer, tiles: Value, chunks: Value,
        panel: Pointer, column_pairs: Pointer, next_panel: Pointer, *streams: tuple[Pointer, Value],
    ) -> None:  # fmt: skip
        """Meanwhile it fetches `next_panel` at an even pace, and the epilogue's `streams`."""
        pace = ceil_divide(tiles.constant(CHUNK * width), tiles)
        if right is not sums.dtype:
            halves, panel = panel, scratch(sums, InnerProduct.block_depth * width)
            widen_panel(panel, halves, right, where(tiles > 0, chunks * (CHUNK * width), 0), width)

        def fetch_little(upcoming: Pointer) -> None:
            fetch(upcoming, 0, -(-chunk_lines // 8))

        def fetch_more(upcoming: Pointer) -> None:
            fetch(upcoming, 0, -(-chunk_lines // 4))
            with when(tiles < 4, likely=False):
                fetch(upcoming, -(-chunk_lines // 4), chunk_lines)

        with loop(0, tiles) as tile:
            for matrix, row_bytes in streams:
                with when(row_bytes != 0):
                    for i in range(ROWS):
                        for offset in range(0, 4 * width, _LINE_BYTES):
                            prefetch(matrix + (tile * ROWS + i) * row_bytes + offset)
            header = scaled + tile * tile_size(chunks)
            starts = [-load(column_pairs + j, span) for j in places]
            totals = [[Variable(x - load(header + i)) for x in starts] for i in range(ROWS)]
            operands = [header + HEADER, panel, next_panel + tile * chunks * pace]
            # The fewer the tiles, the more lines each must fetch. A needless prefetch costs 2%.
            with branch(tiles >= 8) as (many, few):
                with many:
                    add_chunks(totals, operands, chunks, pace, fetch_little)
                with few:
                    add_chunks(totals, operands, chunks, pace, fetch_more)
            corner = sums + tile * (ROWS * _STRIP)
            earlier = [[Variable(starts[0].constant(0)) for _ in places] for _ in totals]
            with when(accumulate):
                for i, row in enumerate(earlier):
                    for j, part in zip(places, row, strict=True):
                        part.value = load(corner + (i * _STRIP + j), span)
            for i in range(ROWS):
                inverse = load(header + (ROWS + i))
                for j, total, part in zip(places, totals[i], earlier[i], strict=True):
                    result = multiply_add(total.value, inverse, part.value)
                    store(corner + (i * _STRIP + j), result, span)

    @lanewise
    def multiply_directly(
        sums: Pointer, row: Pointer, chunk_offsets: Pointer, chunks: Value,
        panel: Pointer, next_panel: Pointer,
    ) -> None:  # fmt: skip
        whole, zeros = Span(width), chunks.constant(0, sums.dtype).spread(width)
        totals = [Variable(zeros) for _ in range(8 // len(places))]
        with loop(0, chunks) as chunk:
            a, passed = row + load(chunk_offsets + chunk), chunk * (CHUNK * width)
            for line in range(chunk_lines):
                prefetch(next_panel + passed + line * per_line)
            for k in range(CHUNK):
                total, weights = totals[k % len(totals)], load(panel + passed + k * width, whole)
                total.value = multiply_add(load(a + k), widened(weights, right), total.value)
        result = sum((total.value for total in totals[1:]), totals[0].value)
        store(sums, result + load(sums, whole), whole)

    return multiply, multiply_directly


def inner_product(spec: InnerProduct, target: Target) -> Callable[..., int]:
    width, most_rows = target.tile_columns(spec.dtype), spec.most_rows
    sums_room, chunk_room = spec.block_bytes // 4, spec.block_depth // CHUNK
    scaled_room, offset_room = most_rows * (HEADER // ROWS + spec.block_depth), most_rows + 2 * ROWS
    multiply, multiply_directly = _panel_stages(Span(target.lanes(spec.dtype)), width, spec.right)

    def kernel(start: int, stop: int, args: InnerProduct) -> int:
        rows, columns, depth = args.rows, args.columns, args.depth
        sums, scaled = scratch(args.a, sums_room), scratch(args.a, scaled_room)
        row_offsets, direct = scratch(args.a_rows, offset_room), scratch(args.a_rows, most_rows)
        chunk_offsets = scratch(args.a_rows, chunk_room)
        column_blocks = ceil_divide(columns, args.block_columns)
        padded_columns = ceil_divide(columns, width) * width
        # With one block of depth, a strip is finished before the next begins.
        strip_rows = args.block_rows if depth > args.block_length else 0
        for item in range(start, stop):
            row_block, column_block = quotient_and_remainder(item, column_blocks)
            top, left = row_block * args.block_rows, column_block * args.block_columns
            height = min(args.block_rows, rows - top)
            right = min(left + args.block_columns, columns)
            for row in range(height + 2 * ROWS):
                row_offsets[row] = offset_at(args.a_rows, top + min(row, height - 1))
            out, out_stride = stream_at(args.out, args.out_rows, 0, top, rows)
            addends, added_stride = stream_at(args.residual, args.residual_rows, 0, top, rows)
            tiles = ceil_divide(height, ROWS)
            column_pairs, segment, within = args.terms + 1, 0, 0
            for k in range(0, depth, args.block_length):
                length = min(args.block_length, depth - k)
                chunks, is_last = length // CHUNK, k + length == depth
                for chunk in range(chunks):
                    chunk_offsets[chunk] = args.segments[segment] + within
                    within += CHUNK
                    if within == args.segment_length:
                        segment, within = segment + 1, 0
                direct_rows = scale_rows(
                    scaled, direct, args.a, row_offsets, height, chunk_offsets, chunks,
                    args.terms[0],
                )  # fmt: skip
                for column in range(left, right, width):
                    panel = args.b + (column * depth + k * width)
                    if column + width < right:
                        next_panel = panel + width * depth
                    elif not is_last:
                        next_panel = args.b + (left * depth + (k + length) * width)
                    else:
                        next_panel = args.b + (right if right < columns else 0) * depth
                    first = (column - left) & -_STRIP
                    strip = sums + first * strip_rows
                    corner = strip + (column - left - first)
                    multiply(
                        corner, k > 0, scaled, tiles, chunks,
                        panel, column_pairs + column, next_panel,
                        (out + column * args.out_itemsize, out_stride * is_last),
                        (addends + column * args.out_itemsize, added_stride * is_last),
                    )  # fmt: skip
                    for i in range(direct_rows):
                        row = direct[i]
                        multiply_directly(
                            corner + row * _STRIP, args.a + row_offsets[row],
                            chunk_offsets, chunks, panel, next_panel,
                        )  # fmt: skip
                    end = min(left + first + _STRIP, right)
                    if is_last and column + width >= end:
                        error = call_closure(
                            args.finish, strip, _STRIP, 0, top, top + height, left + first, end
                        )
                        if error:
                            return error
                column_pairs += padded_columns
        return 0

    return kernel
