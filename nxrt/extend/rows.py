"""Finds the inputs that `parallel=True` may slice, by reading how a kernel indexes them.

A dataflow analysis over Numba's IR gives each variable a role. It accepts this pattern:

    for i in range(x.shape[0]):     # one such loop, with no loop-carried variable
        y[i] = f(x[i], other[i])    # i is only ever a first index, so `other` is sliced too

Any other use of a sliced array, of its length or of `i` leaves the kernel on one thread.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from enum import Enum, auto
from types import FunctionType

import numba

from nxrt.numba_private import Statement, statements


class _Role(Enum):
    """The kinds of value that slicing the arrays would change."""

    ARRAY = auto()
    SHAPE = auto()
    LENGTH = auto()
    RANGE = auto()
    ROW = auto()
    """The loop's counter, or a tuple of indices that begins with it."""
    UNKNOWN = auto()


def paired_inputs(
    function: FunctionType, inputs: Collection[str], sliced: Collection[str]
) -> set[str] | None:
    """The `inputs` that must be sliced with the parameters `sliced`. None if slicing is unsafe."""
    try:
        code = statements(function)
    except Exception:  # Compiling the function will report it.
        return None
    roles = _roles(code, sliced)
    subscripts = (x.operands for x in code if x.operation == "getitem")
    paired = {array for array, index in subscripts if roles.get(index) is _Role.ROW}
    paired.intersection_update(inputs)
    roles = _roles(code, {*sliced, *paired})
    # A loop-carried variable could count the rows, unseen by `_roles`.
    are_independent = [x.detail for x in code if x.operation == "iternext" and roles[x.target]]
    return paired if are_independent == [True] and _Role.UNKNOWN not in roles.values() else None


def _roles(code: list[Statement], sliced: Collection[str]) -> dict[str, _Role | None]:
    """The role of each variable. A use or an assignment that fits no rule leaves an UNKNOWN."""
    roles: dict[str, _Role | None] = {}
    # Twice, for a variable that is read further up than it is assigned.
    for statement in code * 2:
        role = _role_of(statement, [roles.get(name) for name in statement.operands], sliced)
        is_consistent = roles.get(statement.target, role) is role
        roles[statement.target] = role if is_consistent else _Role.UNKNOWN
    return roles


def _role_of(
    statement: Statement, operands: list[_Role | None], sliced: Collection[str]
) -> _Role | None:
    detail = statement.detail
    if statement.operation == "arg":
        return _Role.ARRAY if detail in sliced else None
    if not any(operands):
        return None
    match statement.operation, *operands:
        case "copy", _:
            return operands[0]
        case ("getitem", _Role.ARRAY, _Role.ROW) | ("setitem", _Role.ARRAY, _Role.ROW, None):
            return None
        case "build_tuple", _Role.ROW, *others if not any(others):
            return _Role.ROW
        case "getattr", _Role.ARRAY if detail in ("shape", "dtype", "ndim"):
            return _Role.SHAPE if detail == "shape" else None
        case ("binop", _Role.ARRAY, None) | ("binop", None, _Role.ARRAY):
            if detail in (operator.is_, operator.is_not):
                return None
        case "exhaust_iter", _Role.SHAPE:
            return _Role.SHAPE
        case "getitem" | "static_getitem", _Role.SHAPE, *index if not any(index):
            if isinstance(detail, int) and detail >= 0:
                return None if detail else _Role.LENGTH
        case "call", None, _Role.ARRAY if detail is len:
            return _Role.LENGTH
        case "call", None, _Role.LENGTH if detail is range or detail is numba.prange:
            return _Role.RANGE
        case "getiter" | "iternext", _Role.RANGE:
            return _Role.RANGE
        case "pair_first", _Role.RANGE:
            return _Role.ROW
        case "pair_second", _Role.RANGE:
            return None
    return _Role.UNKNOWN
