"""Finds the inputs that `parallel=True` may slice, by reading how a kernel indexes them.

Shapes cannot tell an input whose rows go with the output's from a table. The code can, if it has
one loop over the rows, and uses that loop's counter only as the first index of its arrays.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from enum import Enum, auto
from types import FunctionType
from typing import Any

import numba
from numba.core import analysis, ir, ir_utils
from numba.core.compiler import run_frontend


class _Role(Enum):
    """What a variable holds, if that differs between a slice and the whole."""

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
    """Those `inputs` that must be sliced along with the parameters `sliced`. None if unclear."""
    try:
        code = run_frontend(function)
    except Exception:  # Compiling the function will report it.
        return None
    roles = _roles(code, sliced)
    paired = {array for array, index in _subscripts(code) if roles.get(index) is _Role.ROW}
    paired.intersection_update(inputs)
    roles = _roles(code, {*sliced, *paired})
    is_clear = _Role.UNKNOWN not in roles.values() and _has_one_plain_loop(code, roles)
    return paired if is_clear else None


def _statements(code: Any) -> Iterator[Any]:
    return (statement for label in sorted(code.blocks) for statement in code.blocks[label].body)


def _operation(statement: Any) -> str:
    value = getattr(statement, "value", None)
    return value.op if isinstance(value, ir.Expr) else ""


def _subscripts(code: Any) -> Iterator[tuple[str, str]]:
    for statement in _statements(code):
        if _operation(statement) == "getitem":
            yield statement.value.value.name, statement.value.index.name


def _roles(code: Any, sliced: Collection[str]) -> dict[str, _Role | None]:
    """The role of each variable. A use or an assignment that fits no rule leaves an UNKNOWN."""
    roles: dict[str, _Role | None] = {}
    # Twice, for a variable that is read further up than it is assigned.
    for statement in [*_statements(code)] * 2:
        if isinstance(statement, ir.Assign):
            value, name = statement.value, statement.target.name
            if isinstance(value, ir.Arg):
                role = _Role.ARRAY if value.name in sliced else None
            elif isinstance(value, ir.Expr):
                role = _role_of(value, roles, code)
            else:
                role = roles.get(value.name) if isinstance(value, ir.Var) else None
            roles[name] = role if roles.get(name, role) is role else _Role.UNKNOWN
        elif any(roles.get(x.name) for x in statement.list_vars()):
            is_store = isinstance(statement, ir.SetItem)
            used = (statement.target, statement.index, statement.value) if is_store else ()
            if [roles.get(x.name) for x in used] != [_Role.ARRAY, _Role.ROW, None]:
                roles[str(statement)] = _Role.UNKNOWN
    return roles


def _role_of(value: Any, roles: dict[str, _Role | None], code: Any) -> _Role | None:
    if not (used := [role for x in value.list_vars() if (role := roles.get(x.name))]):
        return None
    if value.op == "getitem":
        used = [role for x in (value.value, value.index) if (role := roles.get(x.name))]
    match value.op, used:
        case "getitem", [_Role.ARRAY, _Role.ROW]:
            return None
        case "build_tuple", [_Role.ROW] if roles.get(value.items[0].name):
            return _Role.ROW
        case "getattr", [_Role.ARRAY] if value.attr in ("shape", "dtype", "ndim"):
            return _Role.SHAPE if value.attr == "shape" else None
        case "binop", [_Role.ARRAY] if value.fn in (operator.is_, operator.is_not):
            return None
        case "exhaust_iter", [_Role.SHAPE]:
            return _Role.SHAPE
        case (("getitem" | "static_getitem"), [_Role.SHAPE]):
            axis = _constant(code, value.index)
            if isinstance(axis, int) and axis >= 0:
                return None if axis else _Role.LENGTH
        case "call", [_Role.ARRAY] if _constant(code, value.func) is len:
            return _Role.LENGTH
        case "call", [_Role.LENGTH] if len(value.args) == 1:
            if any(_constant(code, value.func) is each for each in (range, numba.prange)):
                return _Role.RANGE
        case (("getiter" | "iternext"), [_Role.RANGE]):
            return _Role.RANGE
        case (("pair_first" | "pair_second"), [_Role.RANGE]):
            return _Role.ROW if value.op == "pair_first" else None
    return _Role.UNKNOWN


def _constant(code: Any, operand: Any) -> Any:
    """A literal, a global, or a module's attribute. None for anything else."""
    if not isinstance(operand, ir.Var):
        return operand
    found = ir_utils.guard(ir_utils.get_definition, code, operand)
    if isinstance(found, ir.Expr) and found.op == "getattr":
        return getattr(_constant(code, found.value), found.attr, None)
    return found.value if isinstance(found, ir.Const | ir.Global | ir.FreeVar) else None


def _has_one_plain_loop(code: Any, roles: dict[str, _Role | None]) -> bool:
    """A variable that one row hands to the next could count the rows, unseen by `_roles`."""
    headers = [
        label
        for label, block in code.blocks.items()
        if any(_operation(x) == "iternext" and roles[x.target.name] for x in block.body)
    ]
    graph = analysis.compute_cfg_from_blocks(code.blocks)
    if len(headers) != 1 or (loop := graph.loops().get(headers[0])) is None:
        return False
    uses, definitions = analysis.compute_use_defs(code.blocks)
    live = analysis.compute_live_map(graph, code.blocks, uses, definitions)[loop.header]
    return all(live.isdisjoint(definitions[label]) for label in loop.body)
