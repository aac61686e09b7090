"""TopK."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require
from nxrt.shape.rules import normalize_axis


def top_indices(x: Tensor, count: Dim, axis: int, largest: bool = True) -> Tensor:
    rows = p.move_axis(p.cast(x, x.dtype.compute), axis, -1)
    *outer, length = rows.shape
    fits = dim.both(dim.at_most(0, count), dim.at_most(count, length))
    require(fits, "cannot take the top {} of {} elements", count, length)
    result = DType.int64, (*outer, dim.maximum(count, 0))
    [indices] = p.call(calls.TopIndices(largest), [rows], [result])
    return p.move_axis(indices, -1, axis)


def _top(x: Tensor, count: Dim, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    axis = normalize_axis(axis, x.rank)
    indices = top_indices(x, count, axis, largest)
    return p.take_along(x, {axis: indices}), indices


@op("TopK")
def top_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return _top(x, k, axis, largest=True)


@op(since=10)
def TopK(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The results are sorted whether or not that is asked for."""
    [count] = p.dims_of(p.with_shape(k, (1,), "K"))
    return _top(x, count, axis, largest == 1)
