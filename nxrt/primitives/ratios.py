"""Float arithmetic on sizes, such as `floor(float(n) * 0.5)`, kept symbolic.

While it is exact it is a `Ratio`, which polynomials can simplify. After that it is a `Real`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.guards import assume
from nxrt.shape.reals import Real

_PRECISION = {DType.float32: 24, DType.float64: 53}
_MAX_CONSTANT = 1 << 12
"""A constant with more digits, such as 0.1, would make nearly every product inexact."""


@dataclass(frozen=True)
class Ratio:
    """The float nearest to `top / bottom`. That is exact if `bottom` is a power of two."""

    top: Dim
    bottom: int


Number = Dim | float | Ratio | Real

_ON_REALS: dict[str, Callable[..., Real]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "negative": operator.neg, "floor": Real.floor, "ceil": Real.ceil,
    "maximum": Real.maximum, "minimum": Real.minimum, "convert": Real.of,
}  # fmt: skip


def as_real(number: Number, dtype: DType) -> Real:
    """An element of a tensor of this type."""
    if isinstance(number, Ratio):
        return (Real.of(number.top) / number.bottom).rounded(dtype)
    return Real.of(number)


def _ratio(number: Number) -> Ratio | None:
    if isinstance(number, Ratio):
        return number
    if isinstance(number, Expr | int):
        return Ratio(number, 1)
    if isinstance(number, Real) or not math.isfinite(number):
        return None
    top, bottom = number.as_integer_ratio()
    return Ratio(top, bottom) if bottom == 1 or max(abs(top), bottom) <= _MAX_CONSTANT else None


def _rounded(op: str, x: Ratio) -> Ratio:
    # A quotient of numbers within the precision never rounds to a whole number.
    down, up = x.top // x.bottom, dim.ceil_divide(x.top, x.bottom)
    toward_zero = dim.select(dim.less(x.top, 0), up, down)
    return Ratio({"floor": down, "ceil": up}.get(op, toward_zero), 1)


def _exact(op: str, a: Ratio, b: Ratio) -> Ratio | None:
    """`a op b` as a fraction. None if an operand is rounded already, or `op` has no exact form."""
    if a.bottom.bit_count() > 1 or b.bottom.bit_count() > 1:
        return None
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    if op == "divide":
        return Ratio(left, right) if isinstance(right, int) and right > 0 else None
    tops = {
        "add": left + right,
        "subtract": left - right,
        "multiply": a.top * b.top,
        "maximum": dim.maximum(left, right),
        "minimum": dim.minimum(left, right),
    }
    return Ratio(tops[op], bottom) if op in tops else None


def _inexact(op: str, source: DType, dtype: DType, *numbers: Number) -> Number | None:
    if op not in _ON_REALS:
        return None
    result = _ON_REALS[op](*(as_real(number, source) for number in numbers))
    if dtype.is_float:
        return result.rounded(dtype).simplest()
    whole = result.truncated()
    return whole if dtype is DType.int64 or assume(fits_int32(whole)) else None


def fits_int32(number: Dim) -> Dim:
    return dim.both(dim.at_most(-(2**31), number), dim.less(number, 2**31))


def apply_to_sizes(op: str, source: DType, dtype: DType, *numbers: Number) -> Number | None:
    """Computes one element of a `Map` symbolically. None if the operands must be pinned."""
    exact = _as_fraction(op, dtype, *numbers)
    return _inexact(op, source, dtype, *numbers) if exact is None else exact


def _as_fraction(op: str, dtype: DType, *numbers: Number) -> Dim | Ratio | None:
    ratios = [ratio for ratio in map(_ratio, numbers) if ratio is not None]
    if len(ratios) < len(numbers) or dtype not in (*_PRECISION, DType.int64, DType.int32):
        return None
    result = None
    if op in ("floor", "ceil") or (op == "convert" and not dtype.is_float):
        result = _rounded(op, ratios[0])
    elif op == "convert" and ratios[0].bottom.bit_count() == 1:
        result = ratios[0]
    elif len(ratios) == 2:
        result = _exact(op, *ratios)
    limit = 2 ** _PRECISION.get(dtype, 31)
    if result is None or result.bottom >= limit:
        return None
    if not assume(dim.both(dim.less(-limit, result.top), dim.less(result.top, limit))):
        return None
    whole = dim.exact_quotient(result.top, result.bottom)
    return result if whole is None else whole
