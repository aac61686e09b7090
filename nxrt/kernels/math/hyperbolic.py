"""Hyperbolic functions and their inverses. `tanh` is with the exponentials."""

from __future__ import annotations

import math

from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, intrinsic, where
from nxrt.kernels.math.coefficients import SINH
from nxrt.kernels.math.exponential import LN2, exp_extended
from nxrt.kernels.math.floats import except_where, muladd, odd_series, times_sign
from nxrt.kernels.math.logarithm import log, log1p

__all__ = ["acosh", "asinh", "atanh", "cosh", "sinh"]

# Past this, x^2 + 1 rounds to x^2 in either type.
_LARGE = 2.0**28


def _half_exp(a: Value) -> Value:
    """`exp(a) / 2`, which is finite for some `a` where `exp(a)` is not."""
    return exp_extended(a, a.constant(0), doublings=-1)


@lanewise
def sinh(x: Value) -> Value:
    a = abs(x)
    half = _half_exp(a)
    return times_sign(where(a < 1, odd_series(a, SINH[x.dtype]), half - 0.25 / half), x)


@lanewise
def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@lanewise
def asinh(x: Value) -> Value:
    a = abs(x)
    usual = log1p(a + a * a / (1 + intrinsic("sqrt", muladd(a, a, 1))))
    return times_sign(except_where(a > _LARGE, lambda: log(a) + LN2, usual), x)


@lanewise
def acosh(x: Value) -> Value:
    excess = where(x < 1, math.nan, x - 1)
    usual = log1p(excess + intrinsic("sqrt", muladd(excess, excess, excess + excess)))
    return except_where(x > _LARGE, lambda: log(x) + LN2, usual)


@lanewise
def atanh(x: Value) -> Value:
    a = abs(x)
    return times_sign(log1p((a + a) / (1 - a)) * 0.5, x)
