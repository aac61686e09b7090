"""Recognises an operand that is dequantized from 8-bit integers: `(codes - zero) * scale`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor

_BYTES = (DType.uint8, DType.int8)
_EXACT = (DType.int32, DType.float32)
"""The types that hold any difference of two bytes."""
_MAX_STEPS = 12


@dataclass(frozen=True)
class Quantized:
    """The operand is `(codes - zero) * scale`. All three are broadcast to its shape."""

    codes: Tensor
    zero: Tensor | None = None
    scale: Tensor | None = None


def moved_like(x: Tensor, part: Tensor) -> Tensor:
    """Applies the view or reshape `x` to `part`, which has the shape of `x.source`."""
    if isinstance(x, t.View):
        return p.view(part, x.shape, [dict(terms) for terms in x.steps], x.offsets)
    single = uniform(part)
    return p.reshape(part, x.shape) if single is None else p.broadcast_to(single, x.shape)


def as_quantized(x: Tensor, budget: int = _MAX_STEPS) -> Quantized | None:
    if x.dtype in _BYTES:
        return Quantized(x)
    if x.dtype not in _EXACT or not budget or not isinstance(x, t.View | t.Reshape | t.Map):
        return None
    if (inner := as_quantized(x.source, budget - 1)) is None:
        return None
    if not isinstance(x, t.Map):
        parts = (None if y is None else moved_like(x, y) for y in (inner.zero, inner.scale))
        return Quantized(moved_like(x, inner.codes), *parts)
    if inner.scale is not None:
        return None
    if x.op == "convert":
        return inner
    if x.op == "multiply" and x.dtype.is_float:
        return dataclasses.replace(inner, scale=x.inputs[1])
    if x.op == "subtract" and inner.zero is None:
        zero = as_quantized(x.inputs[1], budget - 1)
        if zero is not None and zero.zero is None and zero.scale is None:
            return dataclasses.replace(inner, zero=zero.codes)
    return None


def uniform(x: Tensor) -> Tensor | None:
    """The scalar that `x` is a broadcast of, if any."""
    while isinstance(x, t.View | t.Reshape) and x.size != 1:
        x = x.source
    if isinstance(x, t.Fill):
        return p.full((), x.value, x.dtype)
    return p.reshape(x, ()) if x.size == 1 else None


def along_one_axis(x: Tensor, axis: int) -> Tensor | None:
    """The vector along `axis` that `x` is a broadcast of, if any."""
    if (single := uniform(x)) is not None:
        return p.broadcast_to(single, [x.shape[axis]])
    if not isinstance(x, t.View) or any(d != axis for terms in x.steps for d, _ in terms):
        return None
    return p.view(x, [x.shape[axis]], [{0: 1} if d == axis else {} for d in range(x.rank)])
