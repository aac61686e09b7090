"""The error function, and GELU."""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, intrinsic
from nxrt.kernels.math.coefficients import (
    ERF,
    ERF_DENOMINATOR,
    ERF_NUMERATOR,
    ERFC,
    NORMAL_TAIL_ROOT,
)
from nxrt.kernels.math.exponential import exp_extended
from nxrt.kernels.math.floats import (
    at_least,
    at_most,
    exact_product,
    except_where,
    muladd,
    polynomial,
    times_sign,
)

__all__ = ["erf", "gelu"]


def _square_above_one(w: Value) -> Value:
    """`(1 + w)^2 - 1`, without cancellation for a small `w`."""
    return muladd(w, w, w + w)


def _erfc64(a: Value, square_factor: float, weight: Value) -> Value:
    """`weight * erfc(a * sqrt(square_factor))`, where the factor is a power of two."""
    square, square_tail = exact_product(a, a)
    b = a * math.sqrt(square_factor)
    slow_part = polynomial((b - 3) / (b + 3), ERFC[DType.float64]) * weight / muladd(b, 2, 1)
    return slow_part * exp_extended(square * -square_factor, square_tail * -square_factor)


@lanewise
def erf(x: Value) -> Value:
    if x.dtype is DType.float32:
        # From 4 to 5 the ratio is a little over 1, so the result saturates exactly.
        x = at_most(at_least(x, -5), 5)
        ratio = x * polynomial(x * x, ERF_NUMERATOR) / polynomial(x * x, ERF_DENOMINATOR)
        return at_most(at_least(ratio, -1), 1)
    a = at_most(abs(x), 6)
    small = muladd(a, polynomial(a * a, ERF[x.dtype]), a)
    return times_sign(except_where(a > 1, lambda: 1 - _erfc64(a, 1, a.constant(1)), small), x)


@lanewise
def gelu(x: Value) -> Value:
    """`x (1 + erf(x / sqrt(2))) / 2`, as `max(x, 0)` minus a term that depends on `|x|` alone."""
    # A product, unlike a maximum, gives the formula's NaN at minus infinity.
    step = (x > 0).to(x.dtype)
    if x.dtype is DType.float64:
        a = at_most(abs(x), 39.5)
        return muladd(x, step, -_erfc64(a, 0.5, a * 0.5))
    # An integer minimum keeps off the FMA ports. It drops a NaN, but `x * step` restores that.
    a = intrinsic("smin", abs(x).bits(DType.int32), x.constant(100).bits(DType.int32)).bits(x.dtype)
    # The eighth root of 1 / erfc is close to a short polynomial, 1 + w. Square it three times.
    series, square = NORMAL_TAIL_ROOT[x.dtype], a * a
    w = muladd(polynomial(square, series[1::2]), square, polynomial(square, series[::2]) * a)
    w = _square_above_one(_square_above_one(w))
    return muladd(x, step, -(a / muladd(w + w, w + 2, 2)))
