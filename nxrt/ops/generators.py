"""Ops that make a tensor from a few numbers."""

from __future__ import annotations

import numpy as np

from nxrt import dtypes
from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Initializer
from nxrt.ops.arguments import counts_of, scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.primitives.evaluate import numbers_of
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import MAX_SIZE, assume, pin, require
from nxrt.shape.reals import Real
from nxrt.shape.rules import normalize_axis


@op()
def Constant(
    *,
    value: Initializer | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Tensor:
    if value is not None:
        return p.constant(value.read(), value.dtype)
    for numbers, dtype in (
        *((floats, DType.float32) for floats in (value_float, value_floats)),
        *((ints, DType.int64) for ints in (value_int, value_ints)),
    ):
        if numbers is not None:
            return p.constant(numbers, dtype)
    raise Decline("its value is not a numeric tensor")


_ZERO = Initializer(DType.float32, (1,), lambda: np.zeros(1, np.float32))


@op()
def ConstantOfShape(shape: Tensor, *, value: Initializer | None = _ZERO) -> Tensor:
    if value is None:
        raise Decline("its value is not a tensor of a whole-byte numeric type")
    element = scalar(p.constant(value.read(), value.dtype), "the value")
    if not value.dtype.is_raw_bits:
        element = p.full((), value.read().item(), value.dtype)
    return p.broadcast_to(element, counts_of(shape, "the shape"))


def _float_range_length(start: Real, limit: Real, delta: Real) -> Dim:
    steps = (limit - start) / delta
    is_finite = dim.both(dim.either(delta < 0, delta > 0), steps < MAX_SIZE)
    require(is_finite, "cannot count from {} to {} in steps of {}", start, limit, delta)
    return dim.clamp(steps.ceiling(), 0, MAX_SIZE)


def _range_length(
    start: Dim | float | Real, limit: Dim | float | Real, delta: Dim | float | Real
) -> Dim:
    if not (isinstance(start, Dim) and isinstance(limit, Dim) and isinstance(delta, Dim)):
        return _float_range_length(*map(Real.of, (start, limit, delta)))
    require(1 - dim.equal(delta, 0), "delta cannot be 0")
    ends = start, limit, delta
    fits = dim.both(*(dim.both(dim.less(-MAX_SIZE, x), dim.at_most(x, MAX_SIZE)) for x in ends))
    if not (dim.varies(fits) or assume(fits)):
        start, limit, delta = map(pin, ends)  # Their differences may not fit 64 bits.
    distance, step = (
        (limit - start, delta) if assume(dim.less(0, delta)) else (start - limit, -delta)
    )
    return dim.maximum((distance - 1) // step + 1, 0)


@op()
def Range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype, given = start.dtype, {"start": start, "limit": limit, "delta": delta}
    first, last, step = (numbers_of(scalar(x, name))[0] for name, x in given.items())
    length = _range_length(first, last, step)
    if not (isinstance(first, Dim) and isinstance(step, Dim)) and not dtype.is_narrow_float:
        # ORT adds the step again and again. A model that floors the result sees each rounding.
        terms = p.concatenate([p.full((1,), x, dtype) for x in (first, step)], 0)
        return p.call(calls.Count(), [terms], [(dtype, (length,))])[0]
    wide = DType.float64 if dtype.is_float else DType.int64
    if dtype.is_narrow_float and stash_type == DType.float32.value:
        wide = DType.float32
    y = p.cast(p.iota(length), wide)
    y = y if step == 1 else y * p.full((), step, wide)
    return p.cast(y if first == 0 else y + p.full((), first, wide), dtype)


@op()
def EyeLike(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    result = x.dtype if dtype is None else dtypes.from_code(dtype)
    if result is None:
        raise Decline(f"ONNX type {dtype} is not supported")
    if x.rank != 2:
        raise ShapeError(f"its input must be a matrix, not of rank {x.rank}")
    return p.cast(p.equal(p.iota(x.shape[1], 1, 2) - p.iota(x.shape[0], 0, 2), k), result)


@op()
def OneHot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)
    [count] = counts_of(depth, "the depth", 1)
    chosen = p.cast(p.unsqueeze(indices, [axis]), DType.int64)
    if indices.dtype.kind != "uint":
        chosen = p.where(chosen < 0, chosen + count, chosen)
    # Narrower numbers fill more lanes of a vector.
    narrow = DType.int32 if assume(dim.less(count, 2**31)) else DType.int64
    chosen = p.cast(p.clip(chosen, -1, count), narrow)
    values = p.with_shape(values, (2,), "values")
    off, on = (p.reshape(p.narrow(values, 0, i, 1), ()) for i in (0, 1))
    return p.where(p.equal(p.cast(p.iota(count, axis, chosen.rank), narrow), chosen), on, off)


@op()
def AffineGrid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = counts_of(size, "the size")
    if len(shape) not in (4, 5):
        raise ShapeError(f"the size must have 4 or 5 elements, not {len(shape)}")
    rank, wide = len(shape) - 2, theta.dtype.compute
    matrix = p.cast(p.with_shape(theta, (shape[0], rank, rank + 1), "theta"), wide)
    columns = [
        p.reshape(p.narrow(matrix, 2, i, 1), (shape[0], *(1,) * rank, rank))
        for i in range(rank + 1)
    ]
    grid = columns.pop()
    for axis, length in enumerate(shape[2:], 1):
        doubled = p.cast(p.iota(length, axis, rank + 2) * 2, wide)
        if align_corners:
            # ORT puts a lone point at 1.
            coordinate = doubled / dim.maximum(length - 1, 1) + (2 * dim.equal(length, 1) - 1)
        else:
            coordinate = (doubled + 1) / length - 1
        grid = grid + coordinate * columns.pop()
    return p.cast(grid, theta.dtype)
