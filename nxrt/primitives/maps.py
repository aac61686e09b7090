"""Builders for values, elementwise maps, indexed loads and reductions."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from nxrt import dtypes
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Initializer
from nxrt.primitives import tensor as t
from nxrt.primitives import views
from nxrt.primitives.evaluate import value_of
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.tensor import Operand, Tensor
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.reals import Real
from nxrt.shape.rules import broadcast_shapes, normalize_axes


def full(shape: Sequence[Dim], value: Dim | float | Real, dtype: DType) -> Tensor:
    """A tensor filled with one number. For a narrow float type it is rounded only to float32."""
    if isinstance(value, Real):
        single = reinterpret(full((), value.bits, DType.int64), DType.float64)
        return views.broadcast_to(cast(single, dtype), shape)
    if not isinstance(value, Expr):
        with np.errstate(over="ignore"):
            value = dtype.compute.storage.type(value).item()
    return t.Fill(dtype, tuple(shape), (), value)


def constant(values: npt.ArrayLike, dtype: DType | None = None) -> Tensor:
    """A constant tensor. For bfloat16 and float8, `values` are the bits."""
    array = np.array(values, None if dtype is None else dtype.storage)
    dtype = dtype or dtypes.from_numpy(array.dtype)
    key = f"table {dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    return t.Constant(dtype, array.shape, (), key, Initializer(dtype, array.shape, lambda: array))


def sizes(dims: Sequence[Dim]) -> Tensor:
    """Sizes as an int64 vector."""
    if all(isinstance(size, int) for size in dims):
        return constant(np.array(dims, np.int64))
    return views.concatenate([full((1,), size, DType.int64) for size in dims], 0)


def iota(length: Dim, axis: int = 0, rank: int = 1) -> Tensor:
    """The int64 indices of an axis, shaped to broadcast along it."""
    return views.along(t.Iota(DType.int64, (length,), ()), axis, rank)


def _aligned(operands: Sequence[Operand]) -> list[Tensor]:
    """The operands as tensors of one type. A Python number takes the type of the tensors."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    dtype = tensors[0].dtype
    if any(tensor.dtype is not dtype for tensor in tensors):
        raise Decline(f"its inputs mix the types {[tensor.dtype for tensor in tensors]}")
    return [x if isinstance(x, Tensor) else full((), x, dtype) for x in operands]


def _map(op: str, dtype: DType, inputs: Sequence[Tensor], detail: str = "") -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return t.Map(dtype, shape, tuple(views.broadcast_to(x, shape) for x in inputs), op, detail)


def apply(op: str, *operands: Operand) -> Tensor:
    """An operation from `OPERATIONS`. Numbers take the type of the tensors beside them."""
    if op == "integer_power":  # The exponent keeps its own type.
        inputs = [_aligned([operand])[0] for operand in operands]
    else:
        inputs = _aligned(operands)
    dtype = inputs[0].dtype
    if op in ("divide", "fmod") and not dtype.is_float:
        inputs[1] = check(inputs[1], apply("not_equal", inputs[1], 0), "integer division by zero")
    return _map(op, DType.bool_ if OPERATIONS[op].gives_bool else dtype, inputs)


Tensor.apply = staticmethod(apply)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    branches = _aligned((if_true, if_false))
    return _map("where", branches[0].dtype, (condition, *branches))


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply("minimum", a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def cast(x: Tensor, dtype: DType, rounding: str = "") -> Tensor:
    """`rounding` picks a variant of narrowing, such as "saturating" for a float8 type."""
    return x if x.dtype is dtype and not rounding else _map("convert", dtype, (x,), rounding)


def saturate(exact: Tensor, estimate: Tensor) -> Tensor:
    """A saturating integer result: `exact`, or its type's limit where `estimate` lies beyond that.

    `exact` may have wrapped. `estimate` is the same value in float64, and nothing else may read it.
    """
    return _map("saturate", exact.dtype, (exact, estimate))


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another type. A bool is a byte that holds 0 or 1."""
    if x.dtype.itemsize != dtype.itemsize:
        raise Decline(f"{x.dtype} and {dtype} differ in width")
    if x.dtype is dtype or not (x.dtype.is_float or dtype.is_float):
        return cast(x, dtype)
    if DType.bool_ in (x.dtype, dtype):
        return reinterpret(reinterpret(x, DType.uint8), dtype)
    return _map("reinterpret", dtype, (x,))


def check(x: Tensor, valid: Tensor, message: str) -> Tensor:
    """`x`, but the run fails with `message` if `valid` is false for an element that it uses."""
    return _map("check", x.dtype, (x, valid), message)


def _check_constant_index(index: Tensor, length: Dim) -> None:
    """Left to constant folding, a bad index would fail a session whose runs never reach it."""
    source = index
    while isinstance(source, t.View | t.Reshape) and views.is_fixed(source):
        source = source.source
    if isinstance(source, t.Constant) and isinstance(length, int):
        values = value_of(index)
        if values.size and not -length <= values.min() <= values.max() < length:
            raise ShapeError("an index is out of range")


def checked_index(index: Tensor, length: Dim) -> Tensor:
    """An ONNX index, which may count from the end, as one that is safe for `take`."""
    _check_constant_index(index, length)
    index = cast(index, DType.int64)
    index = check(index, (index >= -length) & (index < length), "an index is out of range")
    return where(index < 0, index + length, index)


def take(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[indices]`, with one int64 index for each axis. They broadcast and must be in range.

    An index that is a plain `iota` costs nothing, and keeps the loads along it contiguous.
    """
    shape = broadcast_shapes(*(index.shape for index in indices))
    spread = [views.broadcast_to(index, shape) for index in indices]
    return t.Take(x.dtype, shape, (views.buffered(x, whole_axes=x.rank), *spread))


def take_along(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """`take` on some axes only. `indices` maps each to an index tensor of the rank of `x`."""
    whole = [indices[d] if d in indices else iota(n, d, x.rank) for d, n in enumerate(x.shape)]
    return take(x, whole)


def reduce(op: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Reduces `axes` by "add", "multiply", "maximum", "minimum" or "larger" (NumPy's `fmax`)."""
    axes = normalize_axes(axes, x.rank)
    folded = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if folded:
        shape = tuple(1 if d in folded else size for d, size in enumerate(x.shape))
        x = t.Reduce(x.dtype, shape, (x,), op, folded)
    return x if keep else views.squeeze(x, axes)
