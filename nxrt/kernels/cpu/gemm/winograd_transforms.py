"""Winograd's three transforms, each along one axis.

The interpolation points are 0, each `+x, -x` of `points`, and infinity, in that order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nxrt.kernels.dsl.arithmetic import multiply_add
from nxrt.kernels.dsl.values import Value


def weighted(factors: Sequence[float], values: Sequence[Value]) -> Value:
    *rest, (last_factor, total) = zip(factors, values, strict=False)
    total = total if last_factor == 1 else total * last_factor
    for factor, value in rest:
        total = total + value if factor == 1 else multiply_add(value, factor, total)
    return total


def _vanishing(points: Sequence[float]) -> list[float]:
    """The even polynomial that is 0 at each `+x, -x`, lowest power first."""
    return np.polynomial.polynomial.polyfromroots(np.square(points)).tolist()


def forward(pixels: Sequence[Value], points: Sequence[float]) -> list[Value]:
    """`B' @ pixels`."""
    result = [weighted(_vanishing(points), pixels[::2])]
    for x in points:
        others = _vanishing([other for other in points if other != x])
        even, odd = weighted(others, pixels[2::2]), weighted(others, pixels[1::2])
        result += [weighted((x, 1), (odd, even)), weighted((-x, 1), (odd, even))]
    return [*result, weighted(_vanishing(points), pixels[1::2])]


def backward(sums: Sequence[Value], points: Sequence[float], outputs: int = 0) -> list[Value]:
    """`A' @ sums`. Without `outputs`, there are as many as three taps leave."""
    pairs = list(zip(sums[1:-1:2], sums[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    powers = range(outputs or 2 * len(points))
    result = [weighted([x**j for x in points], halves[j % 2]) for j in powers]
    return [result[0] + sums[0], *result[1:-1], result[-1] + sums[-1]]


def evaluate(taps: Sequence[Value], factors: Sequence[Sequence[float]]) -> list[Value]:
    """`G @ taps`, where `factors` is `G`. The rows of `+x` and `-x` share their even part."""
    result = [weighted(factors[0][:1], taps)]
    for first, middle, last in factors[1:-1:2]:
        even = weighted((first, last), taps[::2])
        result += [multiply_add(taps[1], sign * middle, even) for sign in (1, -1)]
    return [*result, taps[2]]
