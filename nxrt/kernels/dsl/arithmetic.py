"""Elementwise operations that take an instruction or two, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl import values
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, current_target, intrinsic

add = lanewise(lambda a, b: a + b)
subtract = lanewise(lambda a, b: a - b)
multiply = lanewise(lambda a, b: a * b)
negative = lanewise(lambda x: -x)
absolute = lanewise(lambda x: abs(x))
equal = lanewise(lambda a, b: a == b)
not_equal = lanewise(lambda a, b: a != b)
less = lanewise(lambda a, b: a < b)
less_equal = lanewise(lambda a, b: a <= b)
bitwise_and = lanewise(lambda a, b: a & b)
bitwise_or = lanewise(lambda a, b: a | b)
bitwise_xor = lanewise(lambda a, b: a ^ b)
invert = lanewise(lambda x: ~x)
where = lanewise(lambda condition, a, b: values.where(condition, a, b))
sqrt = lanewise(lambda x: intrinsic("sqrt", x))
floor = lanewise(lambda x: intrinsic("floor", x))
ceil = lanewise(lambda x: intrinsic("ceil", x))
rint = lanewise(lambda x: intrinsic("rint", x))  # Halves go to the even neighbour.
copysign = lanewise(lambda a, b: intrinsic("copysign", a, b))
reinterpret = lanewise(lambda x, dtype: x.bits(dtype))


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


def _float_remainder(a: Value, b: Value) -> Value:
    """Exact, as C's `fmod`, which is called only if the quotient is too large to be exact."""
    size, step = abs(a), abs(b)
    quotient = intrinsic("floor", size / step)
    rest = intrinsic("fma", -quotient, step, size)
    # The division may have rounded up to a whole number.
    result = values.Variable(intrinsic("copysign", values.where(rest < 0, rest + step, rest), a))
    # A divisor of 0, which inactive lanes have, gives NaN as it should.
    is_large = (quotient >= 2.0 ** np.finfo(a.dtype.storage).nmant) & (step > 0)
    with values.when(values.any_lane(is_large | (step == np.inf)), likely=False):
        result.value = a % b
    return result.value


@lanewise
def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    if a.dtype.is_float:
        is_fused = not {"fma", "neon"}.isdisjoint(current_target().features)
        return _float_remainder(a, b) if is_fused and (a.count or b.count) else a % b
    divisor = _safe_divisor(b)
    return a - _quotient(a, divisor) * divisor


@lanewise
def quotient_and_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """For counts: `a` is not negative and `b` is positive."""
    quotient = (a.to(DType.uint64) // b.to(DType.uint64)).to(DType.int64)
    return quotient, a - quotient * b


def high_product(a: Value, b: Value) -> Value:
    """The upper word of the unsigned 128-bit product of two 64-bit scalars."""
    builder, wide = a.builder, ir.IntType(128)
    product = builder.mul(builder.zext(a.llvm, wide), builder.zext(b.llvm, wide))
    return a.holding(builder.trunc(builder.lshr(product, wide(64)), a.llvm.type))


def _or_nan(result: Value, b: Value) -> Value:
    """`result`, but NaN where `b` is NaN. Setting every bit is cheaper than a blend."""
    if not b.dtype.is_float:
        return result
    bits = DType.int32 if b.dtype is DType.float32 else DType.int64
    return (result.bits(bits) | -(b != b).to(bits)).bits(b.dtype)


@lanewise
def maximum(a: Value, b: Value) -> Value:
    """NaN if either is. Cheapest when `b` is a constant."""
    return _or_nan(larger(a, b), b)


@lanewise
def minimum(a: Value, b: Value) -> Value:
    return _or_nan(values.where(b < a, b, a), b)


@lanewise
def larger(a: Value, b: Value) -> Value:
    """`maximum` that ignores a NaN in `b`: one instruction instead of three."""
    return values.where(b > a, b, a)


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
