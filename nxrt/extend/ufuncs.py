"""NumPy's ufuncs in primitives, by name. The operands arrive in the types that NumPy chose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops import elementwise as ops
from nxrt.primitives import Tensor

Rule = Callable[..., Tensor | None]
"""Gives None for types that it does not serve."""


def _divisor(b: Tensor) -> Tensor:
    """`b` with integer 0 replaced by 1. NumPy does not fail there, and the path may be unused."""
    return b if b.dtype.is_float or p.known_scalar(b) else p.where(p.equal(b, 0), 1, b)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype.is_float:
        return None
    rounds = p.apply("not_equal", p.apply("fmod", a, _divisor(b)), 0) & ((a < 0) ^ (b < 0))
    return p.where(p.equal(b, 0), 0, a / _divisor(b) - p.cast(rounds, a.dtype))


def _on_floats(rule: Rule, otherwise: Rule) -> Rule:
    return lambda x: (rule if x.dtype.is_float else otherwise)(x)


def _named(name: str) -> Rule:
    return functools.partial(p.apply, name)


def truth(x: Tensor) -> Tensor:
    return x if x.dtype is DType.bool_ else p.apply("not_equal", x, 0)


_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "minimum"),
    *("less", "less_equal", "left_shift", "right_shift", "sqrt", "rint", "copysign", "exp"),
    *("expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
)
INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

ON_BOOLS: dict[str, Rule] = {
    **{x: _named(x) for x in ("equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor")},
    "invert": _named("invert"),
    "logical_and": lambda a, b: truth(a) & truth(b),
    "logical_or": lambda a, b: truth(a) | truth(b),
    "logical_xor": lambda a, b: truth(a) ^ truth(b),
    "logical_not": lambda x: ~truth(x),
}
ON_NUMBERS: dict[str, Rule] = {
    **ON_BOOLS,
    **{name: _named(name) for name in _SAME_NAME},
    **{f"arc{name}": _named(f"a{name}") for name in INVERSES},
    "greater": ops.Greater,
    "greater_equal": ops.GreaterOrEqual,
    "positive": lambda x: x,
    "fabs": abs,
    "square": lambda x: x * x,
    "sign": lambda x: p.where(p.equal(x, 0), 0, ops.Sign(x)),
    "power": ops.Pow,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: ops.Mod(a, _divisor(b)),
    "fmod": lambda a, b: p.apply("fmod", a, _divisor(b)),
    "floor": _on_floats(_named("floor"), lambda x: x),
    "ceil": _on_floats(_named("ceil"), lambda x: x),
    "trunc": _on_floats(lambda x: p.apply("copysign", p.apply("floor", abs(x)), x), lambda x: x),
    "reciprocal": _on_floats(ops.Reciprocal, lambda x: None),
    "isnan": ops.IsNaN,
    "isinf": _on_floats(ops.IsInf, lambda x: p.full(x.shape, False, DType.bool_)),
    "isfinite": _on_floats(lambda x: abs(x) < math.inf, lambda x: p.equal(x, x)),
    "exp2": lambda x: p.apply("power", 2.0, x),
    "log2": lambda x: p.apply("log", x) / math.log(2),
    "log10": lambda x: p.apply("log", x) / math.log(10),
}
