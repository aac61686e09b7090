"""Tools that the math functions share: bit layouts, polynomials, exact sums and rare paths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.kernels.dsl.values import (
    Operand,
    Value,
    Variable,
    align,
    any_lane,
    current_target,
    intrinsic,
    when,
    where,
)


@dataclass(frozen=True)
class Layout:
    """An IEEE binary format."""

    signed: DType
    unsigned: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, which ends up in the low bits of the fraction."""
        return float(3 << (self.fraction_bits - 1))

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


_LAYOUTS = {
    DType.float32: Layout(DType.int32, DType.uint32, 23, 127),
    DType.float64: Layout(DType.int64, DType.uint64, 52, 1023),
}


def layout_of(x: Value) -> Layout:
    if x.dtype not in _LAYOUTS:
        raise TypeError(f"expected float32 or float64, not {x.dtype}")
    return _LAYOUTS[x.dtype]


def bits_of(x: Value) -> Value:
    return x.bits(layout_of(x).unsigned)


def sign_bit(x: Value) -> Value:
    return bits_of(x) & (1 << (8 * x.dtype.itemsize - 1))


def times_sign(value: Value, x: Value) -> Value:
    """`value`, negated where `x` has its sign bit set."""
    return (bits_of(value) ^ sign_bit(x)).bits(x.dtype)


def at_least(x: Value, low: float) -> Value:
    """`max(x, low)` in one instruction. A NaN in `x` is kept, as in `at_most`."""
    return where(x < low, low, x)


def at_most(x: Value, high: float) -> Value:
    return where(x > high, high, x)


def has_fma() -> bool:
    return not {"fma", "neon"}.isdisjoint(current_target().features)


def muladd(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once if `has_fma()` and twice if not."""
    return intrinsic("fmuladd", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. Coefficients start at the constant term.

    A long polynomial runs as two independent chains, of the odd and the even terms, which halves
    the latency. The last two steps, which decide the accuracy, are still Horner's.
    """
    if len(coefficients) < 8:
        return _horner(x, coefficients)
    square = x * x
    upper = muladd(_horner(square, coefficients[2::2]), x, _horner(square, coefficients[1::2]))
    return muladd(upper, x, coefficients[0])


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """`x + x^3 P(x^2)`. The sign of a zero may be lost."""
    square = x * x
    return muladd(x * square, polynomial(square, coefficients), x)


def ordered_sum(large: Operand, small: Value) -> tuple[Value, Value]:
    """Fast2Sum: the rounded sum and its exact error. `large` is 0 or has the greater exponent."""
    total = large + small
    return total, (large - total) + small


def _halves(x: Value) -> tuple[Value, Value]:
    scaled = x * ((1 << (layout_of(x).fraction_bits + 2) // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def exact_product(left: Value, right: Operand) -> tuple[Value, Value]:
    """TwoProduct: the rounded product and its exact error, for operands far from overflow."""
    a, b = align(left, right)
    product = a * b
    if has_fma():
        return product, intrinsic("fma", a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def except_where(rare: Value, special: Callable[[], Value], usual: Value) -> Value:
    """`where(rare, special(), usual)`, which runs `special` only if some lane needs it."""
    result = Variable(usual)
    with when(any_lane(rare), likely=False):
        result.value = where(rare, special(), usual)
    return result.value
