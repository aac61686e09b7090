"""Powers of floats and of integers."""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, Variable, align, any_lane, intrinsic, repeat_while, where
from nxrt.kernels.math.coefficients import POWER_EXP2, POWER_LOG2
from nxrt.kernels.math.exponential import exp_extended
from nxrt.kernels.math.floats import (
    at_least,
    at_most,
    bits_of,
    exact_product,
    except_where,
    layout_of,
    muladd,
    polynomial,
    times_sign,
)
from nxrt.kernels.math.logarithm import log_extended, split_normal

__all__ = ["integer_power", "power"]


def _positive_power32(x: Value, y: Value) -> Value:
    """`2^(y log2 x)` in float64, whose extra bits the product in the exponent needs."""
    n, f = split_normal(x.to(DType.float64))
    s, layout = f / (f + 2), layout_of(f)
    log2 = muladd(s, polynomial(s * s, POWER_LOG2[DType.float64]), n)
    exponent = at_most(at_least(log2 * y.to(DType.float64), -200), 200)
    tagged = exponent + layout.rounder
    near_one = polynomial(exponent - (tagged - layout.rounder), POWER_EXP2[DType.float64])
    scaled = bits_of(near_one) + (bits_of(tagged) << layout.fraction_bits)
    return scaled.bits(DType.float64).to(DType.float32)


def _positive_power64(x: Value, y: Value) -> Value:
    # A greater exponent changes no result, and would overflow the exact product.
    y = at_most(at_least(y, -(2.0**64)), 2.0**64)
    head, tail = log_extended(x)
    product, error = exact_product(head, y)
    return exp_extended(product, muladd(tail, y, error))


def _is_whole(x: Value) -> Value:
    return intrinsic("trunc", x) == x


@lanewise
def power(x: Value, y: Value) -> Value:
    """C99's `pow`. A result that the type can hold is exact."""
    x, y = align(x, y)
    base = abs(x)
    usual = (_positive_power32 if x.dtype is DType.float32 else _positive_power64)(base, y)

    def special() -> Value:
        regular = (base > 0) & (base < math.inf)
        limit = where((base > 1) == (y > 0), x.constant(math.inf), 0)
        result = where(base == 1, 1, where(regular, usual, limit))
        result = where(_is_whole(y) & ~_is_whole(y * 0.5), times_sign(result, x), result)
        undefined = (x != x) | (y != y) | ((x < 0) & regular & ~_is_whole(y))
        return where((y == 0) | (x == 1), 1, where(undefined, math.nan, result))

    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return except_where(~ordinary, special, usual)


@lanewise
def integer_power(x: Value, y: Value) -> Value:
    """Exact, and wrapping on overflow. `y` may have another integer type than `x`.

    A negative exponent gives 0, unless the base is 1 or -1.
    """
    count = x.count or y.count
    x, y = x.spread(count), y.spread(count)
    result, square = Variable(x.constant(1)), Variable(x)
    remaining = Variable(where(y < 0, y & 1, y))
    with repeat_while(lambda: any_lane(remaining.value != 0)):
        result.value *= where((remaining.value & 1) != 0, square.value, 1)
        square.value *= square.value
        remaining.value >>= 1
    return where((y < 0) & (abs(x) != 1), 0, result.value)
