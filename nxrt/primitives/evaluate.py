"""An interpreter of primitives on NumPy, for constant folding and for control tensors.

A control tensor, such as Reshape's `shape`, may depend on symbolic sizes. Its array then has the
dtype `object` and holds `Dim`s. Where an operation needs plain numbers, they are pinned.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, ShapeError
from nxrt.primitives import tensor as t
from nxrt.primitives.operations import OPERATIONS, identity_of
from nxrt.primitives.ratios import Number, Ratio, apply_to_sizes, as_real, fits_int32
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import before_views
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.float_bits import from_bits
from nxrt.shape.guards import assume, pin, require
from nxrt.shape.reals import FLOAT_TYPES, Real

_MAX_CONTROL_ELEMENTS = 256
_SIZE_TYPES = DType.int64, DType.int32
_FOR_ANY_TYPE = t.Constant | t.Iota | t.View | t.Reshape | t.Buffered | t.Take | t.Assemble

_known: ContextVar[dict[Tensor, Array] | None] = ContextVar("known_values", default=None)


class DataDependent(Decline):
    """A control tensor is computed from data, so its value is not there when a run starts."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("a control input is computed from data inside the same partition")
        self.tensor = tensor


def can_compute(tensor: Tensor) -> bool:
    """Whether `compute` handles this primitive, given its inputs."""
    if isinstance(tensor, _FOR_ANY_TYPE | t.Tied):
        return True
    if isinstance(tensor, t.Map) and tensor.op == "reinterpret":
        return True
    if any(x.dtype.is_raw_bits for x in (tensor, *tensor.inputs)):
        return False
    if isinstance(tensor, t.Map):
        return tensor.op in ("convert", "check") or OPERATIONS[tensor.op].numeric is not None
    return isinstance(tensor, t.Fill | t.Reduce)


def _pinned(array: Array, dtype: DType) -> Array:
    """An array of plain numbers, with each symbolic element pinned to its value in this run."""
    if array.dtype != object:
        return array
    numbers = [_plain(item, dtype) for item in array.flat]
    wide = np.float64 if dtype.is_float else np.int64
    return np.array(numbers, wide).reshape(array.shape).astype(dtype.storage)


def _plain(number: Number, dtype: DType) -> float:
    if isinstance(number, Ratio | Real):
        return from_bits(pin(as_real(number, dtype).bits))
    return number if isinstance(number, float) else pin(number)


def _as_dims(array: Array) -> Array:
    """As objects: `Dim`s, or for a float type also floats, `Ratio`s and `Real`s."""
    if array.dtype == object or array.dtype.kind == "f":
        return array.astype(object, copy=False)
    return array.astype(np.int64).astype(object)


def _elementwise(function: Callable[..., Any], *arrays: Array) -> Array:
    columns = [_as_dims(array).flat for array in arrays]
    result = np.empty(arrays[0].size, object)
    result[:] = [function(*row) for row in zip(*columns, strict=True)]
    return result.reshape(arrays[0].shape)


def _symbolic_map(tensor: t.Map, arrays: list[Array]) -> Array | None:
    """Integer arithmetic on sizes, or None if the operation needs plain numbers."""
    dtypes = {x.dtype for x in (tensor, *tensor.inputs)}
    if not dtypes <= {*_SIZE_TYPES, DType.bool_}:
        if not dtypes <= {*_SIZE_TYPES, DType.float32, DType.float64}:
            return None
        apply = functools.partial(apply_to_sizes, tensor.op, tensor.source.dtype, tensor.dtype)
        result = _elementwise(apply, *arrays)
        return None if any(item is None for item in result.flat) else result
    if tensor.op == "check":
        for valid in _as_dims(arrays[1]).flat:
            require(valid, tensor.detail)
        return arrays[0]
    function = OPERATIONS[tensor.op].symbolic
    if tensor.op == "convert":
        function = (lambda x: 1 - dim.equal(x, 0)) if tensor.dtype is DType.bool_ else (lambda x: x)
    is_logic = tensor.op.startswith(("bitwise", "invert"))
    if function is None or (is_logic and tensor.dtype is not DType.bool_):
        return None
    result = _elementwise(function, *arrays)
    if tensor.dtype is DType.int32 and not all(assume(fits_int32(x)) for x in result.flat):
        return None
    return result


def _map(tensor: t.Map, arrays: list[Array]) -> Array:
    if any(array.dtype == object for array in arrays):
        if (result := _symbolic_map(tensor, arrays)) is not None:
            return result
        arrays = [_pinned(a, x.dtype) for a, x in zip(arrays, tensor.inputs, strict=True)]
    if tensor.op == "check" and not arrays[1].all():
        raise ShapeError(tensor.detail)
    if tensor.op == "reinterpret":
        return arrays[0].view(tensor.dtype.storage)
    function = OPERATIONS[tensor.op].numeric
    if function is None:
        return arrays[0].astype(tensor.dtype.storage, copy=False)
    wide = [a.astype(np.float32) if a.dtype == np.float16 else a for a in arrays]
    return np.asarray(function(*wide)).astype(tensor.dtype.storage, copy=False)


def _view(tensor: t.View, source: Array, shape: tuple[int, ...]) -> Array:
    if 0 in shape:
        return np.empty(shape, source.dtype)
    strides = [0] * len(shape)
    for source_stride, terms in zip(source.strides, tensor.steps, strict=True):
        for axis, step in terms:
            strides[axis] += source_stride * pin(step) if shape[axis] > 1 else 0
    corner: Any = tuple(slice(pin(offset), None) for offset in tensor.offsets)
    return np.lib.stride_tricks.as_strided(source[(*corner, ...)], shape, strides, writeable=False)


def _reduce(tensor: t.Reduce, source: Array, shape: tuple[int, ...]) -> Array:
    operation, start = OPERATIONS[tensor.op], identity_of(tensor.op, tensor.dtype)
    if source.dtype == object and tensor.dtype is DType.int64:
        function: Any = np.frompyfunc(cast(Any, operation.symbolic), 2, 1)
        for axis in tensor.axes:
            source = function.reduce(source, axis, keepdims=True, initial=start)
        return source
    source = _pinned(source, tensor.dtype)
    wide = source.astype(np.float64) if tensor.dtype.is_float else source
    result = cast(Any, operation.numeric).reduce(wide, tensor.axes, initial=start)
    return np.asarray(result).astype(tensor.dtype.storage).reshape(shape)


def _input(tensor: t.Input, shape: tuple[int, ...]) -> Array:
    elements = np.empty(int(np.prod(shape)), object)
    elements[:] = [tensor.element(index) for index in range(elements.size)]
    dtype, elements = tensor.dtype, elements.reshape(shape)
    if dtype in FLOAT_TYPES:
        return _elementwise(lambda bits: Real.decoded(bits, dtype), elements)
    if dtype.kind == "uint" and dtype.itemsize < 8:
        return _elementwise(lambda bits: bits % 256**dtype.itemsize, elements)
    if dtype.is_integer:
        return elements
    return _pinned(elements, DType.int64).astype(f"i{dtype.itemsize}").view(dtype.storage)


def compute(tensor: Tensor, arrays: list[Array]) -> Array:
    """One primitive from its inputs' values. An array of objects holds `Dim`s."""
    shape = tuple(map(pin, tensor.shape))
    match tensor:
        case t.Constant():
            return tensor.data.read()
        case t.Input():
            return _input(tensor, shape)
        case t.Fill(value=Expr() as size):
            single = np.array(size, object)
            is_size = tensor.dtype in (*_SIZE_TYPES, DType.bool_)
            return np.broadcast_to(single if is_size else _pinned(single, tensor.dtype), shape)
        case t.Fill():
            return np.broadcast_to(np.array(tensor.value, tensor.dtype.storage), shape)
        case t.Iota():
            return np.arange(shape[0], dtype=np.int64)
        case t.View():
            return _view(tensor, arrays[0], shape)
        case t.Reshape() | t.Buffered() | t.Tied():
            return arrays[0].reshape(shape)
        case t.Map():
            return _map(tensor, arrays)
        case t.Reduce():
            return _reduce(tensor, arrays[0], shape)
        case t.Take():
            # The added axis keeps a single element an array.
            indices = tuple(_pinned(index, DType.int64)[None] for index in arrays[1:])
            return arrays[0][indices].reshape(shape)
    assert isinstance(tensor, t.Assemble)
    symbolic = any(array.dtype == object for array in arrays)
    whole = np.empty(shape, object if symbolic else tensor.dtype.storage)
    for corner, piece in zip(tensor.corners, arrays, strict=True):
        region = (slice(pin(c), pin(c) + n) for c, n in zip(corner, piece.shape, strict=True))
        whole[tuple(region)] = _as_dims(piece) if symbolic else piece
    return whole


def _saturates(tensor: Tensor) -> bool:
    return isinstance(tensor, t.Map) and tensor.op == "saturate"


def _saturated(tensor: Tensor, exact: Array) -> Array:
    """Evaluates a `saturate`. Symbolic sizes cannot wrap, and the estimate would pin them."""
    return exact if exact.dtype == object else compute(tensor, [exact, evaluate(tensor.inputs[1])])


def evaluate(root: Tensor) -> Array:
    """The value of a tensor that depends only on constants, sizes and small inputs."""
    known = _known.get()
    known = {} if known is None else known
    values: dict[Tensor, Array] = {}

    def is_known(tensor: Tensor) -> bool:
        if tensor in known:
            values[tensor] = known[tensor]
            return True
        is_small = not isinstance(tensor.size, int) or tensor.size <= _MAX_CONTROL_ELEMENTS
        if not (is_small if isinstance(tensor, t.Input) else can_compute(tensor)):
            raise DataDependent(root)
        return False

    order = walk([root], stop=is_known)
    inputs = (x for x in order if isinstance(x, t.Input))
    are_sizes = all(isinstance(x.size, int) and x.dtype in _SIZE_TYPES for x in inputs)
    # Other inputs may only be rearranged.
    if not (are_sizes or all(isinstance(x, t.Input | t.View | t.Reshape) for x in order)):
        raise DataDependent(root)
    if estimates := {x.inputs[1] for x in order if _saturates(x)}:
        order = walk([root], stop=lambda x: x in estimates or x in known)
    last_use = {source: tensor for tensor in order for source in tensor.inputs}
    with np.errstate(all="ignore"):
        for tensor in order:
            if _saturates(tensor):
                values[tensor] = _saturated(tensor, values[tensor.source])
            else:
                values[tensor] = compute(tensor, [values[source] for source in tensor.inputs])
            if are_sizes and values[tensor].size <= _MAX_CONTROL_ELEMENTS:
                known[tensor] = values[tensor]
            for source in set(tensor.inputs) - estimates:
                if last_use[source] is tensor:
                    del values[source]
    return values[root]


@contextmanager
def remembering(known: dict[Tensor, Array]) -> Iterator[None]:
    """Meanwhile, `evaluate` keeps small values in `known`. They rest on the guards made so far."""
    token = _known.set(known)
    try:
        yield
    finally:
        _known.reset(token)


def dims_of(tensor: Tensor) -> list[Dim]:
    """A control tensor's elements as `Dim`s. Integers stay symbolic, and floats are truncated."""
    if tensor.dtype.is_float:
        numbers = numbers_of(tensor)
        reals = (Real.of(x) for x in numbers if not isinstance(x, int | Expr))
        require(
            dim.both(*map(Real.is_integer_range, reals)), "{} cannot be read as integers", numbers
        )
        return [x if isinstance(x, int | Expr) else Real.of(x).truncated() for x in numbers]
    return list(_as_dims(evaluate(tensor)).flat)


def numbers_of(tensor: Tensor) -> list[Dim | float | Real]:
    """The elements of a control tensor of any type: `Dim`s where they are known to be whole."""
    if not tensor.dtype.is_float:
        return [*dims_of(tensor)]
    values = evaluate(tensor)
    if tensor.dtype is DType.bfloat16 and values.dtype != object:
        values = _from_bfloat16(values)
    numbers = (
        as_real(x, tensor.dtype).simplest() if isinstance(x, Ratio) else x
        for x in _as_dims(values).flat
    )
    return [
        int(x) if isinstance(x, float) and x % 1 == 0 and abs(x) < 2**53 else x for x in numbers
    ]


def _from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def value_of(tensor: Tensor) -> Array:
    """A control tensor as plain numbers. Each new value costs a variant: prefer `dims_of`."""
    if tensor.dtype.is_raw_bits:
        raise Decline(f"a control input of type {tensor.dtype} is not supported")
    return _pinned(evaluate(tensor), tensor.dtype)


def ints_of(tensor: Tensor) -> list[int]:
    return [int(item) for item in value_of(tensor).flat]


def known_scalar(tensor: Tensor) -> float | None:
    """The value of a `Fill` or a one-element constant, seen through views. Otherwise None."""
    tensor = before_views(tensor)
    if isinstance(tensor, t.Fill):
        return None if isinstance(tensor.value, Expr) else tensor.value
    if isinstance(tensor, t.Constant) and tensor.size == 1:
        data = tensor.data.read()
        if tensor.dtype is DType.bfloat16:
            return float(_from_bfloat16(data).item())
        return None if tensor.dtype.is_raw_bits else cast(float, data.item())
    return None
