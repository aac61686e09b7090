"""Matrix products, and so convolutions. Generated functions read the operands and finish a sum.

A thread that falls outside an operand reads its last row or column instead, and drops the result.
The options with `_along_` say which way memory runs, so that a warp's accesses coalesce.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda

from nxrt.dtypes import DType
from nxrt.kernels.cuda.operations import find
from nxrt.kernels.cuda.tracing import inlined, shared_array

add, multiply_add = find("add"), find("multiply_add")


@inlined
def corner(rows: int, columns: int, height: int, width: int) -> tuple[int, int, int]:
    """The batch, first row and first column of this block's piece of the result."""
    across, down = (columns + width - 1) // width, (rows + height - 1) // height
    rest = cuda.blockIdx.x // across
    batch = rest // down
    return batch, (rest - batch * down) * height, (cuda.blockIdx.x - rest * across) * width


def tiled(
    generated: Any,
    *,
    threads: int,
    each: int,
    dtype: DType,
    left_along_depth: bool,
    right_along_depth: bool,
    result_along_rows: bool,
) -> Callable[..., None]:
    """A square of threads keeps `each` by `each` sums apiece, over slabs in shared memory."""
    left, right, finish = generated.left, generated.right, generated.finish
    kind, side = dtype.storage.type, math.isqrt(threads)
    tile, count = side * each, each * each
    slab_shape = side, tile + 1  # The odd length spreads a column over the memory banks.

    def kernel(arguments: Any) -> None:
        rows, columns, depth = arguments[0], arguments[1], arguments[2]
        batch, top, start = corner(rows, columns, tile, tile)
        slow, fast = cuda.threadIdx.x // side, cuda.threadIdx.x % side
        left_k, left_row = (fast, slow) if left_along_depth else (slow, fast)
        right_k, right_column = (fast, slow) if right_along_depth else (slow, fast)
        row, column = (fast, slow) if result_along_rows else (slow, fast)
        left_slab = shared_array(slab_shape, kind)
        right_slab = shared_array(slab_shape, kind)
        next_left, next_right = cuda.local.array(each, kind), cuda.local.array(each, kind)
        sums = cuda.local.array((each, each), kind)
        for i in range(each):
            for j in range(each):
                sums[i, j] = kind(0)

        # Each pass multiplies the slabs of the pass before, while its own loads are in flight.
        for first in range(0, depth + side, side):
            if first < depth:
                for i in range(each):
                    at_row = min(top + left_row + i * side, rows - 1)
                    next_left[i] = left(arguments, batch, at_row, min(first + left_k, depth - 1))
                for j in range(each):
                    at_column = min(start + right_column + j * side, columns - 1)
                    at_k = min(first + right_k, depth - 1)
                    next_right[j] = right(arguments, batch, at_column, at_k)
            if first > 0:
                for k in range(side):
                    for i in range(each):
                        for j in range(each):
                            a, b = left_slab[k, row + i * side], right_slab[k, column + j * side]
                            sums[i, j] = multiply_add(a, b, sums[i, j])
            cuda.syncthreads()
            for i in range(each):
                a = next_left[i] if first + left_k < depth else kind(0)
                b = next_right[i] if first + right_k < depth else kind(0)
                left_slab[left_k, left_row + i * side] = a
                right_slab[right_k, right_column + i * side] = b
            cuda.syncthreads()

        # A long `finish` is not unrolled. Indexing `sums` from it would cost them their registers.
        results = cuda.local.array(count, kind)
        for i in range(each):
            for j in range(each):
                results[i * each + j] = sums[i, j]
        for i in range(count):
            at_row, at_column = top + row + i // each * side, start + column + i % each * side
            if at_row < rows and at_column < columns:
                finish(arguments, batch, at_row, at_column, results[i])

    return kernel


def few_rows(
    generated: Any, *, threads: int, each: int, width: int, dtype: DType, right_along_depth: bool
) -> Callable[..., None]:
    """A block takes `each` rows by `width` columns, and its threads share out the depth."""
    left, right, finish = generated.left, generated.right, generated.finish
    kind, parts = dtype.storage.type, threads // width
    partial_shape = each, parts, width + 1

    def kernel(arguments: Any) -> None:
        rows, columns, depth = arguments[0], arguments[1], arguments[2]
        batch, top, start = corner(rows, columns, each, width)
        thread = cuda.threadIdx.x
        part = thread % parts if right_along_depth else thread // width
        column = thread // parts if right_along_depth else thread % width
        partial = shared_array(partial_shape, kind)
        sums = cuda.local.array(each, kind)
        for i in range(each):
            sums[i] = kind(0)
        for k in range(part, depth, parts):
            b = right(arguments, batch, min(start + column, columns - 1), k)
            for i in range(each):
                a = left(arguments, batch, min(top + i, rows - 1), k)
                sums[i] = multiply_add(a, b, sums[i])
        for i in range(each):
            partial[i, part, column] = sums[i]
        cuda.syncthreads()
        for i in range(part, each, parts):
            total = kind(0)
            for other in range(parts):
                total = add(total, partial[i, other, column])
            if top + i < rows and start + column < columns:
                finish(arguments, batch, top + i, start + column, total)

    return kernel
