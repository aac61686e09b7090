"""Writes bytecode: registers, integer expressions and jumps."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nxrt.bytecode import INSTRUCTION_WORDS, Op, State
from nxrt.shape.dim import Atom, Dim, Expr, Monomial, as_atom


class Code:
    """Methods take and give register numbers. Common subexpressions are computed once."""

    def __init__(self) -> None:
        self.code: list[tuple[int, ...]] = []
        self.registers: list[int] = [0]
        """Initial values. Register 0 is the destination of unused results."""
        self.measured: list[int] = []
        self._known: dict[object, int] = {}

    def allocate(self, count: int = 1) -> int:
        self.registers += [0] * count
        return len(self.registers) - count

    def emit(self, op: Op, *operands: int, into: int = 0) -> None:
        self.code.append((op, into, *operands, 0, 0, 0)[:INSTRUCTION_WORDS])

    def computed(self, op: Op, *operands: int) -> int:
        if (op, operands) not in self._known:
            register = self._known[op, operands] = self.allocate()
            self.emit(op, *operands, into=register)
        return self._known[op, operands]

    def reduced(self, op: Op, operands: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.computed, op), operands)

    def dim(self, value: Dim) -> int:
        """The register that holds `value`, once the code so far has run."""
        if value not in self._known:
            if isinstance(value, Expr):
                self._compute_atoms(value)
                terms = (self._term(*term) for term in value.terms)
                self._known[value] = self.reduced(Op.ADD, terms)
            else:
                self._known[value] = self.allocate()
                self.set(self._known[value], value)
        return self._known[value]

    def _term(self, atoms: Monomial, factor: int) -> int:
        parts = [self._known[atom] for atom in atoms]
        parts += [self.dim(factor)] if factor != 1 or not atoms else []
        return self.reduced(Op.MULTIPLY, parts)

    def _compute_atoms(self, value: Expr) -> None:
        needed: set[Atom] = set()
        pending: list[Dim] = [value]
        while pending:
            if isinstance(current := pending.pop(), Expr):
                atoms = {atom for monomial, _ in current.terms for atom in monomial}
                fresh = {atom for atom in atoms - needed if atom not in self._known}
                needed |= fresh
                pending += [operand for atom in fresh for operand in atom.operands]
        # An atom is created after its operands, so this order is topological.
        for atom in sorted(needed, key=lambda atom: atom.serial):
            self._known[atom] = self._atom(atom)

    def _atom(self, atom: Atom) -> int:
        if atom.source:
            return self.computed(Op.SIZE if atom.op == "size" else Op.ELEMENT, *atom.source)
        result, *rest = operands = [self.dim(operand) for operand in atom.operands]
        if atom.op not in ("broadcast", "sum"):
            return self.computed(Op[atom.op.upper()], *operands)
        for other in rest:
            is_one = self.computed(Op.EQUAL, result, self.dim(1))
            result = self.computed(Op.SELECT, is_one, other, result)
        return result

    def set(self, register: int, value: Dim) -> None:
        """Initialize a register that nothing else writes. A constant needs no instruction."""
        if isinstance(value, Expr):
            self.move(register, self.dim(value))
        elif -(2**63) <= value < 2**63:
            self.registers[register] = value
        else:
            raise OverflowError(value)

    def move(self, register: int, source: int) -> None:
        self.emit(Op.ADD, source, self.dim(0), into=register)

    def variable(self, initial: int) -> int:
        """A register that may change. Compute from it only inside `only_if` or `repeat`."""
        register = self.allocate()
        self.move(register, initial)
        return register

    def rounded_up(self, size: int, unit: int, gap: int = 0) -> int:
        padded = self.computed(Op.ADD, size, self.dim(gap + unit - 1))
        units = self.computed(Op.FLOOR_DIVIDE, padded, self.dim(unit))
        return self.computed(Op.MULTIPLY, units, self.dim(unit))

    def call(self, function: State, *arguments: int) -> int:
        first, result = self.allocate(3), self.allocate()
        for register, argument in enumerate(arguments, first):
            self.move(register, argument)
        self.emit(Op.CALL, function, first, into=result)
        return result

    def read_size(self, size: Expr, address: int) -> None:
        """Give a measured size the value of the int64 at `address`."""
        register = self._known[as_atom(size)] = self.allocate()
        self.measured.append(register)
        self.call(State.memmove, self.computed(Op.REGISTER, register), address, self.dim(8))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets the subexpressions of a conditional block afterwards: it may not have run."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        jump = len(self.code)
        self.emit(Op.JUMP_UNLESS)
        with self._scope():
            yield
        self.code[jump] = Op.JUMP_UNLESS, 0, condition, len(self.code), 0

    @contextmanager
    def repeat(self, counter: Expr, trips: Dim, flag: int | None = None) -> Iterator[None]:
        """Count up to `trips`, or until the byte that `flag` points to is 0."""
        limit, count = self.dim(trips), self.variable(self.dim(0))
        with self._scope():
            self._known[as_atom(counter)], top = count, len(self.code)
            goes_on = self.computed(Op.LESS, count, limit)
            if flag is not None:
                goes_on = self.computed(Op.MIN, goes_on, self.computed(Op.BYTE, flag))
            with self.only_if(goes_on):
                yield
                self.emit(Op.ADD, count, self.dim(1), into=count)
                self.emit(Op.JUMP_UNLESS, self.dim(0), top)
