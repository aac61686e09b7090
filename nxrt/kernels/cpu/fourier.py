"""A mixed-radix Stockham FFT, for lengths whose prime factors are 2, 3, 5 and 7.

An item is a few signals, interleaved, with real and imaginary parts in separate planes. Each pass
then works on contiguous runs that grow by its radix, so even a single signal soon fills vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

from nxrt.kernels.dsl.iteration import vectors_then_scalars
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value, loop, when, where
from nxrt.kernels.specs.arrays import Fourier
from nxrt.target import Target

_RADICES = 4, 2, 3, 5, 7


@dataclass(frozen=True)
class _Complex:
    real: Value
    imaginary: Value

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: _Complex | float) -> _Complex:
        a, b = self.real, self.imaginary
        if isinstance(other, _Complex):
            c, d = other.real, other.imaginary
            return _Complex(a * c - b * d, a * d + b * c)
        return _Complex(a * other, b * other)

    def over_i(self) -> _Complex:
        return _Complex(self.imaginary, -self.real)


def _butterfly(x: list[_Complex]) -> list[_Complex]:
    """The transform of 2, 4 or an odd number of points."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        return [a + c, b + d.over_i(), a - c, b - d.over_i()]
    half = range(1, radix // 2 + 1)
    sums, differences = {k: x[k] + x[-k] for k in half}, {k: x[k] - x[-k] for k in half}
    y = [reduce(add, sums.values(), x[0])] * radix
    for j in half:
        angle = math.tau * j / radix
        even = reduce(add, (sums[k] * math.cos(angle * k) for k in half), x[0])
        odd = reduce(add, (differences[k] * math.sin(angle * k) for k in half)).over_i()
        y[j], y[-j] = even + odd, even - odd
    return y


def _pass(
    radix: int, lanes: int, y: Pointer, x: Pointer, plane: Value, run: Value,
    roots: Pointer, turn: Value, left: Value
) -> None:  # fmt: skip
    """Splits transforms of `left` points into `radix` shorter ones. A point is `run` elements."""
    count = left // radix
    with loop(0, count) as i:
        places = [roots + 2 * j * i * turn for j in range(1, radix)]
        twiddles = [_Complex(load(place), load(place + 1)) for place in places]
        for offset, span in vectors_then_scalars(run, lanes):
            sources = [x + ((i + k * count) * run + offset) for k in range(radix)]
            points = _butterfly([_Complex(load(s, span), load(s + plane, span)) for s in sources])
            for j, point in enumerate(points):
                result = point * twiddles[j - 1] if j else point
                place = y + ((i * radix + j) * run + offset)
                store(place, result.real, span)
                store(place + plane, result.imaginary, span)


def fourier(spec: Fourier, target: Target) -> Callable[..., int]:
    lanes = min(target.lanes(spec.dtype), 8)

    @lanewise
    def one_pass(
        y: Pointer, x: Pointer, plane: Value, signals: Value,
        roots: Pointer, turn: Value, left: Value
    ) -> Value:  # fmt: skip
        chosen = left
        for radix in reversed(_RADICES):
            chosen = where(left % radix == 0, radix, chosen)
        for radix in _RADICES:
            with when(chosen == radix):
                _pass(radix, lanes, y, x, plane, turn * signals, roots, turn, left)
        return chosen

    def kernel(start: int, stop: int, args: Fourier) -> int:
        block, length, parts = args.block, args.length, args.parts
        plane = length * block
        data = args.workspace + 4 * plane * start
        spare = data + 2 * plane
        # Swapping real with imaginary parts, before and after, turns the transform around.
        real, imaginary = args.inverse * plane, (1 - args.inverse) * plane
        for item in range(start, stop):
            signals = min(block, args.rows - item * block)
            for row in range(signals):
                source = args.x + (item * block + row) * length * parts
                for i in range(length):
                    data[real + i * signals + row] = source[i * parts]
                    data[imaginary + i * signals + row] = source[2 * i + 1] if parts == 2 else 0
            turn, left = 1, length
            while left > 1:
                radix = one_pass(spare, data, plane, signals, args.roots, turn, left)
                data, spare, turn, left = spare, data, turn * radix, left // radix
            for row in range(signals):
                if parts == 1 and length % 2 == 0:
                    # A real signal's middle bin is real: no rounding error may suggest a phase.
                    data[imaginary + length // 2 * signals + row] = 0
                result = args.y + (item * block + row) * args.bins * 2
                for i in range(args.bins):
                    result[2 * i] = data[real + i * signals + row]
                    result[2 * i + 1] = data[imaginary + i * signals + row]
        return 0

    return kernel
