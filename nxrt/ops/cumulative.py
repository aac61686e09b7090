"""Running sums and products."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.ops.arguments import scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.guards import assume
from nxrt.shape.rules import normalize_axis


def accumulate(
    operation: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """A running "add" or "multiply", strictly in order, so it rounds as a plain loop does."""
    axis, wide = normalize_axis(axis, x.rank), p.cast(x, x.dtype.compute)
    [y] = p.call(calls.Scan(operation, axis, exclusive, reverse), [wide], [(wide.dtype, x.shape)])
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
