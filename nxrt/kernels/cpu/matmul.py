"""Matrix products and convolutions: the blocking loops around the microkernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.arithmetic import quotient_and_remainder
from nxrt.kernels.cpu.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.memory import call_closure, full_span, load_strided, scratch, span_of, store
from nxrt.target import COPIED_PANEL_BYTES, MAX_BLOCK_BYTES, MAX_BLOCK_ROWS, Target


def matmul(target: Target, dtype: DType, packed: bool) -> Callable[..., int]:
    """`b` is in panels if `packed`; otherwise each panel is copied as it is needed.

    A row of `a` is `segment_count` runs of `depth` elements: one for a matrix, and one for each
    line of a convolution's window.
    """
    width = target.tile_columns(dtype)
    block_room = MAX_BLOCK_BYTES // dtype.itemsize
    panel_room = 1 if packed else COPIED_PANEL_BYTES // dtype.itemsize
    multiply = panel_product(target, prefetching=packed)

    def kernel(
        start: int, stop: int, finish: Any,
        a: Any, a_batches: Any, a_rows: Any, segments: Any,
        b: Any, b_batches: Any, b_row_stride: int, b_column_stride: int,
        rows: int, columns: int, segment_count: int, depth: int,
        block_rows: int, block_columns: int, block_segments: int, block_depth: int,
    ) -> int:  # fmt: skip
        sums, copied = scratch(a, block_room), scratch(a, panel_room)
        row_offsets = scratch(a_rows, MAX_BLOCK_ROWS)
        row_blocks, column_blocks = (
            ceil_divide(rows, block_rows),
            ceil_divide(columns, block_columns),
        )
        whole_depth = segment_count * depth
        for item in range(start, stop):
            rest, column_block = quotient_and_remainder(item, column_blocks)
            batch, row_block = quotient_and_remainder(rest, row_blocks)
            top, left = row_block * block_rows, column_block * block_columns
            height, right = min(block_rows, rows - top), min(left + block_columns, columns)
            if item == start or column_block == 0:
                for row in range(height):
                    row_offsets[row] = offset_at(a_rows, top + row)
            a_matrix, b_matrix = a + offset_at(a_batches, batch), b + offset_at(b_batches, batch)
            next_block = b_matrix + right * whole_depth
            if right == columns:
                next_block = b + offset_at(b_batches, batch + (row_block == row_blocks - 1))

            for segment in range(0, segment_count, block_segments):
                runs = min(block_segments, segment_count - segment)
                for k in range(0, max(depth, 1), block_depth):
                    length, passed = min(block_depth, depth - k), segment * depth + k
                    for column in range(left, right, width):
                        panel = b_matrix + (column * whole_depth + passed * width)
                        if column + width < right:
                            next_panel = panel + width * whole_depth
                        elif passed + runs * length < whole_depth:
                            next_panel = panel + (
                                (left - column) * whole_depth + runs * length * width
                            )
                        else:
                            next_panel = next_block
                        if not packed:
                            panel, span = copied, span_of(width, columns - column)
                            corner = b_matrix + (passed * b_row_stride + column * b_column_stride)
                            for line in range(runs * length):
                                values = load_strided(
                                    corner + line * b_row_stride, b_column_stride, span
                                )
                                store(copied + line * width, values, full_span(width))
                        multiply(
                            sums + (column - left), block_columns, passed > 0,
                            a_matrix + k, row_offsets, height, 1, segments + segment, runs, length,
                            panel, next_panel,
                        )  # fmt: skip
            error = call_closure(finish, sums, block_columns, batch, top, top + height, left, right)
            if error:
                return error
        return 0

    return kernel
