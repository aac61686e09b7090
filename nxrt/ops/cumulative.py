"""Running sums and products."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.ops.arguments import scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume
from nxrt.shape.rules import normalize_axis

_ROWS_PER_ITEM = 8
_COLUMNS_PER_ITEM = 512


def accumulate(
    operation: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """A running "add" or "multiply", strictly in order, so it rounds as a plain loop does."""
    axis, wide = normalize_axis(axis, x.rank), p.cast(x, x.dtype.compute)
    outer, length = dim.product(x.shape[:axis]), x.shape[axis]
    inner = dim.product(x.shape[axis + 1 :])
    if inner == 1:
        kernel, block, lines = "scan_rows", _ROWS_PER_ITEM, outer
        items = dim.ceil_divide(outer, block)
    else:
        kernel, block, lines = "scan_columns", _COLUMNS_PER_ITEM, inner
        items = outer * dim.ceil_divide(inner, block)
    [y] = p.call(
        f"cumulative:{kernel}",
        [wide],
        [(wide.dtype, x.shape)],
        [lines, length],
        items=items * dim.less(0, length),
        cycles=length * dim.minimum(lines, block),
        options={
            "dtype": wide.dtype,
            "operation": operation,
            "exclusive": exclusive,
            "reverse": reverse,
            "block": block,
        },
    )
    return p.cast(y, x.dtype)


def _axis(given: Tensor, x: Tensor) -> int:
    """ORT does not look at the axis of an empty tensor."""
    [axis] = p.ints_of(scalar(given, "axis"))
    return axis if -x.rank <= axis < x.rank or assume(dim.less(0, x.size)) else 0


@op(since=11)
def CumSum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return accumulate("add", x, _axis(axis, x), bool(exclusive), bool(reverse))


@op(since=26)
def CumProd(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return accumulate("multiply", x, _axis(axis, x), bool(exclusive), bool(reverse))
