"""Runs a user's shape rule on sizes that may be known only at run time."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nxrt.errors import Decline, ShapeError
from nxrt.extend.calls import describe
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr, Shape
from nxrt.shape.guards import NeedsValue, assume, pin, require


def _holds(condition: Dim, likely: bool) -> bool:
    """Guesses `likely` under a guard. A run that proves the guess wrong gets another variant."""
    return assume(condition) if likely else not assume(1 - condition)


def _less(a: Dim, b: Dim) -> bool:
    return _holds(dim.less(a, b), dim.typical(a) < dim.typical(b))


def _equal(a: Dim, b: Dim) -> bool:
    return _holds(dim.equal(a, b), likely=0 not in (a, b) and 1 not in (a, b))


def are_equal(a: Dim, b: Dim) -> bool:
    """Assumes that the sizes are equal, under a guard."""
    return _holds(dim.equal(a, b), likely=True)


def _nonzero(b: Dim) -> Dim:
    if _equal(b, 0):
        raise ZeroDivisionError("a size is divided by zero")
    return b


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // _nonzero(b),
    "mod": lambda a, b: a % _nonzero(b),
    "eq": _equal,
    "ne": lambda a, b: not _equal(a, b),
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: not _less(b, a),
    "ge": lambda a, b: not _less(a, b),
}


class Size:
    """A symbolic size that acts as an int in a user's rule. Other uses pin it to its value."""

    __array_ufunc__ = None

    def __init__(self, value: Expr) -> None:
        self.value = value

    def __index__(self) -> int:
        return pin(self.value)

    def __hash__(self) -> int:
        return hash(pin(self.value))

    def __bool__(self) -> bool:
        return not _equal(self.value, 0)

    def __neg__(self) -> Any:
        return _wrapped(-self.value)

    def __repr__(self) -> str:
        known = dim.actual(self.value)
        return str(self.value if known is None else known)


def _wrapped(value: Any) -> Any:
    return Size(value) if isinstance(value, Expr) else value


def _unwrapped(value: Any) -> Dim:
    return value.value if isinstance(value, Size) else operator.index(value)


def _method(name: str, swap: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        pair: tuple[Any, Any]
        if name in _SYMBOLIC and isinstance(other, Size | int | np.integer):
            function, pair = _SYMBOLIC[name], (self.value, _unwrapped(other))
        else:
            function, pair = getattr(operator, name), (pin(self.value), other)
        return _wrapped(function(*(pair[::-1] if swap else pair)))

    return method


for _name in (*_SYMBOLIC, "truediv", "pow", "lshift", "rshift"):
    setattr(Size, f"__{_name}__", _method(_name, swap=False))
    setattr(Size, f"__r{_name}__", _method(_name, swap=True))


def with_sizes(
    shapes: Sequence[Shape | None], convert: Callable[[Dim], Any]
) -> list[tuple[Any, ...] | None]:
    return [shape and tuple(map(convert, shape)) for shape in shapes]


def at_actual_sizes(
    rule: Callable[[Sequence[Shape | None]], list[Shape]], shapes: Sequence[Shape | None]
) -> list[Shape]:
    """Runs `rule` on pinned sizes. If no run has given any, typical sizes find the output ranks."""
    try:
        actual = with_sizes(shapes, pin)
    except NeedsValue as error:
        with contextlib.suppress(Decline):
            error.ranks = tuple(map(len, rule(with_sizes(shapes, dim.typical))))
        raise
    return rule(actual)


def output_shapes(
    rule: Callable[..., Any],
    shapes: Sequence[Shape | None],
    attributes: Mapping[str, Any],
    count: int,
) -> list[Shape]:
    def apply(given: Sequence[Shape | None]) -> list[Shape]:
        try:
            returned = rule(*with_sizes(given, _wrapped), **attributes)
        except Exception as error:
            raise ShapeError(f"its shape rule raised {describe(error)}") from None
        try:
            found = [tuple(map(_unwrapped, x)) for x in ([returned] if count == 1 else returned)]
        except TypeError:
            found = []
        if len(found) != count:
            wanted = "a tuple of ints" if count == 1 else f"{count} tuples of ints"
            raise ShapeError(f"its shape rule must give {wanted}, not {returned!r}")
        for shape in found:
            is_legal = dim.both(*(dim.at_most(0, size) for size in shape))
            require(is_legal, "its shape rule gives a negative size: {}", shape)
        return found

    try:
        return apply(shapes)
    except ShapeError:
        return at_actual_sizes(apply, shapes)
