"""Chooses which fixed numbers a kernel takes as arguments, and which are literals in its source.

A whole number is nearly always a size: a table's rows, or the count of a mean. As a literal it
would give each table or layer a kernel of its own. So it is one only where that makes code faster.
"""

from __future__ import annotations

from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.views import before_views

_ON_INDICES = {
    "add", "subtract", "multiply", "maximum", "minimum", "where",
    "equal", "not_equal", "less", "less_equal",
}  # fmt: skip


def as_argument(x: t.Map, position: int) -> int | None:
    """The value of this operand of `x`, if it is a fixed number to pass to the kernel."""
    fill = x.inputs[position]
    if not (isinstance(fill, t.Fill) and isinstance(value := fill.value, int | float)):
        return None
    if not 1 < abs(value) < 2**31 or value % 1:
        return None
    number = int(value)
    is_power = abs(number).bit_count() == 1
    if fill.dtype in (DType.float32, DType.float64):
        # Dividing by a literal power of two is a multiplication, but a mean divides only once.
        is_mean = isinstance(before_views(x.source), t.Reduce)
        is_passed = (x.op, position) == ("divide", 1) and (is_mean or not is_power)
    elif fill.dtype is DType.int32:
        # The limits and factors of fixed-point arithmetic have instructions of their own.
        is_passed = x.op in _ON_INDICES and not is_power and (number + 1).bit_count() != 1
    else:
        is_passed = x.op in _ON_INDICES and fill.dtype is DType.int64
    return number if is_passed else None
