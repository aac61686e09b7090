"""Reductions along axes. The functions here keep the axes that they reduce."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.casts import as_float, widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import NeedsValue, assume, require
from nxrt.shape.rules import normalize_axes, normalize_axis

Reduction = Callable[[Tensor, Sequence[int]], Tensor]

_FOLDS = {
    "ReduceSum": "add", "ReduceProd": "multiply", "ReduceMax": "maximum", "ReduceMin": "minimum",
}  # fmt: skip
_WIDEST = {"int": DType.int64, "uint": DType.uint64}


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = widen(x) if x.dtype.is_float else p.cast(x, _WIDEST[x.dtype.kind])
    count = dim.product(x.shape[axis] for axis in axes)
    return p.cast(p.reduce("add", wide, axes) / count, x.dtype)


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return p.reduce("add", x * x, axes)


def _length(x: Tensor, axes: Sequence[int]) -> Tensor:
    estimate = p.apply("sqrt", _sum_of_squares(as_float(x), axes))
    if x.dtype.is_float:
        return estimate
    # The estimate is off by one at most. Correct it wherever the squares fit 64 bits.
    total, root = _sum_of_squares(p.cast(x, DType.uint64), axes), p.cast(estimate, DType.uint64)
    above = root + 1
    exact = p.where(root * root > total, root - 1, p.where(above * above <= total, above, root))
    return p.where(estimate < 2.0**32 - 2, exact, root)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = as_float(x)
    peak = p.reduce("larger", x, axes)
    shift = p.where(abs(peak) < math.inf, peak, 0)
    return p.apply("log", p.reduce("add", p.apply("exp", x - shift), axes)) + shift


def _read_axes(given: Tensor, rank: int, keepdims: int) -> list[int]:
    try:
        return p.ints_of(given)
    except NeedsValue as error:
        dropped = 0 if keepdims else given.size
        if isinstance(dropped, int) and dropped <= rank:
            error.ranks = (rank - dropped,)
        raise


def _register(name: str, reduction: Reduction, is_one_fold: bool = False) -> None:
    """A lone fold accumulates in float32 by itself, and leaves the rounding to its store."""

    @op(name)
    def lower(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: tuple[int, ...] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        listed = axes if given is None else _read_axes(given, x.rank, keepdims)
        chosen = tuple(sorted({normalize_axis(axis, x.rank) for axis in listed}))
        chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.rank)))
        result = p.cast(reduction(x if is_one_fold else widen(x), chosen), x.dtype)
        return result if keepdims else p.squeeze(result, chosen)


for _name, _fold in _FOLDS.items():
    _register(_name, functools.partial(p.reduce, _fold), is_one_fold=True)
_register("ReduceMean", mean)
_register("ReduceL1", lambda x, axes: p.reduce("add", abs(x), axes))
_register("ReduceL2", _length)
_register("ReduceSumSquare", _sum_of_squares)
_register("ReduceLogSum", lambda x, axes: p.apply("log", p.reduce("add", as_float(x), axes)))
_register("ReduceLogSumExp", _log_sum_exp)


def position_of(extreme: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where the "maximum" or "minimum" first occurs along an axis. NaN beats every number."""
    x, [axis] = widen(x), normalize_axes([axis], x.rank)
    length = x.shape[axis]
    found = p.equal(x, p.reduce(extreme, x, [axis]))
    if x.dtype.is_float:
        found |= p.apply("not_equal", x, x)
    # Twice as many int32 indices fit a vector.
    index_type = DType.int32 if assume(dim.less(length, 2**31)) else DType.int64
    indices = p.cast(p.iota(length, axis, x.rank), index_type)
    candidates = p.where(found, indices, 0 if last else length - 1)
    return p.cast(p.reduce("maximum" if last else "minimum", candidates, [axis]), DType.int64)


def _register_position(name: str, extreme: str) -> None:
    @op(name)
    def lower(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        length = x.shape[normalize_axis(axis, x.rank)]
        require(dim.less(0, length), "axis {} of the shape {} is empty", axis, x.shape)
        result = position_of(extreme, x, axis, bool(select_last_index))
        return result if keepdims else p.squeeze(result, [axis])


_register_position("ArgMax", "maximum")
_register_position("ArgMin", "minimum")
