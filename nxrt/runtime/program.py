"""Assembles launches into a program: bytecode, initial registers, and what to link into them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nxrt.bytecode import INSTRUCTION_WORDS, Job, Op
from nxrt.compiler.lowering import Lowered
from nxrt.compiler.memory import plan_workspace
from nxrt.compiler.steps import Address, Argument, Closure, Kernel, Wave
from nxrt.compiler.storage import Buffer
from nxrt.dtypes import Array
from nxrt.errors import NxrtError
from nxrt.runtime.executable import Program
from nxrt.shape.dim import Atom, Dim, Expr, Monomial

_LINE = 64
_STAGGER = 5 * _LINE
"""A gap between slots, so that equal offsets in them do not fall on the same cache sets."""
_BINARY = {
    "floor_divide": Op.FLOOR_DIVIDE, "min": Op.MIN, "max": Op.MAX, "less": Op.LESS,
    "equal": Op.EQUAL, "select": Op.SELECT,
}  # fmt: skip


class _Assembler:
    def __init__(self) -> None:
        self.code: list[tuple[int, ...]] = []
        self.registers: list[int] = [0]
        """Register 0 takes the results that nobody wants."""
        self.kernels: dict[int, Kernel] = {}
        self.weights: dict[int, Array] = {}
        self.bases: dict[Buffer, int] = {}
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

    def dim(self, value: Dim) -> int:
        """The register that holds `value`, once the code so far has run."""
        if value not in self._known:
            if isinstance(value, Expr):
                self._compute_atoms(value)
                terms = (self._term(*term) for term in value.terms)
                self._known[value] = functools.reduce(
                    functools.partial(self.computed, Op.ADD), terms
                )
            else:
                self._known[value] = self.allocate()
                self.put(self._known[value], value)
        return self._known[value]

    def _term(self, atoms: Monomial, factor: int) -> int:
        parts = [self._known[atom] for atom in atoms]
        parts += [self.dim(factor)] if factor != 1 or not atoms else []
        return functools.reduce(functools.partial(self.computed, Op.MULTIPLY), parts)

    def _compute_atoms(self, value: Expr) -> None:
        needed: set[Atom] = set()
        pending: list[Dim] = [value]
        while pending:
            if isinstance(current := pending.pop(), Expr):
                atoms = {atom for monomial, _ in current.terms for atom in monomial}
                fresh = {atom for atom in atoms - needed if atom not in self._known}
                needed |= fresh
                pending += [operand for atom in fresh for operand in atom.operands]
        # An atom is always younger than its operands.
        for atom in sorted(needed, key=lambda atom: atom.serial):
            self._known[atom] = self._atom(atom)

    def _atom(self, atom: Atom) -> int:
        if atom.source:
            return self.computed(Op.SIZE if atom.op == "size" else Op.ELEMENT, *atom.source)
        result, *rest = operands = [self.dim(operand) for operand in atom.operands]
        if atom.op != "broadcast":
            return self.computed(_BINARY[atom.op], *operands)
        for other in rest:
            result = self.computed(
                Op.SELECT, self.computed(Op.EQUAL, result, self.dim(1)), other, result
            )
        return result

    def put(self, register: int, value: Argument) -> None:
        """See that `register` comes to hold an argument."""
        if isinstance(value, int):
            if not -(2**63) <= value < 2**63:
                raise NxrtError("a tensor's size overflows 64 bits")
            self.registers[register] = value
        elif isinstance(value, Expr):
            self.emit(Op.ADD, self.dim(value), self.dim(0), into=register)
        elif isinstance(value, Address):
            offset = self.dim(value.offset * value.buffer.dtype.itemsize)
            self.emit(Op.ADD, self._base(value.buffer), offset, into=register)
        elif isinstance(value, Closure):
            head = self.table((0, *value.arguments))
            self.kernels[head] = value.kernel
            self.emit(Op.REGISTER, head, into=register)
        else:
            self.emit(Op.REGISTER, self.table(value), into=register)

    def table(self, values: Sequence[Argument]) -> int:
        first = self.allocate(len(values))
        for register, value in enumerate(values, first):
            self.put(register, value)
        return first

    def _base(self, buffer: Buffer) -> int:
        if buffer.kind == "input":
            return self.computed(Op.INPUT, buffer.position)
        if buffer.kind == "output":
            return self._known["output", buffer.position]
        if buffer.data is not None and buffer not in self.bases:
            self.bases[buffer] = self.allocate()
            self.weights[self.bases[buffer]] = buffer.data
        return self.bases[buffer]

    def workspace(self, waves: Sequence[Wave]) -> None:
        offsets, end = {}, self.dim(0)
        for slot in plan_workspace(waves):
            offsets[slot] = end
            size = functools.reduce(
                functools.partial(self.computed, Op.MAX), map(self.dim, slot.byte_sizes)
            )
            lines = self.computed(
                Op.FLOOR_DIVIDE,
                self.computed(Op.ADD, size, self.dim(_STAGGER + _LINE - 1)),
                self.dim(_LINE),
            )
            end = self.computed(Op.ADD, end, self.computed(Op.MULTIPLY, lines, self.dim(_LINE)))
        for slot, offset in offsets.items():
            start = self.computed(Op.ADD, self.computed(Op.WORKSPACE, end), offset)
            self.bases.update(dict.fromkeys(slot.buffers, start))

    def output(self, position: int, shape: Sequence[Dim], byte_size: Dim) -> None:
        self.dim(byte_size)  # Computed only for its overflow check.
        self._known["output", position] = self.computed(
            Op.OUTPUT, position, self.table(shape), len(shape)
        )

    def wave(self, wave: Wave, number: int, first_launch: int) -> None:
        head = self.allocate(1 + Job.WORDS * len(wave))
        self.put(head, len(wave))
        for position, launch in enumerate(wave):
            job = head + 1 + Job.WORDS * position
            self.kernels[job + Job.FUNCTION] = launch.closure.kernel
            self.emit(Op.REGISTER, self.table(launch.closure.arguments), into=job + Job.FRAME)
            self.put(job + Job.ITEMS, launch.items)
            self.put(job + Job.CYCLES, launch.cycles)
            self.put(job + Job.NUMBER, first_launch + position)
        self.emit(Op.LAUNCH, head, number)


def assemble(lowered: Lowered, waves: Sequence[Wave]) -> Program:
    assembler = _Assembler()
    for fed in lowered.inputs:
        rank = assembler.computed(Op.RANK, fed.position)
        assembler.emit(Op.GUARD, assembler.computed(Op.EQUAL, rank, assembler.dim(fed.rank)))
    for guard in dict.fromkeys(lowered.guards):
        assembler.emit(Op.GUARD, assembler.dim(guard))
    assembler.workspace(waves)
    for position, output in enumerate(lowered.outputs):
        assembler.output(position, output.shape, output.size * output.dtype.itemsize)
    errors: list[tuple[str, ...]] = []
    for number, wave in enumerate(waves):
        assembler.wave(wave, number, len(errors))
        errors += [launch.errors for launch in wave]
    assembler.emit(Op.END)
    code, registers = (np.array(words, np.int64) for words in (assembler.code, assembler.registers))
    return Program(code, registers, assembler.kernels, assembler.weights, errors)
