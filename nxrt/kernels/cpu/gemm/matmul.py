"""Matrix products and convolutions: the blocking loops around the microkernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.transpose import transposer
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, load_strided, store
from nxrt.kernels.dsl.native import pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, branch, loop, when, where
from nxrt.target import COPIED_PANEL_BYTES, MAX_BLOCK_BYTES, MAX_BLOCK_ROWS, Target


@lanewise
def _stream_at(
    matrix: Pointer, table: Pointer, batch: Value, row: Value, rows: Value
) -> tuple[Pointer, Value]:
    """Where a row of results goes, in bytes, and about how far on the next one is."""
    place = matrix.reinterpreted(DType.uint8) + offset_at(table, batch * rows + row)
    return place, where(load(table) > 0, load(table + 2), 0)


def _panel_copier(target: Target, dtype: DType, width: int) -> Callable[..., None]:
    transpose = transposer(target, dtype)

    @lanewise
    def copy(
        panel: Pointer, b: Pointer, row_stride: Value, step: Value, rows: Value, count: Value
    ) -> None:
        with branch((row_stride == 1) & (count == width)) as (is_transposed, otherwise):
            with is_transposed:
                transpose(panel, count.constant(width), b, step, count.constant(width), rows)
            with otherwise, loop(0, rows) as row:
                values = load_strided(b + row * row_stride, step, Span(width, count))
                store(panel + row * width, values, Span(width))

    return copy


def _extra_lines(target: Target, operands: tuple[DType, DType]) -> Callable[..., None]:
    """Builds the function that adds the lines which `SafePairs` has set apart."""
    multiply, line = panel_product(target.with_tile(1), False, operands), target.vector_bytes

    @lanewise
    def add(
        sums: Pointer, stride: Value, a: Pointer, row_offsets: Pointer, height: Value,
        segments: Pointer, count: Value, end_of_panels: Pointer, strip: Value, strips: Value,
    ) -> None:  # fmt: skip
        if operands[0] is not DType.uint8 or not target.sums_byte_pairs:
            return
        table, one = end_of_panels.reinterpreted(DType.int64), count.constant(1)
        lines = end_of_panels + (8 * load(table + strips * count) - line * load(table))
        yes = one > 0
        with loop(0, count) as segment:
            first, last = (load(table + (strip * count + segment + i)) for i in (0, 1))
            with when(first < last):
                multiply(
                    sums, stride, yes, a + load(segments + segment), row_offsets, height, yes, one,
                    table + first, last - first, 4 * one, lines + first * line, lines,
                )  # fmt: skip

    return add


def matmul(
    target: Target, operands: tuple[DType, DType], dtype: DType, packed: bool, vectors: int
) -> Callable[..., int]:
    """`b` is in panels if `packed`; otherwise each panel is copied as it is needed.

    A row of `a` is `segment_count` runs of `depth` elements: one for a matrix, and one for each
    line of a convolution's window. `out` and `residual` only say what to fetch for the epilogue.
    """
    target = target.with_tile(vectors)
    if operands[0] is DType.uint8 and target.sums_byte_pairs:
        # Summing the pairs takes two more registers.
        target = replace(target, tile_heights=tuple(n - 1 for n in target.tile_heights))
    width, size, number = target.tile_columns(dtype), dtype.itemsize, dtype.storage.type
    block_room, lanes = MAX_BLOCK_BYTES // size, target.lanes(dtype)
    panel_room, tile_rows = 1 if packed else COPIED_PANEL_BYTES // size, target.tile_rows
    multiply = panel_product(target, packed, operands)
    copy, add_extra_lines = (
        _panel_copier(target, operands[1], width),
        _extra_lines(target, operands),
    )

    def kernel(
        start: int, stop: int, finish: Any,
        a: Any, a_batches: Any, a_rows: Any, segments: Any,
        b: Any, b_batches: Any, b_row_stride: int, b_column_stride: int,
        out: Any, out_rows: Any, out_size: int, residual: Any, residual_rows: Any,
        rows: int, columns: int, segment_count: int, depth: int,
        block_rows: int, block_columns: int, block_segments: int, block_depth: int,
    ) -> int:  # fmt: skip
        sums, copied = scratch(pointer_to(0, number), block_room), scratch(b, panel_room)
        row_offsets = scratch(a_rows, MAX_BLOCK_ROWS)
        row_blocks, column_blocks = (
            ceil_divide(rows, block_rows),
            ceil_divide(columns, block_columns),
        )
        whole_depth, panels = segment_count * depth, ceil_divide(columns, width)
        for item in range(start, stop):
            rest, column_block = quotient_and_remainder(item, column_blocks)
            batch, row_block = quotient_and_remainder(rest, row_blocks)
            top, left = row_block * block_rows, column_block * block_columns
            height, right = min(block_rows, rows - top), min(left + block_columns, columns)
            if item == start or column_block == 0:
                for row in range(height):
                    row_offsets[row] = offset_at(a_rows, top + row)
            a_matrix, b_matrix = a + offset_at(a_batches, batch), b + offset_at(b_batches, batch)
            results, out_stride = _stream_at(out, out_rows, batch, top, rows)
            addends, residual_stride = _stream_at(residual, residual_rows, batch, top, rows)
            next_block = b_matrix + right * whole_depth
            if right == columns:
                next_block = b + offset_at(b_batches, batch + (row_block == row_blocks - 1))

            for segment in range(0, segment_count, block_segments):
                runs = min(block_segments, segment_count - segment)
                for k in range(0, max(depth, 1), block_depth):
                    length, passed = min(block_depth, depth - k), segment * depth + k
                    is_last = passed + runs * length >= whole_depth
                    for column in range(left, right, width):
                        panel = b_matrix + (column * whole_depth + passed * width)
                        if column + width < right:
                            next_panel = panel + width * whole_depth
                        elif not is_last:
                            next_panel = panel + (
                                (left - column) * whole_depth + runs * length * width
                            )
                        else:
                            next_panel = next_block
                        if not packed:
                            panel, count = copied, min(width, columns - column)
                            corner = b_matrix + (passed * b_row_stride + column * b_column_stride)
                            copy(
                                copied, corner, b_row_stride, b_column_stride, runs * length, count
                            )
                        multiply(
                            sums + (column - left), block_columns, passed > 0,
                            a_matrix + k, row_offsets, height, rows <= tile_rows, 1,
                            segments + segment, runs, length, panel, next_panel,
                            (results + column * out_size, out_stride * is_last),
                            (addends + column * out_size, residual_stride * is_last),
                        )  # fmt: skip
            end = b + panels * width * whole_depth
            for column in range(left, right, lanes):
                add_extra_lines(
                    sums + (column - left), block_columns, a_matrix, row_offsets, height, segments,
                    segment_count, end, column // lanes, panels * vectors,
                )  # fmt: skip
            error = call_closure(finish, sums, block_columns, batch, top, top + height, left, right)
            if error:
                return error
        return 0

    return kernel
