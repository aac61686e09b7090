"""Conditions on sizes. Each is settled now if it can be, and otherwise checked at every run.

When a check fails at run time, the graph is lowered again with the actual sizes at hand. Then
`require` raises the error, and `assume` and `pin` lead to another variant.
"""

from __future__ import annotations

from collections.abc import Sequence

from nxrt.errors import Decline, ShapeError
from nxrt.shape.dim import Atom, Dim, Expr, actual, equal, from_atom

MAX_SIZE = 1 << 62
_TYPICAL_SIZE = 64


class NeedsValue(Decline):
    """The structure of the work depends on a number that only a run can supply."""


class Symbols:
    """Makes the symbols of one variant and collects its guards."""

    def __init__(self) -> None:
        self.guards: list[Expr] = []

    def input_size(self, position: int, axis: int, name: str, value: int | None = None) -> Expr:
        source = position, axis
        return from_atom(
            Atom("size", (), (0, MAX_SIZE), _TYPICAL_SIZE, value, self.guards, name, source)
        )

    def input_element(
        self, position: int, index: int, width: int, name: str, value: int | None = None
    ) -> Expr:
        """An element of a control tensor, read as a signed integer of `width` bytes."""
        limit, source = 1 << (8 * width - 1), (position, index, width)
        return from_atom(
            Atom("element", (), (-limit, limit - 1), 8, value, self.guards, name, source)
        )


def describe(item: object) -> str:
    """A size or a shape for a message, in actual numbers where they are known."""
    if isinstance(item, Expr):
        return str(item if actual(item) is None else actual(item))
    if isinstance(item, Sequence) and not isinstance(item, str):
        return f"[{', '.join(map(describe, item))}]"
    return str(item)


def require(condition: Dim, message: str, *details: object) -> None:
    """Inputs that break `condition` are illegal. `details` fill the `{}` in `message`."""
    if actual(condition) == 0:
        raise ShapeError(message.format(*map(describe, details)))
    if isinstance(condition, Expr):
        condition.guards.append(condition)


def assume(condition: Dim) -> bool:
    """Whether `condition` holds in this variant: yes, until a run shows otherwise."""
    holds = actual(condition) != 0
    require(condition if holds else 1 - condition, "")
    return holds


def pin(dim: Dim) -> int:
    """The value of `dim`, to which this variant is then specialised."""
    value = actual(dim)
    if value is None:
        raise NeedsValue(f"it needs the value of {dim}, which is known only at run time")
    assume(equal(dim, value))
    return value


def static(dim: Dim, what: str) -> int:
    """Decline unless `dim` is the same in every run."""
    if isinstance(dim, Expr):
        raise Decline(f"{what} must be a fixed size, not {dim}")
    return dim
