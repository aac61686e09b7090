"""Convolution along one axis by Winograd's F(4, 5): 8 products give 4 outputs of 5 taps.

Each further group of 4 taps reads the transform of the next tile, and adds to the same sums.
In each item, a block of tiles and of filters:

    for each tile:   inputs[tile] = B' @ pixels
    for each strip of filters:
        for each point:  sums[:, point] = sum(inputs[group:, point] @ weights[point, group])
        for each tile:   finish(A' @ sums[tile])

As in `winograd_guard.py`, an output whose window is far weaker than its tile is convolved directly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.gemm.winograd_memory import LINE, either
from nxrt.kernels.cpu.gemm.winograd_transforms import backward, forward
from nxrt.kernels.dsl.arithmetic import across_add, minimum, multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, store
from nxrt.kernels.dsl.native import address_of, pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, any_lane, loop, when, where
from nxrt.kernels.specs.winograd_line import WinogradLine
from nxrt.target import Target

_OUTPUTS, _POINTS = WinogradLine.outputs, WinogradLine.points
_SIDE = 8
_LIMIT = 64
"""Of a tile's energy over a window's. An even line has a ratio of about 2."""
_LEAST_ENERGY, _MOST_ENERGY = 1e-25, 1e30
"""Outside these, squares or sums may have left the range of float32."""
_TRACE = 1e-37
"""The energy of a pixel whose squares all underflow."""


def _pixel_at(pixels: Pointer, position: Value) -> Pointer:
    return pointer_to(load(pixels + position), DType.float32)


def _first_pixel(tile: Value, dilation: Value) -> Value:
    row, phase = quotient_and_remainder(tile, dilation)
    return row * dilation * _OUTPUTS + phase


def _input_stages(span: Span) -> tuple[Callable[..., Any], ...]:
    @lanewise
    def measure(
        args: WinogradLine, pixels: Pointer, energies: Pointer, line: Pointer, zeros: Pointer,
        first: Value, count: Value,
    ) -> None:  # fmt: skip
        """Notes the address and the energy of `count` pixels of the padded line."""
        with loop(0, count) as i:
            place = first + i - args.before
            is_there = (place >= 0) & (place < args.length)
            pixel = either(is_there, line + place * args.pixel_stride, zeros)
            total = Variable(i.constant(0, DType.float32).spread(span.count))
            bits = Variable(total.value.bits(DType.int32))
            with loop(0, args.channels, span.count) as k:
                # The last vector overlaps the one before, so that none is partial.
                channel = minimum(k, args.channels - span.count)
                x = load(pixel + channel, span)
                total.value += x * x * load(args.gains + channel, span)
                bits.value |= x.bits(DType.int32)
            energy = across_add(total.value)
            store(pixels + i, address_of(pixel))
            store(energies + i, where(any_lane(bits.value << 1 != 0), energy + _TRACE, energy))

    @lanewise
    def spread(
        args: WinogradLine, inputs: Pointer, stride: Value, plane: Value, pixels: Pointer,
        tiles: Value,
    ) -> None:  # fmt: skip
        with loop(0, tiles) as tile:
            first = _first_pixel(tile, args.dilation)
            sources = [_pixel_at(pixels, first + i * args.dilation) for i in range(_SIDE)]
            with loop(0, args.channels, span.count) as k:
                channel = minimum(k, args.channels - span.count)
                values = forward([load(x + channel, span) for x in sources], _POINTS)
                for point, value in enumerate(values):
                    store(inputs + (point * plane + tile * stride) + channel, value, span)

    return measure, spread


@lanewise
def _list_unsafe(args: WinogradLine, unsafe: Pointer, energies: Pointer, tiles: Value) -> Value:
    """Lists the outputs that must be convolved directly, and gives their number."""
    found = Variable(tiles.constant(0))

    def energy(first: Value, count: Value) -> Value:
        total = Variable(count.constant(0, DType.float32))
        with loop(0, count) as i:
            total.value += load(energies + (first + i * args.dilation))
        return total.value

    with loop(0, tiles) as tile:
        first = _first_pixel(tile, args.dilation)
        whole = energy(first, _OUTPUTS * (args.groups + 1))
        with loop(0, tile.constant(_OUTPUTS)) as i:
            output = first + i * args.dilation
            own = energy(output, args.taps)
            is_safe = (whole <= own * _LIMIT) & (whole < _MOST_ENERGY) & (own > _LEAST_ENERGY)
            with when(~is_safe & (whole != 0), likely=False):
                store(unsafe + found.value, output)
                found.value += 1
    return found.value


def _output_stages(span: Span, width: int, strip: int) -> tuple[Callable[..., None], ...]:
    @lanewise
    def collect(out: Pointer, sums: Pointer, tiles: Value, columns: Value, dilation: Value) -> None:
        with loop(0, tiles) as tile:
            corner = out + _first_pixel(tile, dilation) * strip
            with loop(0, columns, span.count) as k:
                own = sums + tile * (_SIDE * strip + LINE) + k
                points = [load(own + point * strip, span) for point in range(_SIDE)]
                for i, value in enumerate(backward(points, _POINTS, _OUTPUTS)):
                    store(corner + i * strip * dilation + k, value, span)

    @lanewise
    def convolve(
        args: WinogradLine, out: Pointer, pixels: Pointer, energies: Pointer, weights: Pointer
    ) -> None:
        """One panel of filters, for the window whose first pixel heads `pixels` and `energies`."""
        whole = Span(width)
        total = Variable(args.taps.constant(0, DType.float32).spread(width))
        with loop(0, args.taps) as tap, when(load(energies + tap * args.dilation) != 0):
            pixel, part = _pixel_at(pixels, tap * args.dilation), Variable(total.value.constant(0))
            with loop(0, args.channels) as channel:
                line = load(weights + (tap * args.channels + channel) * width, whole)
                part.value = multiply_add(load(pixel + channel), line, part.value)
            total.value += part.value
        store(out, total.value, whole)

    return collect, convolve


def winograd_line(spec: WinogradLine, target: Target) -> Callable[..., int]:
    target = target.with_tile(spec.vectors)
    span, width = Span(target.lanes(spec.dtype)), target.tile_columns(spec.dtype)
    strip, most_tiles, most_channels = 64 // width * width, spec.most_tiles, spec.most_channels
    sums_stride, inputs_room, output_room = _SIDE * strip + LINE, spec.inputs_room, 4 * most_tiles
    sums_room, out_room = most_tiles * sums_stride, output_room * strip
    pixel_room = _OUTPUTS * (most_tiles + spec.most_extra_tiles)
    multiply = panel_product(target, prefetching=True)
    (measure, spread), (collect, convolve) = _input_stages(span), _output_stages(span, width, strip)

    def kernel(start: int, stop: int, args: WinogradLine) -> int:
        floats, words = args.image, args.finish
        channels, groups, dilation = args.channels, args.groups, args.dilation
        inputs, sums = scratch(floats, inputs_room), scratch(floats, sums_room)
        out, zeros = scratch(floats, out_room), scratch(floats, most_channels)
        pixels, energies = scratch(words, pixel_room), scratch(floats, pixel_room)
        offsets, unsafe = scratch(words, pixel_room), scratch(words, output_room)
        segments, stride = offsets + most_tiles, (channels + LINE - 1) & -LINE | LINE
        for i in range(channels):
            zeros[i] = 0
        for i in range(most_tiles):
            offsets[i], segments[i] = i * stride, i * dilation * stride
        row_blocks = ceil_divide(args.rows, args.block_rows)
        column_blocks = ceil_divide(args.columns, args.block_columns)
        depth = groups * channels
        matrix = ceil_divide(args.columns, width) * width * depth
        # The weights of point 0 are a group's first tap, and those of the last point its fifth.
        last_groups = (args.taps - 1) // _OUTPUTS
        for item in range(start, stop):
            rest, column_block = quotient_and_remainder(item, column_blocks)
            line, row_block = quotient_and_remainder(rest, row_blocks)
            row = row_block * args.block_rows
            tiles = min(args.block_rows, args.rows - row) * dilation
            top, read = row * dilation * _OUTPUTS, tiles + (groups - 1) * dilation
            plane = read * stride | LINE
            image = args.image + offset_at(args.line_offsets, line)
            measure(args, pixels, energies, image, zeros, top, (read + dilation) * _OUTPUTS)
            spread(args, inputs, stride, plane, pixels, read)
            unsafe_count = _list_unsafe(args, unsafe, energies, tiles)
            first = line * args.out_length + top
            last = first + min(tiles * _OUTPUTS, args.out_length - top)
            end = min((column_block + 1) * args.block_columns, args.columns)
            for left in range(column_block * args.block_columns, end, strip):
                right = min(left + strip, end)
                for point in range(_SIDE):
                    used = groups if 0 < point < _SIDE - 1 else last_groups if point else 1
                    for column in range(left, right, width):
                        panel = args.transformed + (point * matrix + column * depth)
                        if column + width < right:
                            following = point * matrix + (column + width) * depth
                        elif point < _SIDE - 1:
                            following = (point + 1) * matrix + left * depth
                        else:
                            following = right * depth if right < args.columns else 0
                        multiply(
                            sums + (point * strip + column - left), sums_stride, False,
                            inputs + point * plane, offsets, tiles, False, 1,
                            segments, used, channels, panel, args.transformed + following,
                        )  # fmt: skip
                collect(out, sums, tiles, right - left, dilation)
                for column in range(left, right, width):
                    weights = args.weights + column * args.taps * channels
                    for i in range(unsafe_count):
                        at = unsafe[i]
                        corner = out + (at * strip + column - left)
                        convolve(args, corner, pixels + at, energies + at, weights)
                error = call_closure(args.finish, out, strip, 0, first, last, left, right)
                if error:
                    return error
        return 0

    return kernel
