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
from nxrt.primitives.operations import identity_of
from nxrt.shape import dim
from nxrt.shape.guards import NeedsValue, assume, require
from nxrt.shape.rules import normalize_axes, normalize_axis

Reduction = Callable[[Tensor, Sequence[int]], Tensor]

_WIDEST = {"int": DType.int64, "uint": DType.uint64}


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = dim.product(x.shape[axis] for axis in axes)
    return p.cast(p.reduce("add", widen(x), axes) / count, x.dtype)


def _saturating(reduction: Reduction) -> Reduction:
    """As in ORT, a signed integer result that does not fit is the nearest one that does."""

    def saturated(x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.dtype.kind != "int":
            return reduction(x, axes)
        return p.saturate(p.cast(reduction(x, axes), x.dtype), reduction(as_float(x), axes))

    return saturated


def _mean_or_zero(x: Tensor, axes: Sequence[int]) -> Tensor:
    """ReduceMean. No elements give 0, as in ORT. An int64 sum that overflows uses floats."""
    count = dim.maximum(dim.product(x.shape[axis] for axis in axes), 1)
    wide = x if x.dtype.is_float else p.cast(x, _WIDEST[x.dtype.kind])
    y = p.reduce("add", wide, axes) / count
    if x.dtype is not DType.int64:
        return y
    total = p.reduce("add", as_float(x), axes)
    rounded = p.saturate(p.cast(total / count, x.dtype), total / count)
    return p.where(abs(total) < 2.0**63, y, rounded)


def _extreme(fold: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The "maximum" or "minimum". As in ORT, a NaN is passed over unless it comes first."""
    if not x.dtype.is_float or all(x.shape[axis] == 1 for axis in axes):
        return p.reduce(fold, x, axes)
    has_first = dim.both(*(dim.less(0, x.shape[axis]) for axis in axes))
    if dim.varies(has_first) or not assume(has_first):
        places = functools.reduce(p.maximum, (p.iota(x.shape[d], d, x.rank) for d in axes))
        counts = p.equal(x, x) | p.equal(places, 0)
        return p.reduce(fold, p.where(counts, x, identity_of(fold, x.dtype)), axes)
    best = p.reduce("larger", x, axes) if fold == "maximum" else -p.reduce("larger", -x, axes)
    first = p.crop(x, best.shape)
    return p.apply(fold, first, best)


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return p.reduce("add", x * x, axes)


def _length(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The L2 norm. For integers it is rounded down."""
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
        dropped = 0 if keepdims == 1 else given.size
        if isinstance(dropped, int) and dropped <= rank:
            error.ranks = (rank - dropped,)
        raise


def _register(name: str, reduction: Reduction, is_one_fold: bool = False) -> None:
    """Registers a Reduce op. With `is_one_fold`, it is one `Reduce`, which widens by itself."""

    @op(name)
    def lower(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: tuple[int, ...] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        # ORT does not look at the axes of a scalar.
        listed = axes if given is None or not x.rank else _read_axes(given, x.rank, keepdims)
        chosen = tuple(sorted({normalize_axis(axis, x.rank) for axis in listed}))
        chosen = chosen or (() if noop_with_empty_axes == 1 else tuple(range(x.rank)))
        result = p.cast(reduction(x if is_one_fold else widen(x), chosen), x.dtype)
        return result if keepdims == 1 else p.squeeze(result, chosen)


_register("ReduceSum", _saturating(functools.partial(p.reduce, "add")), is_one_fold=True)
_register("ReduceProd", _saturating(functools.partial(p.reduce, "multiply")), is_one_fold=True)
_register("ReduceMax", functools.partial(_extreme, "maximum"), is_one_fold=True)
_register("ReduceMin", functools.partial(_extreme, "minimum"), is_one_fold=True)
_register("ReduceMean", _mean_or_zero)
_register("ReduceL1", _saturating(lambda x, axes: p.reduce("add", abs(x), axes)))
_register("ReduceL2", _saturating(_length))
_register("ReduceSumSquare", _saturating(_sum_of_squares))
_register("ReduceLogSum", lambda x, axes: p.apply("log", p.reduce("add", as_float(x), axes)))
_register("ReduceLogSumExp", _log_sum_exp)


def position_of(extreme: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """ArgMax for "maximum", ArgMin for "minimum". As in ORT, a NaN wins only at index 0."""
    x, [axis] = widen(x), normalize_axes([axis], x.rank)
    length = x.shape[axis]
    best = _extreme(extreme, x, [axis])
    # Twice as many int32 indices fit a vector.
    index_type = DType.int32 if assume(dim.less(length, 2**31)) else DType.int64
    indices = p.cast(p.iota(length, axis, x.rank), index_type)
    candidates = p.where(p.equal(x, best), indices, 0 if last else length)
    position = p.reduce("maximum" if last else "minimum", candidates, [axis])
    return p.cast(p.where(position < length, position, 0), DType.int64)


def _register_position(name: str, extreme: str) -> None:
    @op(name)
    def lower(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        others = list(x.shape)
        length = others.pop(normalize_axis(axis, x.rank))
        is_defined = dim.either(dim.less(0, length), dim.equal(dim.product(others), 0))
        require(is_defined, "axis {} of the shape {} is empty", axis, x.shape)
        result = position_of(extreme, x, axis, bool(select_last_index))
        return result if keepdims == 1 else p.squeeze(result, [axis])


_register_position("ArgMax", "maximum")
_register_position("ArgMin", "minimum")
