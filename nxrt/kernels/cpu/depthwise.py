"""Depthwise convolution band by band, so that its input never leaves the cache.

    for each item, a block of the output's rows, columns and channels:
        for each band of the block's rows:
            fill(ring, the rows of the input that the band adds)    # generated: a product or a copy
            convolve(ring)                                          # generated, with the epilogue

The ring is `[channels / LINE, rows, columns, LINE]`, and holds the padding too. So a window meets
no edge, and its taps lie at constant offsets. `ring.py` has the loops of the generated parts.
"""

from __future__ import annotations

from collections.abc import Callable

from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at
from nxrt.kernels.dsl.arithmetic import maximum, minimum, quotient_and_remainder
from nxrt.kernels.dsl.iteration import indices
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, store
from nxrt.kernels.dsl.native import address_of
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when, where
from nxrt.kernels.specs.depthwise import LINE, Depthwise
from nxrt.target import Target


def _gather_taps(taps: Pointer, args: Depthwise, first: Value, last: Value) -> None:
    """Copies the weights of these channels as `[channels / LINE, taps, LINE]`."""
    with loop(first, last, LINE) as channel, loop(0, args.taps) as tap:
        line = load(args.weights + (tap * args.channels + channel), Span(LINE, last - channel))
        store(taps + ((channel - first) * args.taps + tap * LINE), line, Span(LINE))


def _clear(row: Pointer, start: Value | int, stop: Value, planes: Value, plane: Value) -> None:
    with loop(start, stop) as x, loop(0, planes) as i:
        store(row + (i * plane + x * LINE), x.constant(0, row.dtype), Span(LINE))


@lanewise
def _items(start: Value, stop: Value, args: Depthwise) -> None:
    ring = scratch(args.weights, Depthwise.ring_lines * LINE)
    taps = scratch(args.weights, Depthwise.most_taps * Depthwise.most_channels)
    sources, places = (scratch(args.pixels, Depthwise.ring_lines) for _ in range(2))
    rows = scratch(args.pixels, Depthwise.most_ring_rows)
    sizes = args.out_height, args.out_width, args.channels
    blocks = args.block_height, args.block_width, args.block_channels
    ring_rows = (args.band - 1) * args.stride_down + args.reach_down

    for image, *cell in indices(start, stop, stop, *map(ceil_divide, sizes, blocks)):
        top, left, first = corner = [i * size for i, size in zip(cell, blocks, strict=True)]
        bottom, right, last = map(minimum, map(Value.__add__, corner, blocks), sizes)
        _gather_taps(taps, args, first, last)
        # The ring's columns start at `origin` in the image. Those from `low` to `high` are inside.
        origin = left * args.stride_across - args.pad_left
        columns = (right - left - 1) * args.stride_across + args.reach_across
        low = minimum(maximum(-origin, start.constant(0)), columns)
        high = maximum(minimum(args.width - origin, columns), low)
        planes, plane = ceil_divide(last - first, start.constant(LINE)), ring_rows * columns * LINE

        filled, band = Variable(top * args.stride_down), args.band
        with loop(0, ceil_divide(bottom - top, band)) as number:
            band_top = top + number * band
            band_bottom = minimum(band_top + band, bottom)
            count, highest = Variable(start.constant(0)), band_top * args.stride_down
            with loop(highest, (band_bottom - 1) * args.stride_down + args.reach_down) as padded:
                row = quotient_and_remainder(padded, ring_rows)[1] * columns * LINE
                store(rows + (padded - highest), row)
                with when(padded == filled.value):
                    filled.value += 1
                    y = padded - args.pad_top
                    end = where((y >= 0) & (y < args.height), high, low)
                    _clear(ring + row, 0, low, planes, plane)
                    _clear(ring + row, end, columns, planes, plane)
                    with when(low < end):
                        source = offset_at(args.pixels, (image * args.height + y) * args.width)
                        step = load(args.pixels + 2)
                        with loop(low, end) as x:
                            store(sources + count.value, source + (origin + x) * step)
                            store(places + count.value, row + x * LINE)
                            count.value += 1
            tables = map(address_of, (sources, places))
            call_closure(args.fill, ring, plane, first, last, *tables, count.value)
            call_closure(
                args.convolve, ring, plane, first, last, address_of(taps), address_of(rows),
                image, band_top, band_bottom, left, right,
            )  # fmt: skip


def depthwise(spec: Depthwise, target: Target) -> Callable[..., int]:
    def kernel(start: int, stop: int, args: Depthwise) -> int:
        _items(start, stop, args)
        return 0

    return kernel
