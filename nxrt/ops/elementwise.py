"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools

from nxrt import dtypes
from nxrt import primitives as p
from nxrt.errors import Decline
from nxrt.ops.registry import op
from nxrt.primitives import Tensor

_UNARY = {
    "Abs": "absolute", "Neg": "negative", "Not": "invert", "Sqrt": "sqrt", "Exp": "exp",
    "Log": "log", "Tanh": "tanh", "Erf": "erf", "Sigmoid": "sigmoid",
}  # fmt: skip
_BINARY = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "And": "bitwise_and",
    "Or": "bitwise_or", "Equal": "equal", "Less": "less",
}  # fmt: skip

for _name, _operation in _UNARY.items():
    op(_name, since=1)(functools.partial(lambda name, x: p.apply(name, x), _operation))
for _name, _operation in _BINARY.items():
    op(_name, since=7)(functools.partial(lambda name, a, b: p.apply(name, a, b), _operation))


@op()
def Reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op()
def IsNaN(x: Tensor) -> Tensor:
    return p.apply("not_equal", x, x)


@op(since=7)
def Pow(x: Tensor, y: Tensor) -> Tensor:
    exponent = p.known_scalar(y)
    if exponent in (2, 3) and y.rank <= x.rank and y.size == 1:
        return x * x if exponent == 2 else x * x * x
    if not x.dtype.is_float:
        raise Decline("integer powers are not supported")
    return p.apply("power", x, p.cast(y, x.dtype))


@op()
def Where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return p.where(condition, x, y)


@op(since=6)
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = dtypes.from_code(to)
    if dtype is None or (dtype.is_float and dtype.itemsize == 1):
        raise Decline(f"casts to ONNX type {to} are not supported")
    return p.cast(x, dtype)


@op(since=6)
def Relu(x: Tensor) -> Tensor:
    return p.maximum(x, 0)


@op(since=11)
def Clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for bound, limit in ((low, p.maximum), (high, p.minimum)):
        if bound is not None:
            literal = p.known_scalar(bound)
            x = limit(x, bound if literal is None else literal)
    return x


@op()
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return p.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)
