"""Guards: conditions on sizes that lowering relies on, and that every run checks first.

One lowering of a partition, with its guards, is a variant. A condition that can be settled while
lowering adds no guard. A run that no variant fits lowers the graph again, with its sizes at hand:

    require(c, message)   c must hold: a run that breaks it fails with the message
    assume(c)             True, until a run breaks c: that run gets a variant where it is False
    pin(n)                n as an int: each new value gets a variant
    static(n, what)       n as an int, or the node is declined

A condition on a loop's counter can only be checked in each iteration, and cannot choose a variant.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from nxrt.errors import Decline, ShapeError
from nxrt.shape.dim import (
    TYPICAL_SIZE,
    Atom,
    Dim,
    Expr,
    Guards,
    actual,
    bounds,
    equal,
    from_atom,
    varies,
)
from nxrt.shape.float_bits import from_bits
from nxrt.shape.reals import Real

MAX_SIZE = 1 << 62


class NeedsValue(Decline):
    """`pin` was asked for a value before any run supplied one, so lowering must wait for a run."""

    ranks: tuple[int, ...] = ()
    """The ranks of the node's outputs, if the op can tell them without that value."""


class Violation(ShapeError):
    """The sizes of a run break a rule."""

    def __init__(self, message: str, general: str) -> None:
        super().__init__(message)
        self.general = general
        """The message in symbols, which is true of every run that breaks the rule."""


class Symbols:
    """Makes the symbols of one variant and collects its guards."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.control_inputs: set[int] = set()
        """The positions of the inputs whose values, and not only shapes, are read as symbols."""
        self.elements_read = 0
        self.rank_guesses = 0
        """How often an If has chosen between branches of different ranks, with no run to ask."""
        self.guesses_higher_rank = False

    def counter(self, trips: Dim) -> Expr:
        """The number of the current iteration of a loop."""
        last = int(max(min(bounds(trips)[1], MAX_SIZE) - 1, 0))
        return from_atom(Atom("counter", (), (0, last), min(last, 8), None, self.guards, "i"))

    def input_size(self, position: int, axis: int, name: str, value: int | None = None) -> Expr:
        source = position, axis
        return from_atom(
            Atom("size", (), (0, MAX_SIZE), TYPICAL_SIZE, value, self.guards, name, source)
        )

    def input_element(
        self, position: int, index: int, width: int, name: str, value: int | None = None
    ) -> Expr:
        """An element of a control tensor, read as a signed integer of `width` bytes."""
        self.control_inputs.add(position)
        self.elements_read += 1
        limit, source = 1 << (8 * width - 1), (position, index, width)
        return from_atom(
            Atom("element", (), (-limit, limit - 1), 8, value, self.guards, name, source)
        )


def describe(item: object, in_symbols: bool = False) -> str:
    """A size or a shape for a message, in actual numbers where they are known."""
    if isinstance(item, Real):
        bits = None if in_symbols and isinstance(item.bits, Expr) else actual(item.bits)
        return str(item.bits if bits is None else from_bits(bits))
    if isinstance(item, Expr):
        return str(item if in_symbols or actual(item) is None else actual(item))
    if isinstance(item, Sequence) and not isinstance(item, str):
        return f"[{', '.join(describe(part, in_symbols) for part in item)}]"
    return str(item)


def require(condition: Dim, message: str, *details: object) -> None:
    """Makes it an error for a run to break `condition`. `details` fill the `{}` in `message`."""

    def text(in_symbols: bool) -> str:
        return message.format(*(describe(detail, in_symbols) for detail in details))

    holds = actual(condition) != 0
    if isinstance(condition, Expr):
        guards = condition.guards
        if varies(condition):
            guards.checks.append((condition, f"{guards.label}: {text(True)}"))
        else:
            # If the rule is broken inside a branch, the variant is kept, so guard on its breach.
            guards.append(condition if holds else cast(Expr, 1 - condition))
    if not holds:
        raise Violation(text(False), text(True))


def assume(condition: Dim) -> bool:
    """Whether `condition` holds in this variant, which is guarded by the answer.

    The answer is True if no run has supplied sizes yet. A condition on a loop's counter declines
    the node during lowering. In later passes it gives False, so that they choose general code.
    """
    if isinstance(condition, Expr) and varies(condition):
        if condition.guards.label:
            raise Decline("the structure of its work may change from one iteration to the next")
        return False
    holds = actual(condition) != 0
    require(condition if holds else 1 - condition, "")
    return holds


def pin(dim: Dim) -> int:
    """The value of `dim`, to which this variant is then specialised."""
    if varies(dim):
        raise Decline(f"it needs the value of {dim}, which changes with the iteration i")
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
