"""Logarithms, as `x = 2^n (1 + f)` and a series in `s = f / (2 + f)`."""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, where
from nxrt.kernels.math.coefficients import LN2_PARTS, LOG, LOG_EXTENDED
from nxrt.kernels.math.exponential import exp
from nxrt.kernels.math.floats import (
    at_least,
    bits_of,
    exact_product,
    except_where,
    layout_of,
    muladd,
    ordered_sum,
    polynomial,
)

__all__ = ["log", "log1p", "softplus"]


def split_normal(x: Value) -> tuple[Value, Value]:
    """`(n, f)` with `x = 2^n (1 + f)` and `1 + f` within a factor of sqrt(2) of 1."""
    layout, lowest = layout_of(x), bits_of(x.constant(math.sqrt(0.5)))
    shifted = bits_of(x) + (bits_of(x.constant(1)) - lowest)
    mantissa = (shifted & ((1 << layout.fraction_bits) - 1)) + lowest
    # Through the bits of a float: AVX2 cannot convert 64-bit integers.
    tagged = (shifted >> layout.fraction_bits) | bits_of(x.constant(layout.rounder))
    return tagged.bits(x.dtype) - (layout.rounder + layout.bias), mantissa.bits(x.dtype) - 1


def split_positive(x: Value) -> tuple[Value, Value]:
    """`split_normal` that takes subnormal numbers too."""
    layout = layout_of(x)
    tiny = x < layout.smallest_normal
    n, f = split_normal(where(tiny, x * 2.0**layout.fraction_bits, x))
    return where(tiny, n - layout.fraction_bits, n), f


def _log_of_parts(n: Value, f: Value, tail: Value | None = None) -> Value:
    ln2_high, ln2_low = LN2_PARTS[f.dtype]
    s = f / (f + 2)
    square = s * s
    small = n * ln2_low if tail is None else muladd(n, ln2_low, tail)
    # 2 s = f - s f keeps the division's rounding out of the leading term.
    small = muladd(s, muladd(square, polynomial(square, LOG[f.dtype]), -f), small)
    return muladd(n, ln2_high, f + small)


def _is_unusual(x: Value) -> Value:
    return ~((x >= layout_of(x).smallest_normal) & (x < math.inf))


def _log_at_limits(x: Value) -> Value:
    return where(x == 0, -math.inf, where(x < 0, math.nan, x))


@lanewise
def log(x: Value) -> Value:
    def unusual() -> Value:
        subnormal = (x > 0) & (x < math.inf)
        return where(subnormal, _log_of_parts(*split_positive(x)), _log_at_limits(x))

    return except_where(_is_unusual(x), unusual, _log_of_parts(*split_normal(x)))


@lanewise
def log1p(x: Value) -> Value:
    total = x + 1
    usual = _log_of_parts(*split_normal(total), (x - (total - 1)) / total)
    return except_where(_is_unusual(total), lambda: _log_at_limits(total), where(x == 0, x, usual))


@lanewise
def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`."""
    return at_least(x, 0) + log1p(exp(-abs(x)))


def log_extended(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite float64 to about 63 bits, as a head and a tail."""
    n, f = split_positive(x)
    divisor, divisor_tail = ordered_sum(2, f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    product, product_tail = exact_product(s, divisor)
    s_tail = muladd(s, -divisor_tail, (f - product) - product_tail) * reciprocal

    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    cube_tail = muladd(square_tail, s, cube_tail)
    # The series is 2 s + s^3 * factor, and 2/3 as a float64 falls short by 2^-53 / 3.
    higher = muladd(square, polynomial(square, LOG_EXTENDED[DType.float64]), 2.0**-53 / 3)
    factor, factor_tail = ordered_sum(2 / 3, higher)
    term, tail = exact_product(cube, factor)
    tail = muladd(cube, factor_tail, muladd(cube_tail, factor, tail))
    slope = muladd(square, muladd(square, 2, 2), 2)

    ln2_high, ln2_low = LN2_PARTS[DType.float64]
    head, first_error = ordered_sum(n * ln2_high, s + s)
    head, second_error = ordered_sum(head, term)
    tail = muladd(n, ln2_low, muladd(s_tail, slope, tail) + (first_error + second_error))
    return ordered_sum(head, tail)
