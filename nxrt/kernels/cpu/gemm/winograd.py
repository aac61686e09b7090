"""3 x 3 convolution by Winograd's minimal filtering, F(2 x 2, 3 x 3) or F(4 x 4, 3 x 3).

The interpolation points are 0, infinity and each `+x, -x` of `WINOGRAD_POINTS`. In each item:

    for each tile:   inputs[:, tile] = B' @ pixels @ B              # `spread`
    for each point:  sums[point] = inputs[point] @ weights[point]   # a GEMM over the channels
    for each tile:   finish(A' @ sums[:, tile] @ A)                 # `collect`
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import float32

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide, panel_product
from nxrt.kernels.cpu.gemm.winograd_guard import Screen, mender, pixel_at
from nxrt.kernels.dsl.arithmetic import multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, store
from nxrt.kernels.dsl.native import address_of
from nxrt.kernels.dsl.scratch import allocate, release, scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, any_lane, loop, where
from nxrt.kernels.specs.gemm import Winograd
from nxrt.target import WINOGRAD_POINTS, Target

_STAGGER = 16
"""Keeps the matrices of different points off the same cache sets."""

Transform = Callable[[Sequence[Value], Sequence[float]], list[Value]]


def _weighted(factors: Sequence[float], values: Sequence[Value]) -> Value:
    *rest, (last_factor, total) = zip(factors, values, strict=False)
    total = total if last_factor == 1 else total * last_factor
    for factor, value in rest:
        total = total + value if factor == 1 else multiply_add(value, factor, total)
    return total


def _vanishing(points: Sequence[float]) -> list[float]:
    """The even polynomial that is 0 at each `+x, -x`, lowest power first."""
    return np.polynomial.polynomial.polyfromroots(np.square(points)).tolist()


def _forward(pixels: Sequence[Value], points: Sequence[float]) -> list[Value]:
    result = [_weighted(_vanishing(points), pixels[::2])]
    for x in points:
        others = _vanishing([other for other in points if other != x])
        even, odd = _weighted(others, pixels[2::2]), _weighted(others, pixels[1::2])
        result += [_weighted((x, 1), (odd, even)), _weighted((-x, 1), (odd, even))]
    return [*result, _weighted(_vanishing(points), pixels[1::2])]


def _backward(sums: Sequence[Value], points: Sequence[float]) -> list[Value]:
    pairs = list(zip(sums[1:-1:2], sums[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    result = [_weighted([x**j for x in points], halves[j % 2]) for j in range(2 * len(points))]
    return [result[0] + sums[0], *result[1:-1], result[-1] + sums[-1]]


def _both_ways(
    transform: Transform, points: Sequence[float], read: Callable[[int], Value]
) -> list[Value]:
    """Transform a square along its rows and then its columns. Both are in row-major order."""
    side = 2 * len(points) + 2
    rows = [transform([read(i * side + j) for j in range(side)], points) for i in range(side)]
    columns = [transform(column, points) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _stages(target: Target, outputs: int) -> tuple[Callable[..., Any], ...]:
    points, side = WINOGRAD_POINTS[outputs], outputs + 2
    span = Span(target.lanes(DType.float32))

    @lanewise
    def locate(
        pixels: Pointer, args: Winograd, zeros: Pointer, batch: Value, top: Value, left: Value
    ) -> None:
        """Note the address of each pixel under a tile. The padding is all one row of zeros."""
        image = args.image + batch * args.image_stride
        top, left = top - args.pad_top, left - args.pad_left
        with loop(0, top.constant(side)) as i, loop(0, top.constant(side)) as j:
            y, x = top + i, left + j
            inside = (y >= 0) & (y < args.height) & (x >= 0) & (x < args.width)
            pixel = address_of(image + y * args.row_stride + x * args.pixel_stride)
            store(pixels + i * side + j, where(inside, pixel, address_of(zeros)))

    @lanewise
    def spread(
        out: Pointer, point_stride: Value, pixels: Pointer, gains: Pointer, channels: Value,
        rows: Value, length: Value,
    ) -> Value:  # fmt: skip
        """The input transform. Gives whether some window may be far smaller than the tile."""
        screen = Screen(outputs, channels.constant(0, DType.float32).spread(span.count))
        with loop(0, channels, span.count) as start:
            # The last vector overlaps the one before, so that none is partial.
            channel = where(start + span.count > channels, channels - span.count, start)
            square = [load(pixel_at(pixels, i) + channel, span) for i in range(side * side)]
            screen.include(square, load(gains + channel, span))
            for point, value in enumerate(_both_ways(_forward, points, square.__getitem__)):
                store(out + point_stride * point + channel, value, span)
        return screen.is_uneven(rows, length).to(DType.int64)

    @lanewise
    def collect(
        out: Pointer, out_stride: Value, sums: Pointer, point_stride: Value, columns: Value
    ) -> Value:
        """The output transform. Gives whether some result is not finite."""
        probe = Variable(columns.constant(0, DType.float32).spread(span.count))
        with loop(0, columns, span.count) as column:
            values = _both_ways(
                _backward, points, lambda i: load(sums + point_stride * i + column, span)
            )
            for pixel, value in enumerate(values):
                store(out + out_stride * pixel + column, value, span)
            # Between them, the corners read the sums of every point.
            corners = (values[i] for i in (0, outputs - 1, -outputs, -1))
            probe.value += sum(corners, probe.value) * 0
        return any_lane(probe.value != probe.value)

    return locate, spread, collect


def winograd(spec: Winograd, target: Target) -> Callable[..., int]:
    outputs, out_of_memory, most_rows = spec.outputs, spec.out_of_memory, spec.most_rows
    width, points = target.tile_columns(DType.float32), (outputs + 2) ** 2
    locate, spread, collect = _stages(target, outputs)
    multiply, mend = panel_product(target, prefetching=True), mender(target, outputs)

    def kernel(start: int, stop: int, args: Winograd) -> int:
        block_tiles, block_columns, columns = args.block_rows, args.block_columns, args.columns
        rows, row_length, channels = args.out_height, args.out_width, args.channels
        inputs_stride = block_tiles * channels + _STAGGER
        sums_stride = block_tiles * block_columns + _STAGGER
        out_size = outputs * outputs * block_columns
        room = points * (sums_stride + inputs_stride) + out_size + channels
        sums, handle = allocate(args.image, room)
        if not handle:
            return out_of_memory
        out = sums + points * sums_stride
        inputs = out + out_size
        zeros = inputs + points * inputs_stride
        for channel in range(channels):
            zeros[channel] = float32(0)
        pixels, tile_offsets = scratch(args.finish, points), scratch(args.finish, most_rows)
        uneven = scratch(args.finish, most_rows)
        for tile in range(block_tiles):
            tile_offsets[tile] = tile * channels
        down, across = ceil_divide(rows, outputs), ceil_divide(row_length, outputs)
        column_blocks = ceil_divide(columns, block_columns)
        matrix_size, error = ceil_divide(columns, width) * width * channels, 0

        for item in range(start, stop):
            tile_block, column_block = quotient_and_remainder(item, column_blocks)
            first, left = tile_block * block_tiles, column_block * block_columns
            count, right = min(block_tiles, args.rows - first), min(left + block_columns, columns)
            for tile in range(count if item == start or column_block == 0 else 0):
                line, x = quotient_and_remainder(first + tile, across)
                batch, y = quotient_and_remainder(line, down)
                locate(pixels, args, zeros, batch, y * outputs, x * outputs)
                uneven[tile] = spread(
                    inputs + tile * channels, inputs_stride, pixels, args.gains, channels,
                    rows - y * outputs, row_length - x * outputs,
                )  # fmt: skip

            for point in range(points):
                matrix = args.transformed + point * matrix_size
                for column in range(left, right, width):
                    following = (column + width) * channels
                    if column + width >= right:
                        following = matrix_size + left * channels
                    multiply(
                        sums + (point * sums_stride + column - left), block_columns, False,
                        inputs + point * inputs_stride, tile_offsets, count, False, 1,
                        tile_offsets, 1, channels, matrix + column * channels, matrix + following,
                    )  # fmt: skip

            for tile in range(count):
                line, x = quotient_and_remainder(first + tile, across)
                batch, y = quotient_and_remainder(line, down)
                y, x = y * outputs, x * outputs
                tile_sums = sums + tile * block_columns
                tall, wide = min(outputs, rows - y), min(outputs, row_length - x)
                overflowed = collect(out, block_columns, tile_sums, sums_stride, right - left)
                if overflowed or uneven[tile]:
                    locate(pixels, args, zeros, batch, y, x)
                    mend(
                        out, block_columns, tall, wide, overflowed, pixels, args.gains,
                        channels, args.weights + left * 9 * channels, right - left,
                    )  # fmt: skip
                for i in range(tall):
                    top = (batch * rows + y + i) * row_length + x
                    error = error or call_closure(
                        args.finish, out + i * outputs * block_columns, block_columns,
                        0, top, top + wide, left, right,
                    )  # fmt: skip
        release(handle)
        return error

    return kernel
