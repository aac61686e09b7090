"""The elementwise operations that a `Map` may name.

Each has a function of the same name in `nxrt.kernels.dsl.arithmetic` or `nxrt.kernels.math`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim


@dataclass(frozen=True)
class Operation:
    cost: int
    """Roughly how many instructions it takes."""
    numeric: Callable[..., Any] | None = None
    """The same on NumPy arrays, for folding constants."""
    symbolic: Callable[..., Dim] | None = None
    """The same on sizes, for shape arithmetic."""
    gives_bool: bool = False


def _truncating_divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    magnitude = dim.floor_divide(dim.maximum(a, -a), dim.maximum(b, -b))
    return dim.select(dim.equal(dim.less(a, 0), dim.less(b, 0)), magnitude, -magnitude)


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _saturate(exact: Array, estimate: Array) -> Any:
    low, high = np.iinfo(exact.dtype).min, np.iinfo(exact.dtype).max
    return np.where(estimate >= high, high, np.where(estimate <= low, low, exact))


OPERATIONS = {
    "add": Operation(1, np.add, lambda a, b: a + b),
    "subtract": Operation(1, np.subtract, lambda a, b: a - b),
    "multiply": Operation(1, np.multiply, lambda a, b: a * b),
    "multiply_add": Operation(1, lambda a, b, c: a * b + c),
    "divide": Operation(4, _truncating_divide, _divide_sizes),
    "fmod": Operation(100, np.fmod, lambda a, b: a - _divide_sizes(a, b) * b),
    "negative": Operation(1, np.negative, lambda a: -a),
    "absolute": Operation(1, np.absolute, lambda a: dim.maximum(a, -a)),
    "maximum": Operation(1, np.maximum, dim.maximum),
    "minimum": Operation(1, np.minimum, dim.minimum),
    "larger": Operation(1, np.fmax),
    "equal": Operation(1, np.equal, dim.equal, gives_bool=True),
    "not_equal": Operation(1, np.not_equal, lambda a, b: 1 - dim.equal(a, b), gives_bool=True),
    "less": Operation(1, np.less, dim.less, gives_bool=True),
    "less_equal": Operation(1, np.less_equal, dim.at_most, gives_bool=True),
    "where": Operation(1, np.where, dim.select),
    # The symbolic forms of these four serve bools only.
    "bitwise_and": Operation(1, np.bitwise_and, dim.both),
    "bitwise_or": Operation(1, np.bitwise_or, dim.either),
    "bitwise_xor": Operation(1, np.bitwise_xor, lambda a, b: 1 - dim.equal(a, b)),
    "invert": Operation(1, np.invert, lambda a: 1 - a),
    "left_shift": Operation(3, np.left_shift),
    "right_shift": Operation(3, np.right_shift),
    "sqrt": Operation(6, np.sqrt),
    "floor": Operation(1, np.floor),
    "ceil": Operation(1, np.ceil),
    "rint": Operation(1, np.rint),
    "copysign": Operation(2, np.copysign),
    "convert": Operation(1),
    "saturate": Operation(4, _saturate),
    "reinterpret": Operation(1),
    "check": Operation(2),
    "exp": Operation(14, np.exp),
    "exp_nonpositive": Operation(11, np.exp),
    "expm1": Operation(20, np.expm1),
    "log": Operation(22, np.log),
    "log1p": Operation(26, np.log1p),
    "softplus": Operation(40, lambda x: np.logaddexp(x, 0)),
    "sigmoid": Operation(18, lambda x: np.exp(-np.logaddexp(-x, 0))),
    "erf": Operation(20, _erf),
    "gelu": Operation(22),
    "gelu_tanh": Operation(22),
    "power": Operation(80, np.power),
    "integer_power": Operation(60),
    "sin": Operation(24, np.sin),
    "cos": Operation(24, np.cos),
    "tan": Operation(30, np.tan),
    "asin": Operation(30, np.arcsin),
    "acos": Operation(30, np.arccos),
    "atan": Operation(30, np.arctan),
    "sinh": Operation(30, np.sinh),
    "cosh": Operation(24, np.cosh),
    "tanh": Operation(18, np.tanh),
    "asinh": Operation(40, np.arcsinh),
    "acosh": Operation(40, np.arccosh),
    "atanh": Operation(40, np.arctanh),
}


def identity_of(op: str, dtype: DType) -> float:
    """The identity element of a reduction: what it gives for no elements."""
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if dtype.is_float:
        return math.inf if op == "minimum" else -math.inf
    if dtype is DType.bool_:
        return op == "minimum"
    limits = np.iinfo(dtype.storage)
    return int(limits.max if op == "minimum" else limits.min)
