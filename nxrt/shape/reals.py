"""Floats that a run computes before its first kernel, such as the scales of a Resize.

A size that follows from one is rounded exactly as the model's own float arithmetic rounds it, and
yet stays symbolic. So a new value needs no new variant.
"""

from __future__ import annotations

from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr, on_floats
from nxrt.shape.float_bits import from_bits, to_bits

FLOAT_TYPES = DType.float64, DType.float32, DType.float16, DType.bfloat16
"""The types that `Real.decoded` reads."""


@dataclass(frozen=True)
class Real:
    """A float64, as a `Dim` that holds its bits. Comparisons give conditions.

    For float32, round after each operation: that gives what float32 arithmetic would.
    """

    bits: Dim

    @staticmethod
    def of(number: Real | Dim | float) -> Real:
        if isinstance(number, Real):
            return number
        return Real(on_floats("to_float", number) if isinstance(number, Expr) else to_bits(number))

    @staticmethod
    def decoded(bits: Dim, dtype: DType) -> Real:
        """From the bits of a number of this type, as a signed integer."""
        if dtype is DType.float64:
            return Real(bits)
        if dtype is not DType.float16:
            return Real(on_floats("float_widen", bits * 2 ** (32 - 8 * dtype.itemsize)))
        # Moved to the places of a float32's, the fields lack only the difference in bias.
        magnitude, sign = bits % 2**15, dim.less(bits, 0) * 2**31
        is_special = dim.at_most(0x7C00, magnitude)
        single = sign + magnitude * 2**13 + is_special * 0x70000000
        return Real.decoded(single, DType.float32) * 2.0**112

    def __add__(self, other: Real | float) -> Real:
        return Real(on_floats("float_add", self.bits, Real.of(other).bits))

    def __sub__(self, other: Real | float) -> Real:
        return self + -Real.of(other)

    def __mul__(self, other: Real | float) -> Real:
        return Real(on_floats("float_multiply", self.bits, Real.of(other).bits))

    def __truediv__(self, other: Real | float) -> Real:
        return Real(on_floats("float_divide", self.bits, Real.of(other).bits))

    def __neg__(self) -> Real:
        return self * -1

    def __lt__(self, other: Real | float) -> Dim:
        return on_floats("float_less", self.bits, Real.of(other).bits)

    def __gt__(self, other: Real | float) -> Dim:
        return Real.of(other) < self

    def is_integer_range(self) -> Dim:
        """Whether an int64 holds its whole part."""
        return dim.both(self > -(2.0**63), self < 2.0**63)

    def rounded(self, dtype: DType) -> Real:
        """To the nearest float32, if that is the type."""
        return Real(on_floats("float_round", self.bits)) if dtype is DType.float32 else self

    def truncated(self) -> Dim:
        """The whole part. Out of range, it is the least int64, as on x86."""
        return on_floats("to_integer", self.bits)

    def ceiling(self) -> Dim:
        """The next whole number, for a value below 2**63."""
        whole = self.truncated()
        return whole + (Real.of(whole) < self)

    def ceil(self) -> Real:
        whole = Real.of(self.truncated())
        return where(self.is_integer_range(), where(whole < self, whole + 1, whole), self)

    def floor(self) -> Real:
        whole = Real.of(self.truncated())
        return where(self.is_integer_range(), where(whole > self, whole - 1, whole), self)

    def maximum(self, other: Real | float) -> Real:
        """NaN if this one is."""
        return where(self < other, Real.of(other), self)

    def minimum(self, other: Real | float) -> Real:
        return where(self > other, Real.of(other), self)

    def simplest(self) -> Real | float:
        """A plain float, if it is the same in every run."""
        return from_bits(self.bits) if isinstance(self.bits, int) else self


def where(condition: Dim, a: Real, b: Real) -> Real:
    return Real(dim.select(condition, a.bits, b.bits))
