"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.ops.arguments import scalar
from nxrt.ops.casts import as_float, widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.rules import broadcast_shapes

_UNARY = {
    "Abs": "absolute", "Neg": "negative", "Not": "invert", "BitwiseNot": "invert", "Sqrt": "sqrt",
    "Floor": "floor", "Ceil": "ceil", "Round": "rint", "Exp": "exp", "Log": "log", "Sin": "sin",
    "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan", "Sinh": "sinh",
    "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Sigmoid": "sigmoid", "Softplus": "softplus",
}  # fmt: skip
_BINARY = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "And": "bitwise_and", "Or": "bitwise_or",
    "Xor": "bitwise_xor", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
}  # fmt: skip
_LARGEST = {
    DType.float16: 65504.0,
    DType.bfloat16: 3.3895313892515355e38,
    DType.float32: 3.4028234663852886e38,
    DType.float64: 1.7976931348623157e308,
}

for _name, _operation in _UNARY.items():
    op(_name)(functools.partial(lambda name, x: p.apply(name, x), _operation))
for _name, _operation in _BINARY.items():
    op(_name, since=7)(functools.partial(lambda name, a, b: p.apply(name, a, b), _operation))


def inlined(x: Tensor) -> Tensor:
    """Turns a one-element constant into a literal, which is compiled into the kernel."""
    value = p.known_scalar(x)
    return x if value is None else p.full(x.shape, value, x.dtype)


@op(since=7)
def Greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@op()
def GreaterOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@op(since=7)
def Div(a: Tensor, b: Tensor) -> Tensor:
    # A literal divisor turns an integer division into a multiplication.
    return a / (b if b.dtype.is_float else inlined(b))


@op()
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    b = b if b.dtype.is_float else inlined(b)
    rest = p.apply("fmod", a, b)
    if fmod or a.dtype.kind == "uint":
        return rest
    floored = p.where(p.apply("not_equal", rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return p.apply("copysign", floored, b) if a.dtype.is_float else floored


@op()
def BitShift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise Decline(f"direction must be LEFT or RIGHT, not {direction!r}")
    return p.apply(f"{direction.lower()}_shift", x, inlined(count))


@op()
def Reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op()
def Sign(x: Tensor) -> Tensor:
    """As in ORT, -0 gives +0, and NaN gives 0 in a narrow float but NaN in the others."""
    if x.dtype.kind == "uint":
        return p.minimum(x, 1)
    rest = p.full((), 0, x.dtype) if x.dtype.is_narrow_float else abs(x)
    return p.where(x > 0, 1, p.where(x < 0, -1, rest))


@op()
def Erf(x: Tensor) -> Tensor:
    return p.cast(p.apply("erf", as_float(x)), x.dtype)


@op()
def IsNaN(x: Tensor) -> Tensor:
    return p.apply("not_equal", x, x)


@op()
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if not (detect_negative or detect_positive):
        return p.full(x.shape, False, DType.bool_)
    signed = abs(x) if detect_negative and detect_positive else x
    return p.equal(signed, math.inf if detect_positive else -math.inf)


def _square_root_power(x: Tensor) -> Tensor:
    """`pow(x, 0.5)`. Unlike `sqrt`, it gives +0 for -0 and infinity for minus infinity."""
    return p.where(p.equal(x, -math.inf), math.inf, abs(p.apply("sqrt", x)))


_CHEAP_POWERS: dict[float | None, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
_CHEAP_FLOAT_POWERS = _CHEAP_POWERS | {
    -1: Reciprocal,
    0.5: _square_root_power,
    -0.5: lambda x: 1 / _square_root_power(x),
}


@op(since=7)
def Pow(x: Tensor, y: Tensor) -> Tensor:
    exponent = p.known_scalar(y)
    if cheap := (_CHEAP_FLOAT_POWERS if x.dtype.is_float else _CHEAP_POWERS).get(exponent):
        return p.broadcast_to(cheap(x), broadcast_shapes(x.shape, y.shape))
    if x.dtype.is_integer and y.dtype.is_integer:
        return p.apply("integer_power", x, y)
    fits_float32 = y.dtype is DType.float32 or y.dtype.itemsize < 4
    wide = x.dtype.compute if x.dtype.is_float and fits_float32 else DType.float64
    y = p.cast(y, wide)
    rounded = p.cast(p.apply("power", p.cast(x, wide), y), x.dtype)
    if x.dtype.is_float:
        return rounded
    is_whole = p.equal(p.apply("floor", y), y) & (abs(y) < 2.0**63)
    count = p.cast(p.where(is_whole, y, 0), DType.int64)
    return p.where(is_whole, p.apply("integer_power", x, count), rounded)


@op(since=6)
def Sum(first: Tensor, *others: Tensor) -> Tensor:
    total = widen(first)
    return p.cast(sum((p.cast(x, total.dtype) for x in others), total), first.dtype)


@op(since=6)
def Mean(first: Tensor, *others: Tensor) -> Tensor:
    total = Sum(widen(first), *others)
    return p.cast(total / (1 + len(others)), first.dtype)


@op(since=6)
def Max(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(p.maximum, others, first)


@op(since=6)
def Min(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(p.minimum, others, first)


def _bounded(x: Tensor, bound: Tensor | None, name: str) -> Tensor:
    """Clips at "min" or "max". A NaN bound is ignored. The default is the type's finite limit."""
    limit, sign = (p.maximum, -1) if name == "min" else (p.minimum, 1)
    if bound is None:
        if not x.dtype.is_float:
            return x
        last = sign * _LARGEST[x.dtype]
        # A narrow float is held in float32, where a finite value may exceed its type's limit.
        is_narrow = x.dtype.is_narrow_float
        return p.where(p.equal(x, sign * math.inf), last, x) if is_narrow else limit(x, last)
    bound = inlined(scalar(bound, name))
    value = p.known_scalar(bound)
    if x.dtype.is_float and (value is None or math.isnan(value)):
        bound = p.where(IsNaN(bound), sign * math.inf, bound)
    return limit(x, bound)


@op("Clip", since=6)
def clip_by_attributes(
    x: Tensor, *, min: float = -_LARGEST[DType.float32], max: float = _LARGEST[DType.float32]
) -> Tensor:
    return Clip(x, p.full((), min, x.dtype), p.full((), max, x.dtype))


@op(since=11)
def Clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return _bounded(_bounded(x, low, "min"), high, "max")


@op()
def Where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return p.where(condition, x, y)
