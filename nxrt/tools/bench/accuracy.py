"""How far one engine's outputs lie from another's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 3e-2, "float8": 0.15}


def tolerance_of(dtype: str) -> float:
    """The relative L2 error that rounding can explain. Other types must be equal."""
    return next((bound for name, bound in _TOLERANCES.items() if dtype.startswith(name)), 0.0)


def strict_error(output: Any, expected: Any) -> float:
    """The relative L2 error of one value. It is infinite if types differ, and 0 only if equal."""
    ours, theirs = leaves(output), leaves(expected)
    if [(x.dtype, x.shape) for x in ours] != [(x.dtype, x.shape) for x in theirs]:
        return math.inf
    errors = list(map(_tensor_error, ours, theirs))
    # Large integers that differ can be equal as floats.
    if any(x.dtype.kind in "iu" and (x != y).any() for x, y in zip(ours, theirs, strict=True)):
        errors.append(float(np.finfo(np.float64).eps))
    return max(errors, default=0.0)


def comparable(value: Any) -> int:
    """How many elements a value has, other than NaNs: those agree whatever was computed."""
    if isinstance(value, dict):
        return comparable(np.array(list(value.values())))
    if isinstance(value, list):
        return sum(map(comparable, value))
    return sum(
        int(np.count_nonzero(x == x)) if x.dtype.kind == "f" else x.size for x in leaves(value)
    )


def relative_error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 error of any output.

    It is infinite where the counts, the shapes, the strings, the NaNs or the infinities disagree.
    """
    if len(outputs) != len(expected):
        return math.inf
    return max(map(_value_error, outputs, expected), default=0.0)


def leaves(value: Any) -> list[Any]:
    """The arrays in a tensor, a sequence, a map or an empty optional."""
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()), np.float32)]
    if isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [np.asarray(value)]


def _value_error(output: Any, expected: Any) -> float:
    ours, theirs = leaves(output), leaves(expected)
    if len(ours) != len(theirs):
        return math.inf
    return max(map(_tensor_error, ours, theirs), default=0.0)


def _tensor_error(output: Any, expected: Any) -> float:
    if {output.dtype.kind, expected.dtype.kind} & set("OSU"):
        return 0.0 if np.array_equal(output, expected) else math.inf
    actual, wanted = np.asarray(output, np.float64), np.asarray(expected, np.float64)
    if actual.shape != wanted.shape:
        return math.inf
    finite = np.isfinite(actual) & np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        actual, wanted = actual[finite], wanted[finite]
    # np.linalg.norm would wake BLAS threads, which then spin beside the engines.
    distance = math.sqrt(np.square(actual - wanted).sum())
    size = math.sqrt(np.square(wanted).sum())
    return distance / size if size else distance
