"""Matrix products, and so convolutions. Generated functions read the operands and finish a sum.

A thread that falls outside an operand reads its last row or column instead, and drops the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from nxrt.kernels.cuda.operations import corner, find, thread_among
from nxrt.kernels.cuda.tracing import inlined, shared_array, unroll
from nxrt.kernels.specs.cuda import FewRows, Tiled

add, multiply_add = find("add"), find("multiply_add")


def _place_in_slab(tile: int, slab_depth: int, along_depth: bool) -> Any:
    """Gives the row or column, and the depth, of the element that a slab's nth load takes."""

    @inlined
    def place(number: int) -> tuple[int, int]:
        if along_depth:
            return number // slab_depth, number % slab_depth
        return number % tile, number // tile

    return place


def tiled(spec: Tiled, generated: Any) -> Callable[..., None]:
    """A block with several squares of threads shares out the depth of each slab among them."""
    threads, each, side, slab_depth = spec.threads, spec.each, spec.side, spec.slab_depth
    stretch, result_along_rows = spec.stretch, spec.result_along_rows
    left, right, finish = generated.left, generated.right, generated.finish
    kind, tile, squares = spec.dtype.storage.type, side * each, threads // (side * side)
    loads, steps = tile * slab_depth // threads, slab_depth // squares
    left_place = _place_in_slab(tile, slab_depth, spec.left_along_depth)
    right_place = _place_in_slab(tile, slab_depth, spec.right_along_depth)
    # Padding spreads a column over the memory banks. The slabs' keeps a thread's reads aligned.
    pitch, sums_pitch = tile + each, tile + 1
    right_slab, square_size = slab_depth * pitch, tile * sums_pitch
    room = max(2 * right_slab, squares * square_size)

    def kernel(args: Tiled) -> None:
        rows, columns, depth = args.rows, args.columns, args.depth
        batch, top, start = corner(rows, columns, tile, tile)
        thread = thread_among(threads)
        square = thread // (side * side)
        row, column = thread // side % side * each, thread % side * each
        shared = shared_array(room, kind)
        next_left, next_right = cuda.local.array(loads, kind), cuda.local.array(loads, kind)
        sums, settled = cuda.local.array((each, each), kind), cuda.local.array((each, each), kind)
        for i in range(each):
            for j in range(each):
                sums[i, j] = settled[i, j] = kind(0)

        # Each pass multiplies the slabs of the pass before, while its own loads are in flight.
        for first in range(0, depth + slab_depth, slab_depth):
            if first < depth:
                for i in range(loads):
                    outer, k = left_place(thread + i * threads)
                    at, k = min(top + outer, rows - 1), min(first + k, depth - 1)
                    next_left[i] = left(args, batch, at, k)
                for i in range(loads):
                    outer, k = right_place(thread + i * threads)
                    at, k = min(start + outer, columns - 1), min(first + k, depth - 1)
                    next_right[i] = right(args, batch, at, k)
            if first > 0:
                for step in range(steps):
                    line = (square * steps + step) * pitch
                    for i in range(each):
                        for j in range(each):
                            a, b = shared[line + row + i], shared[right_slab + line + column + j]
                            sums[i, j] = multiply_add(a, b, sums[i, j])
                    unroll()
                if stretch and first % stretch == 0:
                    for i in range(each):
                        for j in range(each):
                            settled[i, j], sums[i, j] = add(settled[i, j], sums[i, j]), kind(0)
            cuda.syncthreads()
            if first < depth:
                for i in range(loads):
                    outer, k = left_place(thread + i * threads)
                    shared[k * pitch + outer] = next_left[i] if first + k < depth else kind(0)
                    outer, k = right_place(thread + i * threads)
                    b = next_right[i] if first + k < depth else kind(0)
                    shared[right_slab + k * pitch + outer] = b
                cuda.syncthreads()

        # The sums change hands, so that neighbouring threads finish neighbouring elements.
        for i in range(each):
            for j in range(each):
                place = square * square_size + (row + i) * sums_pitch + column + j
                shared[place] = add(settled[i, j], sums[i, j]) if stretch else sums[i, j]
        cuda.syncthreads()
        for number in range(thread, tile * tile, threads):
            slow, fast = number // tile, number % tile
            i, j = (fast, slow) if result_along_rows else (slow, fast)
            if top + i < rows and start + j < columns:
                total = shared[i * sums_pitch + j]
                for other in range(1, squares):
                    total = add(total, shared[other * square_size + i * sums_pitch + j])
                finish(args, batch, top + i, start + j, total)

    return kernel


def few_rows(spec: FewRows, generated: Any) -> Callable[..., None]:
    threads, each, width = spec.threads, spec.each, spec.width
    stretch, right_along_depth = spec.stretch, spec.right_along_depth
    left, right, finish = generated.left, generated.right, generated.finish
    kind, parts = spec.dtype.storage.type, threads // width
    partial_shape = each, parts, width + 1

    def kernel(args: FewRows) -> None:
        rows, columns, depth = args.rows, args.columns, args.depth
        batch, top, start = corner(rows, columns, each, width)
        thread = thread_among(threads)
        part = thread % parts if right_along_depth else thread // width
        column = thread // parts if right_along_depth else thread % width
        partial = shared_array(partial_shape, kind)
        sums, length = cuda.local.array(each, kind), stretch or max(depth, 1)
        for i in range(each):
            partial[i, part, column] = kind(0)
        for first in range(0, depth, length):
            for i in range(each):
                sums[i] = kind(0)
            for k in range(first + part, min(first + length, depth), parts):
                b = right(args, batch, min(start + column, columns - 1), k)
                for i in range(each):
                    a = left(args, batch, min(top + i, rows - 1), k)
                    sums[i] = multiply_add(a, b, sums[i])
            for i in range(each):
                partial[i, part, column] = add(partial[i, part, column], sums[i])
        cuda.syncthreads()
        for i in range(part, each, parts):
            total = kind(0)
            for other in range(parts):
                total = add(total, partial[i, other, column])
            if top + i < rows and start + column < columns:
                finish(args, batch, top + i, start + column, total)

    return kernel
