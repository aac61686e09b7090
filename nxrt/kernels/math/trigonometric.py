"""Circular functions and their inverses."""

from __future__ import annotations

from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, intrinsic, where
from nxrt.kernels.math.coefficients import ASIN, ATAN, COS, HALF_PI_PARTS, SIN
from nxrt.kernels.math.floats import bits_of, odd_series, polynomial, times_sign
from nxrt.kernels.math.quadrants import reduce_angle

__all__ = ["acos", "asin", "atan", "cos", "sin", "tan"]


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    return odd_series(r, SIN[r.dtype]), polynomial(r * r, (1, *COS[r.dtype]))


def _sine_in(quadrant: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    sign = (quadrant & 2) << (8 * r.dtype.itemsize - 2)
    return (bits_of(where((quadrant & 1) == 0, sine, cosine)) ^ sign).bits(r.dtype)


@lanewise
def sin(x: Value) -> Value:
    return times_sign(_sine_in(*reduce_angle(abs(x))), x)


@lanewise
def cos(x: Value) -> Value:
    quadrant, r = reduce_angle(abs(x))
    return _sine_in(quadrant + 1, r)


@lanewise
def tan(x: Value) -> Value:
    quadrant, r = reduce_angle(abs(x))
    sine, cosine = _sine_and_cosine(r)
    even = (quadrant & 1) == 0
    return times_sign(where(even, sine, -cosine) / where(even, cosine, sine), x)


def _complement(angle: Value) -> Value:
    head, tail, _ = HALF_PI_PARTS[angle.dtype]
    return (head - angle) + tail


def _small_arcsine(a: Value) -> Value:
    """`asin(a)` for `a <= 1/2`, and otherwise `acos(a) / 2`, by the half-angle formula."""
    return odd_series(where(a > 0.5, intrinsic("sqrt", 0.5 - a * 0.5), a), ASIN[a.dtype])


@lanewise
def asin(x: Value) -> Value:
    angle = _small_arcsine(abs(x))
    return times_sign(where(abs(x) > 0.5, _complement(angle + angle), angle), x)


@lanewise
def acos(x: Value) -> Value:
    angle = _small_arcsine(abs(x))
    half = where(x > 0.5, angle, _complement(where(x < -0.5, angle, times_sign(angle, x))))
    return where(abs(x) > 0.5, half + half, half)


@lanewise
def atan(x: Value) -> Value:
    a = abs(x)
    angle = odd_series(where(a > 1, 1 / a, a), ATAN[x.dtype])
    return times_sign(where(a > 1, _complement(angle), angle), x)
