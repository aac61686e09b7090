"""Symbolic sizes: integer expressions over the sizes of a partition's inputs.

A `Dim` is a plain `int` when it is known, and otherwise an `Expr`: a polynomial over `Atom`s in
one normal form, such as `2*batch*length + min(length, 512)`. So `a == b` means "equal at every
size", and `a != b` only "not known to be equal". Conditions are `Dim`s too, worth 0 or 1: build
them with `less`, `equal`, `both` and `either`, and test them with `nxrt.shape.guards`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from nxrt.shape.float_bits import FLOAT_OPERATIONS

_serials, _serial_of = itertools.count(), operator.attrgetter("serial")
_SPELLED_DEPTH = 3
TYPICAL_SIZE = 64
_MOST_PARTS = 16
"""A longer sum or broadcast becomes one atom, so that extending it takes constant time."""


class Guards(list["Expr"]):
    """The conditions that a variant relies on, in the order in which a run tests them."""

    def __init__(self) -> None:
        self.checks: list[tuple[Dim, str]] = []
        """Conditions that vary from one iteration of a loop to the next, each with its error."""
        self.label = ""
        """Names the node that is being lowered. Empty once lowering is over."""
        self.atoms: dict[tuple[str, tuple[Dim, ...]], Atom] = {}
        """Interns atoms by operation and operands. A global table would keep them for ever."""


class Atom:
    """A variable of a polynomial: a symbol, such as an input's size, or a `min`, `//` etc."""

    def __init__(
        self,
        op: str,
        operands: tuple[Dim, ...],
        bounds: tuple[float, float],
        typical: int,
        actual: int | None,
        guards: Guards,
        name: str = "",
        source: tuple[int, ...] = (),
    ) -> None:
        self.op, self.operands, self.bounds = op, operands, bounds
        self.typical = typical
        """A stand-in for cost estimates. No result may depend on it."""
        self.actual = actual
        """The value in the run that asked for this variant, if one did."""
        self.guards = guards
        """Shared by all atoms of a variant."""
        self.varies: bool = op in ("counter", "measured") or any(map(varies, operands))
        self.name, self.source = name, source
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return _spell(from_atom(self))


Monomial = tuple[Atom, ...]


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    """The sort key of the normal form: by degree, then by the order in which atoms were made."""
    return len(monomial), [*map(_serial_of, monomial)]


class Expr:
    """A sum of `(monomial, coefficient)` terms, in `_rank` order. It is never just a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use require() or assume()")

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Expr):
            return _abridged(_collect(self.terms + other.terms))
        if not isinstance(other, int):
            return NotImplemented
        # Planning is mostly arithmetic with plain numbers, which keeps the terms in order.
        (monomial, first), *rest = self.terms
        constant, kept = (other, self.terms) if monomial else (first + other, tuple(rest))
        return _abridged(Expr(_terms(constant) + kept))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Expr(tuple([(monomial, factor * other) for monomial, factor in self.terms]))
        if not isinstance(other, Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(left + right, key=_serial_of)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        # Broadcasts multiply steps of `1 - equal(size, 1)`. As sums, each would double the terms.
        if other == 1 and (atom := as_atom(self)) and atom.op == "equal":
            inner = as_atom(atom.operands[1]) if atom.operands[0] == 0 else None
            return from_atom(inner) if inner and inner.op == "equal" else equal(self, 0)
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return _spell(self)

    @property
    def guards(self) -> Guards:
        return self.terms[-1][0][0].guards


Dim = int | Expr
Shape = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def _spell(dim: Dim, depth: int = _SPELLED_DEPTH) -> str:
    """A `Dim` as text. It stops at `depth`, since shared parts would make it grow exponentially."""

    def name(atom: Atom) -> str:
        operands = (_spell(x, depth - 1) for x in atom.operands) if depth else ["..."]
        return atom.name or f"{atom.op}({', '.join(operands)})"

    parts = [
        "*".join([str(factor)] * (factor != 1 or not atoms) + list(map(name, atoms)))
        for atoms, factor in reversed(_terms(dim))
    ]
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """Adds up like terms, which gives the normal form."""
    totals: dict[Monomial, int] = {}
    for monomial, factor in terms:
        totals[monomial] = totals.get(monomial, 0) + factor
    kept = [term for term in totals.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: _rank(term[0]))
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    return Expr(tuple(kept))


def _abridged(total: Dim) -> Dim:
    terms = _terms(total)
    if len(terms) > _MOST_PARTS and len({a for atoms, _ in terms for a in atoms}) > _MOST_PARTS:
        return _apply("sum", (total,), *bounds(total))
    return total


def from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(dim: Dim) -> Atom | None:
    match _terms(dim):
        case (((atom,), 1),):
            return atom
    return None


def varies(dim: Dim) -> bool:
    """Whether it depends on a loop's counter or a measured size, which no guard can test."""
    return any(atom.varies for atoms, _ in _terms(dim) for atom in atoms)


def typical(dim: Dim) -> int:
    """A plausible value, for cost estimates only."""
    return sum(factor * math.prod(a.typical for a in atoms) for atoms, factor in _terms(dim))


def actual(dim: Dim) -> int | None:
    """The value in the run that asked for this variant. None if no run did."""
    total = 0
    for atoms, factor in _terms(dim):
        for atom in atoms:
            if atom.actual is None:
                return None
            factor *= atom.actual
        total += factor
    return total


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest possible value, by interval arithmetic."""
    if not isinstance(dim, Expr):
        return dim, dim
    low: float = 0
    high: float = 0
    for atoms, factor in dim.terms:
        least: float = factor
        most: float = factor
        for atom in atoms:
            # Zero times an unbounded end is zero.
            ends = [a * b if a and b else 0 for a in (least, most) for b in atom.bounds]
            least, most = min(ends), max(ends)
        low, high = low + least, high + most
    return low, high


OPERATIONS: dict[str, Callable[..., Any]] = {
    "floor_divide": lambda a, b: a // b if b else 0,
    "sum": lambda total: total,
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
    "select": lambda condition, a, b: a if condition else b,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    **FLOAT_OPERATIONS,
}


def _apply(op: str, operands: tuple[Dim, ...], low: float, high: float) -> Dim:
    """`op(*operands)` as an atom with these bounds. Equal calls give the same atom."""
    guards = next(operand.guards for operand in operands if isinstance(operand, Expr))
    atom = guards.atoms.get((op, operands))
    if atom is None:
        compute, actuals = OPERATIONS[op], [actual(operand) for operand in operands]
        atom = guards.atoms[op, operands] = Atom(
            op,
            operands,
            (low, high),
            int(compute(*map(typical, operands))),
            None if None in actuals else int(compute(*actuals)),
            guards,
        )
    return from_atom(atom)


def on_floats(op: str, *operands: Dim) -> Dim:
    """One of `FLOAT_OPERATIONS`. `reals.py` wraps them."""
    if all(isinstance(operand, int) for operand in operands):
        return int(OPERATIONS[op](*operands))
    result = _apply(op, operands, *((0, 1) if op == "float_less" else (-(2**63), 2**63 - 1)))
    if op == "to_integer" and (atom := as_atom(result)) and not 0 < atom.typical < 2**31:
        atom.typical = TYPICAL_SIZE
    return result


def _ordered(*dims: Dim) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=lambda dim: [(_rank(m), factor) for m, factor in _terms(dim)]))


def product(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims, 1)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `q` with `q * b == a`, if there is one."""
    if b == 0:
        return None
    divisor_atoms, divisor_factor = _terms(b)[-1]
    quotient: Dim = 0
    while a != 0:
        atoms, factor = _terms(a)[-1]
        remaining = list(atoms)
        for atom in divisor_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % divisor_factor:
            return None
        term = _collect([(tuple(remaining), factor // divisor_factor)])
        quotient, a = quotient + term, a - term * b
    return quotient


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`. Where `b` is 0 it gives some number and does not fail: `require` that it is not."""
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return int(OPERATIONS["floor_divide"](a, b))
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        whole = _collect((m, f // b) for m, f in _terms(a) if f % b == 0)
        rest = a - whole * b
        if isinstance(rest, int):
            return whole + rest // b
        low, high = (end if abs(end) == math.inf else end // b for end in bounds(rest))
        return whole + _apply("floor_divide", (rest, b), low, high)
    natural = bounds(a)[0] >= 0 and bounds(b)[0] >= 0
    return _apply("floor_divide", (a, b), 0 if natural else -math.inf, math.inf)


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floor_divide(a + b - 1, b)


def known_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is provable for all sizes. It adds no guard."""
    if not (isinstance(a, Expr) or isinstance(b, Expr)):
        return a <= b
    if bounds(b - a)[0] >= 0:
        return True
    smaller, larger = as_atom(a), as_atom(b)
    return bool(smaller and smaller.op == "min" and b in smaller.operands) or bool(
        larger and larger.op == "max" and a in larger.operands
    )


def minimum(a: Dim, b: Dim) -> Dim:
    if known_at_most(a, b):
        return a
    if known_at_most(b, a):
        return b
    return _apply("min", _ordered(a, b), *map(min, bounds(a), bounds(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if known_at_most(a, b):
        return b
    if known_at_most(b, a):
        return a
    return _apply("max", _ordered(a, b), *map(max, bounds(a), bounds(b)))


def clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(value, low), high)


def less(a: Dim, b: Dim) -> Dim:
    if known_at_most(b, a):
        return 0
    return 1 if known_at_most(a + 1, b) else _apply("less", (a, b), 0, 1)


def at_most(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


def equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    low, high = bounds(a - b)
    return 0 if low > 0 or high < 0 else _apply("equal", _ordered(a, b), 0, 1)


def both(*conditions: Dim) -> Dim:
    return functools.reduce(minimum, (1, *conditions))


def either(*conditions: Dim) -> Dim:
    return functools.reduce(maximum, (0, *conditions))


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    ends = (*bounds(a), *bounds(b))
    return _apply("select", (condition, a, b), min(ends), max(ends))


def broadcast_parts(dim: Dim) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.operands if atom and atom.op == "broadcast" else (dim,)


def first_not_one(a: Dim, b: Dim) -> Dim:
    """The size to which two symbolic sizes broadcast, given that they do."""
    parts = _ordered(*{*broadcast_parts(a), *broadcast_parts(b)})
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        parts = _ordered(a, b)
    lows, highs = zip(*map(bounds, parts), strict=True)
    return _apply("broadcast", parts, min(lows), max(highs))


def _broadcast(*sizes: Dim) -> Dim:
    return functools.reduce(lambda a, b: select(equal(a, 1), b, a), sizes)


BUILDERS: dict[str, Callable[..., Dim]] = {
    "floor_divide": floor_divide, "min": minimum, "max": maximum, "less": less,
    "equal": equal, "select": select, "broadcast": _broadcast, "sum": OPERATIONS["sum"],
    **{op: functools.partial(on_floats, op) for op in FLOAT_OPERATIONS},
}  # fmt: skip


def at_start(dim: Dim, counter: Expr) -> Dim:
    """`dim` with 0 in place of `counter`: its value in the first iteration of that loop."""

    @functools.cache
    def of_atom(atom: Atom) -> Dim:
        if atom.varies and atom.operands:
            return BUILDERS[atom.op](*map(of_dim, atom.operands))
        return 0 if atom is as_atom(counter) else from_atom(atom)

    def of_dim(part: Dim) -> Dim:
        return sum(factor * product(map(of_atom, atoms)) for atoms, factor in _terms(part))

    return of_dim(dim)
