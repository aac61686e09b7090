"""Keeps the error of each Winograd output within a bound set by its own 3 x 3 window.

The transforms mix all pixels of a tile, so their rounding error follows the tile's largest values.
A pixel's *energy* is the sum of its squared channels, each weighted by how much the filters use it.

    if tile energy > LIMIT * (energy of one pixel in each window):    # nearly free, and rarely true
        for each output:
            if tile energy > LIMIT * window energy:
                convolve that window directly
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.winograd_memory import Memory
from nxrt.kernels.dsl.arithmetic import across_add, minimum, multiply_add
from nxrt.kernels.dsl.memory import load, span_of, store
from nxrt.kernels.dsl.native import address_of, pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when
from nxrt.target import WINOGRAD_POINTS

_LIMIT = 1024
"""An even image has a ratio of 4, so an output may lose 16 times the digits that it loses there."""
_LEAST_ENERGY = 1e-25
"""Below this, squares may have underflowed in float32."""


def _pixel_at(pixels: Pointer, position: Value) -> Pointer:
    return pointer_to(load(pixels + position), DType.float32)


class Screen:
    """The quick test, on the vectors that the input transform has loaded anyway.

    Pixel 1 of an axis lies in windows 0 and 1, and pixel 3 in windows 2 and 3. For each of the
    last `kept` columns of pixels, it holds the energies of those rows and then the whole column's.
    """

    def __init__(self, outputs: int, gains: Pointer, span: Span, kept: int) -> None:
        self._side, self._probes = outputs + 2, range(1, outputs, 2)
        self._gains, self._span, self._kept = gains, span, kept
        self._energies = scratch(gains, kept * (len(self._probes) + 1) * span.count)

    def _energy(self, x: Value, which: int) -> Pointer:
        return self._energies + (which * self._kept + (x & self._kept - 1)) * self._span.count

    @contextmanager
    def measuring(self, x: Value) -> Iterator[Callable[[Sequence[Value], Value], None]]:
        """Gives the function that takes each vector of channels of column `x`."""
        zeros = x.constant(0, DType.float32).spread(self._span.count)
        totals = [Variable(zeros) for _ in range(len(self._probes) + 1)]

        def include(pixels: Sequence[Value], channel: Value) -> None:
            squares = [pixels[i] * pixels[i] for i in self._probes]
            whole = sum(squares[1:], squares[0])
            for i, pixel in enumerate(pixels):
                whole = whole if i in self._probes else multiply_add(pixel, pixel, whole)
            gains = load(self._gains + channel, self._span)
            for total, square in zip(totals, (*squares, whole), strict=True):
                total.value = multiply_add(square, gains, total.value)

        yield include
        for which, total in enumerate(totals):
            store(self._energy(x, which), total.value, self._span)

    def is_uneven(self, left: Value, rows: Value, length: Value) -> Value:
        """For the tile from column `left`, of whose outputs `rows` by `length` are needed."""
        span, last = self._span, len(self._probes)
        first, *rest = (load(self._energy(left + j, last), span) for j in range(self._side))
        needed = across_add(sum(rest, first)) * (1 / _LIMIT) + _LEAST_ENERGY
        uneven = ~(needed < math.inf)
        for (which, i), j in itertools.product(enumerate(self._probes), self._probes):
            probe = across_add(load(self._energy(left + j, which), span))
            uneven |= (probe < needed) & (rows >= i) & (length >= j)
        return uneven


def mend(
    m: Memory, out: Pointer, place: Sequence[Value], left: Value, columns: Value, overflowed: Value
) -> None:
    """The exact test, which overwrites the outputs that fail it.

    `place` is the tile's image, row and column. `out` holds `columns` filters, from number `left`.
    """
    args, side, width, (image, down, across) = m.args, m.side, m.width, place
    lanes, channels, most = m.target.lanes(DType.float64), args.channels, max(WINOGRAD_POINTS) + 2

    def energy_of(pixel: Pointer) -> Value:
        """In float64, where no square of a float32 overflows or underflows."""
        total = Variable(channels.constant(0, DType.float64).spread(lanes))
        with loop(0, channels, lanes) as first:
            span = span_of(lanes, channels - first)
            x, gain = (load(y + first, span).to(DType.float64) for y in (pixel, args.gains))
            total.value = multiply_add(x * x, gain, total.value)
        return across_add(total.value)

    def convolve(out: Pointer, pixels: Pointer, energies: Pointer, weights: Pointer) -> None:
        """One panel of filters, for the window whose corner heads `pixels` and `energies`."""
        totals = [Variable(channels.constant(0, DType.float32).spread(width)) for _ in range(3)]
        with loop(0, channels.constant(3)) as i, when(_row_of_three(energies + i * side) != 0):
            row = [_pixel_at(pixels, i * side + j) for j in range(3)]
            with loop(0, channels) as channel:
                for j, (pixel, total) in enumerate(zip(row, totals, strict=True)):
                    line = load(weights + (channel * 9 + i * 3 + j) * width, Span(width))
                    total.value = multiply_add(load(pixel + channel), line, total.value)
        store(out, totals[0].value + totals[1].value + totals[2].value, Span(width))

    energies = scratch(args.gains.reinterpreted(DType.float64), most * most)
    pixels, tile = scratch(args.finish, most * most), Variable(channels.constant(0, DType.float64))
    with loop(0, side) as i, loop(0, side) as j:
        pixel = m.pixel(image, down + i, across + j)
        energy = energy_of(pixel)
        store(pixels + i * side + j, address_of(pixel))
        store(energies + i * side + j, energy)
        tile.value += energy
    rows = minimum(args.out_height - down, args.outputs)
    length = minimum(args.out_width - across, args.outputs)
    with loop(0, columns, width) as column, loop(0, rows) as y, loop(0, length) as x:
        corner = y * side + x
        top, middle, bottom = (_row_of_three(energies + corner + i * side) for i in range(3))
        with when(overflowed | ~(tile.value <= (top + middle + bottom) * _LIMIT)):
            convolve(
                out + (y * m.out_stride + x * columns + column), pixels + corner, energies + corner,
                args.weights + (left + column) * 9 * channels,
            )  # fmt: skip


def _row_of_three(energies: Pointer) -> Value:
    return load(energies) + load(energies + 1) + load(energies + 2)
