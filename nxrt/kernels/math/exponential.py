"""The exponential, and the activations that are ratios of exponentials.

All reduce the range: `x = n ln 2 + r`, with `n` an integer and `|r| <= ln(2) / 2`, so that
`exp(x) = 2^n exp(r)`. `tagged` is `n + Layout.rounder`: a float with `n` in its low bits.
"""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, where
from nxrt.kernels.math.coefficients import COTH, EXP, EXPM1, LN2_PARTS
from nxrt.kernels.math.floats import (
    at_least,
    at_most,
    bits_of,
    except_where,
    has_fma,
    layout_of,
    muladd,
    ordered_sum,
    polynomial,
    times_sign,
)

__all__ = ["exp", "exp_nonpositive", "expm1", "gelu_tanh", "sigmoid", "tanh"]

LN2 = math.log(2)
# Past this, 1 + exp(-x) rounds to 1 in either type.
_SATURATED = 40.0


def _reduce(x: Value, offset: int = 0, unit: float = 1, rough: bool = False) -> tuple[Value, Value]:
    """`(tagged, r)` with `x = n * unit * ln 2 + r`. The low bits of `tagged` hold `n + offset`.

    `rough` saves an instruction, for an error in `r` that grows with `n`.
    """
    rounder = layout_of(x).rounder + offset
    tagged = muladd(x, 1 / (unit * LN2), rounder)
    n = tagged - rounder
    for part in (LN2,) if rough and has_fma() else LN2_PARTS[x.dtype]:
        x = muladd(n, -unit * part, x)
    return tagged, x


def _as_exponent(tagged: Value) -> Value:
    """The float whose exponent field is the low bits of `tagged`: a power of two, or 0."""
    return (bits_of(tagged) << layout_of(tagged).fraction_bits).bits(tagged.dtype)


def _scale(near_one: Value, tagged: Value, x: Value) -> Value:
    """`near_one * 2^n`, where `_reduce(x)` gave `tagged`, with overflow and gradual underflow."""
    layout = layout_of(x)

    def extreme() -> Value:
        # Two factors, since 2^n itself may be out of range.
        limit = (layout.bias + layout.fraction_bits + 2) * LN2
        n = at_most(at_least(tagged - layout.rounder, -1.5 * layout.bias), 1.5 * layout.bias)
        rounder = layout.rounder + layout.bias
        half = muladd(n, 0.5, rounder)
        rest = (n - (half - rounder)) + rounder
        factor = where(x < -limit, 0, where(x > limit, math.inf, near_one))
        return factor * _as_exponent(half) * _as_exponent(rest)

    usual = (bits_of(near_one) + bits_of(_as_exponent(tagged))).bits(x.dtype)
    return except_where(~(abs(x) <= (layout.bias - 2) * LN2), extreme, usual)


@lanewise
def exp(x: Value) -> Value:
    tagged, r = _reduce(x)
    return _scale(polynomial(r, (1, *EXP[x.dtype])), tagged, x)


def exp_extended(x: Value, tail: Value, doublings: int = 0) -> Value:
    """`exp(x + tail) * 2^doublings` to within one ULP, where `tail` is a rounding error of `x`."""
    rounder, (ln2_high, ln2_low) = layout_of(x).rounder, LN2_PARTS[x.dtype]
    tagged = muladd(x, 1 / LN2, rounder)
    n = tagged - rounder
    r, r_tail = ordered_sum(muladd(n, -ln2_high, x), muladd(n, -ln2_low, tail))
    head, head_tail = ordered_sum(1, r)
    rest = muladd(r * r, polynomial(r, EXPM1[x.dtype]), muladd(r_tail, head, head_tail))
    return _scale(head + rest, tagged + doublings, x)


@lanewise
def exp_nonpositive(x: Value) -> Value:
    """`exp(x)` for `x <= 0`. Results under 1.5 times the least normal number become 0."""
    bias = layout_of(x).bias
    # As 2 exp(r) * 2^(n - 1): the first factor is over 1, and the second is normal or 0.
    tagged, r = _reduce(at_least(x, (1 - bias) * LN2), bias - 1, rough=x.dtype is DType.float32)
    return polynomial(r, [2 * c for c in (1, *EXP[x.dtype])]) * _as_exponent(tagged)


@lanewise
def expm1(x: Value) -> Value:
    tagged, r = _reduce(at_most(at_least(x, -_SATURATED), _SATURATED), layout_of(x).bias)
    scale = _as_exponent(tagged)
    result = muladd(muladd(r * r, polynomial(r, EXPM1[x.dtype]), r), scale, scale - 1)
    return except_where(x > _SATURATED, lambda: exp(x), where(x == 0, x, result))


def _coth_product(r: Value, unit: float) -> Value:
    """`c = r coth(unit * r)`, so that `exp(2 * unit * r) = (c + r) / (c - r)`.

    This takes half the terms of a polynomial for exp, and suits callers that divide anyway.
    """
    series = (1, *COTH[r.dtype])
    return polynomial(r * r, [c * unit ** (2 * k - 1) for k, c in enumerate(series)])


@lanewise
def tanh(x: Value) -> Value:
    tagged, r = _reduce(at_most(abs(x), _SATURATED), layout_of(x).bias - 1, 0.5, rough=True)
    # (e - 1) / (e + 1) for e = 2^n (c + r) / (c - r), arranged so that a small x cancels nothing.
    c, growth = _coth_product(r, 1), _as_exponent(tagged) - 0.5
    return muladd(growth, c + r, r) / times_sign(muladd(growth, c + r, c), x)


def _logistic(tagged: Value, r: Value, unit: float, shift: int) -> Value:
    """`e / (e + 1)` for `e = 2^n exp(unit * r)`, where `tagged` stands for `2^(n + shift)`."""
    c = _coth_product(r, unit / 2)
    numerator = (c + r) * _as_exponent(tagged)
    return numerator / muladd(c - r, 2.0**shift, numerator)


@lanewise
def sigmoid(x: Value) -> Value:
    layout = layout_of(x)
    # With this shift, the power of two becomes 0 just where the result does.
    shift = layout.fraction_bits + 1
    clamped = at_most(at_least(x, -(layout.bias + shift) * LN2), _SATURATED)
    return _logistic(*_reduce(clamped, layout.bias + shift), 1, shift)


@lanewise
def gelu_tanh(x: Value) -> Value:
    """`x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3))`, with 0 for factors under 2^-100."""
    layout, flushed = layout_of(x), 101
    linear = 2 * math.sqrt(2 / math.pi) / LN2
    cubic = 0.044715 * linear
    # The root of `linear * x + cubic * x^3 = -flushed`, by Cardano's formula.
    p, q = linear / cubic / 3, flushed / cubic / 2
    lowest = math.cbrt(math.sqrt(q * q + p**3) - q) - math.cbrt(math.sqrt(q * q + p**3) + q)
    held = at_least(x, lowest)
    doublings = at_most(muladd(held * held, cubic, linear) * held, _SATURATED / LN2)
    rounder = layout.rounder + flushed
    tagged = doublings + rounder
    return x * _logistic(tagged, doublings - (tagged - rounder), LN2, flushed - layout.bias)
