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
from collections.abc import Callable, Sequence

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import across_add, multiply_add
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, span_of, store
from nxrt.kernels.dsl.native import pointer_to
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when
from nxrt.target import Target

_LIMIT = 1024
"""An even image has a ratio of 4, so an output may lose 16 times the digits that it loses there."""
_LEAST_ENERGY = 1e-25
"""Below this, squares may have underflowed in float32."""


def pixel_at(pixels: Pointer, position: Value | int) -> Pointer:
    return pointer_to(load(pixels + position), DType.float32)


class Screen:
    """The quick test, on the vectors that the input transform has loaded anyway."""

    def __init__(self, outputs: int, zeros: Value) -> None:
        self._side, self._tile = outputs + 2, Variable(zeros)
        # Pixel 1 lies in windows 0 and 1, and pixel 3 in windows 2 and 3.
        places = itertools.product(range(1, outputs, 2), repeat=2)
        self._probes = {place: Variable(zeros) for place in places}

    def include(self, square: Sequence[Value], gains: Value) -> None:
        rows = []
        for start in range(0, len(square), self._side):
            first, *rest = square[start : start + self._side]
            rows.append(first * first)
            for x in rest:
                rows[-1] = multiply_add(x, x, rows[-1])
        self._tile.value = multiply_add(sum(rows[1:], rows[0]), gains, self._tile.value)
        for (i, j), probe in self._probes.items():
            x = square[i * self._side + j]
            probe.value = multiply_add(x * x, gains, probe.value)

    def is_uneven(self, rows: Value, length: Value) -> Value:
        """Only the first `rows` by `length` outputs lie inside the result."""
        needed = across_add(self._tile.value) * (1 / _LIMIT) + _LEAST_ENERGY
        uneven = ~(needed < math.inf)
        for (i, j), probe in self._probes.items():
            uneven |= (across_add(probe.value) < needed) & (rows >= i) & (length >= j)
        return uneven


def mender(target: Target, outputs: int) -> Callable[..., None]:
    """Builds the exact test, which overwrites the outputs that fail it."""
    side, lanes = outputs + 2, target.lanes(DType.float64)
    width = target.tile_columns(DType.float32)

    def energy_of(pixel: Pointer, gains: Pointer, channels: Value) -> Value:
        """In float64, where no square of a float32 overflows or underflows."""
        total = Variable(channels.constant(0, DType.float64).spread(lanes))
        with loop(0, channels, lanes) as first:
            span = span_of(lanes, channels - first)
            x, gain = (load(source + first, span).to(DType.float64) for source in (pixel, gains))
            total.value = multiply_add(x * x, gain, total.value)
        return across_add(total.value)

    def convolve(
        out: Pointer, pixels: Pointer, energies: Pointer, channels: Value, weights: Pointer
    ) -> None:
        """One panel of filters, for the window whose corner heads `pixels` and `energies`."""
        totals = [Variable(channels.constant(0, DType.float32).spread(width)) for _ in range(3)]
        with loop(0, channels.constant(3)) as i, when(_row_of_three(energies + i * side) != 0):
            row = [pixel_at(pixels, i * side + j) for j in range(3)]
            with loop(0, channels) as channel:
                for j, (pixel, total) in enumerate(zip(row, totals, strict=True)):
                    line = load(weights + ((i * 3 + j) * channels + channel) * width, Span(width))
                    total.value = multiply_add(load(pixel + channel), line, total.value)
        store(out, totals[0].value + totals[1].value + totals[2].value, Span(width))

    @lanewise
    def mend(
        out: Pointer, out_stride: Value, rows: Value, length: Value, overflowed: Value,
        pixels: Pointer, gains: Pointer, channels: Value, weights: Pointer, columns: Value,
    ) -> None:  # fmt: skip
        energies = scratch(gains.reinterpreted(DType.float64), side * side)
        tile = Variable(channels.constant(0, DType.float64))
        with loop(0, channels.constant(side * side)) as position:
            energy = energy_of(pixel_at(pixels, position), gains, channels)
            store(energies + position, energy)
            tile.value += energy
        with loop(0, columns, width) as column, loop(0, rows) as y, loop(0, length) as x:
            corner = y * side + x
            top, middle, bottom = (_row_of_three(energies + corner + i * side) for i in range(3))
            with when(overflowed | ~(tile.value <= (top + middle + bottom) * _LIMIT)):
                convolve(
                    out + (y * outputs + x) * out_stride + column, pixels + corner,
                    energies + corner, channels, weights + column * 9 * channels,
                )  # fmt: skip

    return mend


def _row_of_three(energies: Pointer) -> Value:
    return load(energies) + load(energies + 1) + load(energies + 2)
