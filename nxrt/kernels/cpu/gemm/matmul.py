"""GEMM, and so convolution: the blocking loops around the microkernel, as in BLIS.

for each item, a block of rows and columns:
    for each block of the depth:
        round a[rows, depth] to int16            # only for `MatmulI16`, in `int16.py`
        for each panel of the block's columns:
            sums += a[rows, depth] @ panel       # the microkernel, in `tile.py`
    finish(sums)                                 # the generated epilogue, which stores them
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.halves import half_panel_product
from nxrt.kernels.cpu.gemm.int16 import block_rounding
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.transpose import transposer
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, load_strided, store
from nxrt.kernels.dsl.native import pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, branch, loop, when, where
from nxrt.kernels.specs.gemm import Matmul, MatmulHalves, MatmulI16
from nxrt.target import Target


@lanewise
def stream_at(
    matrix: Pointer, table: Pointer, batch: Value, row: Value, rows: Value
) -> tuple[Pointer, Value]:
    """The address of a row that the epilogue will touch, and the stride to the next, in bytes."""
    place = matrix + offset_at(table, batch * rows + row)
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
    """Builds the function that adds the weights which `SafePairs` moved behind the panels."""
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


def matmul(spec: Matmul, target: Target) -> Callable[..., int]:
    dtype, packed, vectors = spec.dtype, spec.packed, spec.vectors
    target, operands = target.with_tile(vectors), (spec.left, spec.right)
    if spec.left is DType.uint8 and target.sums_byte_pairs:
        # Summing the pairs takes two more registers.
        target = replace(target, tile_heights=tuple(n - 1 for n in target.tile_heights))
    width, size, number = target.tile_columns(dtype), dtype.itemsize, dtype.storage.type
    block_room, most_rows, lanes = spec.block_bytes // size, spec.most_rows, target.lanes(dtype)
    panel_room, tile_rows = 1 if packed else spec.copied_bytes // size, target.tile_rows
    if rounds := isinstance(spec, MatmulI16):
        operands, panel_room = (DType.int16, DType.int16), most_rows * MatmulI16.row_room
    multiply = panel_product(target, packed, operands)
    if isinstance(spec, MatmulHalves):
        multiply = half_panel_product(spec, target)
    round_block, add_infinities = block_rounding(spec, target)
    copy, add_extra_lines = _panel_copier(target, spec.right, width), _extra_lines(target, operands)

    def kernel(start: int, stop: int, args: Matmul) -> int:
        rows, columns, depth, stride = args.rows, args.columns, args.depth, args.block_columns
        sums, copied = scratch(pointer_to(0, number), block_room), scratch(args.b, panel_room)
        row_offsets = scratch(args.a_rows, most_rows)
        row_blocks = ceil_divide(rows, args.block_rows)
        column_blocks = ceil_divide(columns, args.block_columns)
        whole_depth, panels = args.segment_count * depth, ceil_divide(columns, width)
        panel_depth = args.b_column_stride if rounds else whole_depth
        for item in range(start, stop):
            rest, column_block = quotient_and_remainder(item, column_blocks)
            batch, row_block = quotient_and_remainder(rest, row_blocks)
            top, left = row_block * args.block_rows, column_block * args.block_columns
            height = min(args.block_rows, rows - top)
            right = min(left + args.block_columns, columns)
            if item == start or column_block == 0:
                for row in range(height):
                    row_offsets[row] = offset_at(args.a_rows, top + row)
            a = args.a + offset_at(args.a_batches, batch)
            b = args.b + offset_at(args.b_batches, batch)
            out, out_stride = stream_at(args.out, args.out_rows, batch, top, rows)
            addends, added_stride = stream_at(args.residual, args.residual_rows, batch, top, rows)
            next_block = b + right * panel_depth
            if right == columns:
                next_batch = batch + (row_block == row_blocks - 1)
                next_block = args.b + offset_at(args.b_batches, next_batch)

            line = 0
            for segment in range(0, args.segment_count, args.block_segments):
                runs = min(args.block_segments, args.segment_count - segment)
                for k in range(0, max(depth, 1), args.block_depth):
                    length, passed = min(args.block_depth, depth - k), segment * depth + k
                    is_last = passed + runs * length >= whole_depth
                    given = (a + k, row_offsets, args.segments + segment, runs, length)
                    used, lines, has_infinity = round_block(copied, given, height)
                    source, offsets, starts, used_runs, used_length = used
                    for column in range(left, right, width):
                        panel = b + (column * panel_depth + line * width)
                        if column + width < right:
                            next_panel = panel + width * panel_depth
                        elif not is_last:
                            next_panel = panel + ((left - column) * panel_depth + lines * width)
                        else:
                            next_panel = next_block
                        if not packed:
                            panel, count = copied, min(width, columns - column)
                            down, across = args.b_row_stride, args.b_column_stride
                            corner = b + (passed * down + column * across)
                            copy(copied, corner, down, across, runs * length, count)
                        tile = sums + (column - left)
                        multiply(
                            tile, stride, passed > 0, source, offsets, height, rows <= tile_rows, 1,
                            starts, used_runs, used_length, panel, next_panel,
                            (out + column * args.out_itemsize, out_stride * is_last),
                            (addends + column * args.out_itemsize, added_stride * is_last),
                        )  # fmt: skip
                        add_infinities(tile, stride, given, height, panel, has_infinity)
                    line += lines
            end = args.b + panels * width * whole_depth
            for column in range(left, right, lanes):
                add_extra_lines(
                    sums + (column - left), stride, a, row_offsets, height, args.segments,
                    args.segment_count, end, column // lanes, panels * vectors,
                )  # fmt: skip
            error = call_closure(args.finish, sums, stride, batch, top, top + height, left, right)
            if error:
                return error
        return 0

    return kernel
