"""Sizes that a kernel finds during a run, such as the number of tokens that are not padding.

Launches after that kernel take one like any other size. No guard can test it, and the workspace is
laid out before it is known, for its `largest` value.
"""

from __future__ import annotations

from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim, Expr, Guards

_Range = tuple[Dim, Dim]


def measured(name: str, most: Dim) -> Expr:
    """A new size, from 0 to `most`."""
    guards = most.guards if isinstance(most, Expr) else Guards()
    limits = 0, dim.bounds(most)[1]
    return dim.from_atom(Atom("measured", (most,), limits, dim.typical(most), None, guards, name))


def largest(size: Dim) -> Dim:
    """An upper bound that holds no measured size, by symbolic interval arithmetic."""
    return _range(size)[1]


def _range(size: Dim) -> _Range:
    if not (isinstance(size, Expr) and dim.varies(size)):
        return size, size
    low: Dim = 0
    high: Dim = 0
    for atoms, factor in size.terms:
        ends: list[Dim] = [factor, factor]
        for atom in atoms:
            first, last = _atom_range(atom)
            corners = [end * own for end in ends for own in (first, last)]
            is_natural = atom.bounds[0] >= 0 and dim.bounds(first)[0] >= 0
            if is_natural and dim.bounds(ends[0])[0] >= 0:
                ends = [corners[0], corners[3]]
            else:
                ends = list(_hull(corners))
        low, high = low + ends[0], high + ends[1]
    return low, high


def _hull(values: list[Dim]) -> _Range:
    low = high = values[0]
    for value in values[1:]:
        low, high = dim.minimum(low, value), dim.maximum(high, value)
    return low, high


def _atom_range(atom: Atom) -> _Range:
    if atom.op == "measured":
        return 0, atom.operands[0]
    ranges = [_range(operand) for operand in atom.operands] if atom.varies else []
    if all(low == high for low, high in ranges):
        return dim.from_atom(atom), dim.from_atom(atom)
    match atom.op, ranges:
        case "less" | "equal", _:
            return 0, 1
        case "min" | "max", [(a_low, a_high), (b_low, b_high)]:
            choose = dim.minimum if atom.op == "min" else dim.maximum
            return choose(a_low, b_low), choose(a_high, b_high)
        case "floor_divide", [(low, high), (divisor, same)] if divisor == same:
            return _hull([low // divisor, high // divisor])
        case "floor_divide", [(low, high), _]:
            farthest = dim.maximum(-low, high)
            return 0 if atom.bounds[0] >= 0 else -farthest, farthest
    assert atom.op in ("select", "broadcast", "sum")
    choices = ranges[1:] if atom.op == "select" else ranges
    return _hull([end for ends in choices for end in ends])
