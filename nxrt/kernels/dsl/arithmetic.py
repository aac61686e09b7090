"""Elementwise operations that take an instruction or two, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nxrt.dtypes import DType
from nxrt.kernels.dsl import values
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, current_target, intrinsic


@lanewise
def add(a: Value, b: Value) -> Value:
    return a + b


@lanewise
def subtract(a: Value, b: Value) -> Value:
    return a - b


@lanewise
def multiply(a: Value, b: Value) -> Value:
    return a * b


@lanewise
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, in one instruction where the CPU has it."""
    return intrinsic("fmuladd", a, b, c) if a.dtype.is_float else a * b + c


def _safe_divisor(b: Value) -> Value:
    """Integer division traps on 0, and on -1 for the lowest number: divide by 1 there."""
    return values.where((b == 0) | (b == -1) if b.dtype.kind == "int" else b == 0, 1, b)


def _quotient(a: Value, b: Value) -> Value:
    """x86 and NEON have no integer vector division. Dividing in a wider float is exact."""
    if a.dtype.itemsize == 8 or a.count is None:
        return a // b
    wide = DType.float64 if a.dtype.itemsize == 4 else DType.float32
    return (a.to(wide) / b.to(wide)).to(a.dtype)


@lanewise
def divide(a: Value, b: Value) -> Value:
    """Integers truncate and wrap. Callers report a zero divisor."""
    if a.dtype.is_float:
        return a / b
    quotient = _quotient(a, _safe_divisor(b))
    return values.where(b == -1, -a, quotient) if a.dtype.kind == "int" else quotient


@lanewise
def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    if a.dtype.is_float:
        return a % b
    divisor = _safe_divisor(b)
    return a - _quotient(a, divisor) * divisor


@lanewise
def quotient_and_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """For counts: `a` is not negative and `b` is positive."""
    quotient = (a.to(DType.uint64) // b.to(DType.uint64)).to(DType.int64)
    return quotient, a - quotient * b


@lanewise
def negative(x: Value) -> Value:
    return -x


@lanewise
def absolute(x: Value) -> Value:
    return abs(x)


def _or_nan(result: Value, b: Value) -> Value:
    """`result`, but NaN where `b` is NaN. Setting every bit is cheaper than a blend."""
    if not b.dtype.is_float:
        return result
    bits = DType.int32 if b.dtype is DType.float32 else DType.int64
    return (result.bits(bits) | -(b != b).to(bits)).bits(b.dtype)


@lanewise
def maximum(a: Value, b: Value) -> Value:
    """NaN if either is. Cheapest when `b` is a constant."""
    return _or_nan(values.where(b > a, b, a), b)


@lanewise
def minimum(a: Value, b: Value) -> Value:
    return _or_nan(values.where(b < a, b, a), b)


@lanewise
def larger(a: Value, b: Value) -> Value:
    """`maximum` that ignores a NaN in `b`: one instruction instead of three."""
    return values.where(b > a, b, a)


@lanewise
def equal(a: Value, b: Value) -> Value:
    return a == b


@lanewise
def not_equal(a: Value, b: Value) -> Value:
    return a != b


@lanewise
def less(a: Value, b: Value) -> Value:
    return a < b


@lanewise
def less_equal(a: Value, b: Value) -> Value:
    return a <= b


@lanewise
def where(condition: Value, a: Value, b: Value) -> Value:
    return values.where(condition, a, b)


@lanewise
def bitwise_and(a: Value, b: Value) -> Value:
    return a & b


@lanewise
def bitwise_or(a: Value, b: Value) -> Value:
    return a | b


@lanewise
def bitwise_xor(a: Value, b: Value) -> Value:
    return a ^ b


@lanewise
def invert(x: Value) -> Value:
    return ~x


@lanewise
def left_shift(a: Value, b: Value) -> Value:
    """A shift by the width or more, or by a negative count, pushes every bit out."""
    return values.where((b >= 0) & (b < 8 * a.dtype.itemsize), a << b, 0)


@lanewise
def right_shift(a: Value, b: Value) -> Value:
    width = 8 * a.dtype.itemsize
    sign = a >> (width - 1) if a.dtype.kind == "int" else 0
    return values.where((b >= 0) & (b < width), a >> b, sign)


@lanewise
def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


@lanewise
def floor(x: Value) -> Value:
    return intrinsic("floor", x)


@lanewise
def ceil(x: Value) -> Value:
    return intrinsic("ceil", x)


@lanewise
def rint(x: Value) -> Value:
    """Halves go to the even neighbour."""
    return intrinsic("rint", x)


@lanewise
def copysign(a: Value, b: Value) -> Value:
    return intrinsic("copysign", a, b)


@lanewise
def convert(x: Value, dtype: DType) -> Value:
    """A negative float wraps into an unsigned type on x86, as it does in ORT there."""
    is_wide_unsigned = dtype in (DType.uint32, DType.uint64)
    if x.dtype.is_float and is_wide_unsigned and current_target().triple.startswith("x86"):
        signed, half = DType[dtype.name[1:]], 1 << (8 * dtype.itemsize - 1)
        upper = (x - half).to(signed).to(dtype) ^ half
        return values.where(x >= half, upper, x.to(signed).to(dtype))
    return x.to(dtype)


@lanewise
def saturate(exact: Value, estimate: Value) -> Value:
    """An integer result, clamped where its floating-point `estimate` shows that it wrapped."""
    low, high = np.iinfo(exact.dtype.storage).min, np.iinfo(exact.dtype.storage).max
    return values.where(estimate >= high, high, values.where(estimate <= low, low, exact))


@lanewise
def reinterpret(x: Value, dtype: DType) -> Value:
    return x.bits(dtype)


def fold_halves(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Combines the low half of a vector with the high half, until `lanes` are left."""
    while (count := x.count or 1) > lanes:
        x = combine(x.shuffle(range(count // 2)), x.shuffle(range(count // 2, count)))
    return x


def _across(combine: Callable[[Value, Value], Value]) -> Callable[[Value], Value]:
    return lanewise(lambda x: x if x.count is None else fold_halves(combine, x).lane(0))


# Horizontal reductions: a vector's lanes to one scalar, in a fixed order.
across_add = _across(add)
across_maximum = _across(maximum)
across_larger = _across(larger)
