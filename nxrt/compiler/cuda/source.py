"""Writes scalar expressions as a kernel's device functions. No name from the model reaches them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nxrt import dtypes
from nxrt.compiler.fusion.indexing import Affine, Axis, Loop, merge_axes
from nxrt.compiler.fusion.scalars import (
    Apply,
    Counted,
    Fold,
    Literal,
    Load,
    Positioned,
    Scalar,
    Tile,
    reachable,
)
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Argument
from nxrt.compiler.spelling import conversion, failure_message
from nxrt.dtypes import DType
from nxrt.primitives.operations import identity_of
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

STATUS = Buffer(DType.int64, 1, "output", -1)
"""Where a run's first failed check leaves its code."""
_LITERAL_SIZES = 2, 3, 4, 8, 16, 32
"""Dividing by one of these as a literal is worth a kernel of its own."""
_RUN = 256
"""A thread sets a float sum aside after this many terms, before it grows to swallow them."""


def positions(*values: Scalar) -> list[Affine]:
    nodes = reachable(values)
    starts = [x.portion[0] for x in nodes if isinstance(x, Fold) and x.portion]
    return [node.position for node in nodes if isinstance(node, Positioned)] + starts


def main_read(value: Scalar) -> Affine:
    """The position of the read that covers most elements, which threads should follow."""
    reads = [node for node in reachable([value]) if isinstance(node, Load)]
    read = max(reads, key=lambda x: typical(dim.product(a.size for a in x.axes)), default=None)
    return Affine() if read is None else read.position


def outermost_first(axes: Sequence[Axis], position: Affine) -> list[Axis]:
    return sorted(axes, key=lambda axis: -abs(typical(position.step(axis))))


def memory_type(dtype: DType) -> DType:
    """Kernels load and store narrow floats and bools as unsigned bits."""
    is_bits = dtype.is_narrow_float or dtype is DType.bool_
    return dtypes.from_numpy(f"u{dtype.itemsize}") if is_bits else dtype


def _literal(text: str, dtype: DType) -> str:
    if dtype is DType.bool_:
        return str(text not in ("0", "False"))
    return f"{dtype.compute.name}({text})"


@dataclass
class _Scope:
    """A function's body, or a loop's. Each value is computed in the outermost one that can."""

    loops: list[Loop]
    lines: list[str] = field(default_factory=list)
    values: dict[Scalar, str] = field(default_factory=dict)

    def binds(self, node: Scalar) -> bool:
        return any(axis in node.axes for loop in self.loops for axis in loop.axes)


class Writer:
    """Collects one kernel's functions and arguments."""

    def __init__(self, sizes: Sequence[Dim], errors: list[str]) -> None:
        """The kernel itself reads `sizes`. `errors` gains a message for each check."""
        self.arguments: list[Argument] = list(sizes)
        self._errors = errors
        self._functions: list[str] = []
        self._parameters: dict[Hashable, tuple[str, int]] = {}
        self._used: dict[str, int] = {}
        self._scopes: list[_Scope] = []
        self._serials: Counter[str] = Counter()
        self._counters: dict[Loop, str] = {}
        self._bits: dict[str, str] = {}
        """For a narrow float that was loaded or rounded, the variable with its exact bits."""
        self._lanes = 1

    @property
    def source(self) -> str:
        return "\n\n".join(self._functions)

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    @contextmanager
    def function(
        self, name: str, indices: Mapping[str, Sequence[Loop]], *others: str, lanes: int = 1
    ) -> Iterator[None]:
        """Each of `indices` counts through some loops. With `lanes`, threads fold together."""
        self._used, self._lanes = {}, lanes
        self._scopes = [scope := _Scope([loop for loops in indices.values() for loop in loops])]
        for index, loops in indices.items():
            self._unravel(index, loops)
        yield
        lines = [*(f"{name} = arguments[{i}]" for name, i in self._used.items()), *scope.lines]
        header = f"def {name}({', '.join(['arguments', *indices, *others])}):"
        self._functions.append("\n    ".join([header, *lines]) + "\n")

    @contextmanager
    def loop(
        self, loops: Sequence[Loop], shared: bool = False, portion: tuple[Affine, Dim] | None = None
    ) -> Iterator[str]:
        """Counts through `loops` or a `portion`: in each thread, or `shared` among the lanes."""
        size = self._parameter("size", tuple(loops), dim.product(loop.size for loop in loops))
        numbers = f"lane, {size}, {self._lanes}" if shared else size
        if portion:
            start = " + ".join(self._absolute(portion[0]))
            end = f"min({start} + {self._parameter('width', portion, portion[1])}, {size})"
            numbers = f"{start} + lane, {end}, {self._lanes}" if shared else f"{start}, {end}"
        index, outer = self._fresh("n"), self._scopes[-1]
        self._scopes.append(scope := _Scope(list(loops)))
        self._unravel(index, loops)
        yield index
        self._scopes.pop()
        outer.lines += [f"for {index} in range({numbers}):", *(f"    {x}" for x in scope.lines)]

    def _fresh(self, prefix: str) -> str:
        self._serials[prefix] += 1
        return f"{prefix}{self._serials[prefix] - 1}"

    def _parameter(self, prefix: str, key: Hashable, argument: Argument) -> str:
        if (prefix, key) not in self._parameters:
            self._parameters[prefix, key] = self._fresh(prefix), len(self.arguments)
            self.arguments.append(argument)
        name, position = self._parameters[prefix, key]
        self._used[name] = position
        return name

    def _unravel(self, index: str, loops: Sequence[Loop]) -> None:
        for loop in loops[:0:-1]:
            if loop.size in _LITERAL_SIZES:
                size = divisor = str(loop.size)
            else:
                size = self._parameter("size", (loop,), loop.size)
                reciprocal = dim.floor_divide(2**63 - 1, loop.size)
                divisor = f"{size}, {self._parameter('reciprocal', loop, reciprocal)}"
            rest, self._counters[loop] = self._fresh("n"), self._fresh("i")
            self.line(f"{rest} = quotient({index}, {divisor})")
            self.line(f"{self._counters[loop]} = {index} - {rest} * {size}")
            index = rest
        if loops:
            self._counters[loops[0]] = index

    def _terms(self, position: Affine) -> list[str]:
        terms = []
        for loop in (loop for scope in self._scopes for loop in scope.loops):
            if (step := loop.step(position)) == 1:
                terms.append(self._counters[loop])
            elif step != 0:
                stride = self._parameter("stride", (position.terms, loop), step)
                terms.append(f"{self._counters[loop]} * {stride}")
        return terms

    def _absolute(self, position: Affine) -> list[str]:
        if position.offset == 0:
            return self._terms(position)
        return [self._parameter("number", position, position.offset), *self._terms(position)]

    def _element(self, buffer: Buffer, position: Affine, writes: bool = False) -> str:
        address = Address(buffer, position.offset, reads=not writes, writes=writes)
        pointer = self._parameter("out" if writes else "x", address, address)
        return f"{pointer}[{' + '.join(self._terms(position)) or 0}]"

    def stored_form(self, node: Scalar) -> str:
        name, dtype = self.value(node), node.dtype
        if dtype is DType.bool_:
            return f"convert({name}, uint8)"
        if not dtype.is_narrow_float:
            return name
        return self._bits.get(name, f"narrow_{dtype.name}({name})")

    def store(self, buffer: Buffer, position: Affine, text: str, condition: str = "") -> None:
        if condition:
            self.line(f"if {condition}:")
        self.line(f"{'    ' * bool(condition)}{self._element(buffer, position, True)} = {text}")

    def value(self, node: Scalar) -> str:
        """The variable that holds `node`, once the lines that compute it are written."""
        scopes = self._scopes
        depth = max((d for d, scope in enumerate(scopes) if scope.binds(node)), default=0)
        if node not in scopes[depth].values:
            self._scopes = scopes[: depth + 1]
            scopes[depth].values[node] = self._compute(node)
            self._scopes = scopes
        return scopes[depth].values[node]

    def _assign(self, text: str) -> str:
        name = self._fresh("v")
        self.line(f"{name} = {text}")
        return name

    def _widened(self, text: str, dtype: DType) -> str:
        bits = self._assign(text)
        if dtype is DType.bool_:
            return self._assign(f"convert({bits}, bool_)")
        if not dtype.is_narrow_float:
            return bits
        name = self._assign(f"widen_{dtype.name}({bits})")
        self._bits[name] = bits
        return name

    def _compute(self, node: Scalar) -> str:
        match node:
            case Literal():
                return self._assign(_literal(node.text, node.dtype))
            case Counted():
                return self._assign(f"int64({' + '.join(self._absolute(node.position)) or 0})")
            case Tile():
                return "total"
            case Load(operands=()):
                return self._widened(self._element(node.buffer, node.position), node.dtype)
            case Load():
                return self._widened(self._gather(node), node.dtype)
            case Fold():
                return self._fold(node)
        assert isinstance(node, Apply)
        operands = [self.value(operand) for operand in node.operands]
        if node.op == "check":
            self._check(node, operands[1])
            return operands[0]
        if node.op == "reinterpret":
            bits, holder = self.stored_form(node.operands[0]), memory_type(node.dtype)
            return self._widened(f"reinterpret({bits}, {holder.name})", node.dtype)
        if node.op == "convert":
            return self._widened(conversion(node, operands[0]), node.dtype)
        return self._assign(f"{node.op}({', '.join(operands)})")

    def _gather(self, node: Load) -> str:
        """Kernels run on after a failed check, so an index that is data may be anything."""
        terms = self._absolute(node.position)
        for number, (operand, stride) in enumerate(zip(node.operands, node.strides, strict=True)):
            terms.append(self.value(operand))
            if stride != 1:
                terms[-1] += f" * {self._parameter('stride', (node, number), stride)}"
        buffer, offset = node.buffer, self._assign(" + ".join(terms))
        pointer = self._parameter("x", Address(buffer), Address(buffer))
        size = self._parameter("size", buffer, buffer.size)
        zero = _literal("0", memory_type(buffer.dtype))
        return f"{pointer}[{offset}] if 0 <= {offset} < {size} else {zero}"

    def _check(self, node: Apply, is_valid: str) -> None:
        self._errors.append(failure_message(node))
        status = self._parameter("status", None, Address(STATUS, writes=True))
        self.line(f"if not {is_valid} and {status}[0] == 0:")
        self.line(f"    {status}[0] = {self._parameter('code', node, len(self._errors))}")

    def _fold(self, node: Fold) -> str:
        assert not node.slides, "only the CPU's passes slide a fold"
        [body], is_shared = node.operands, self._lanes > 1 and len(self._scopes) == 1
        loops = merge_axes(outermost_first(node.over, main_read(body)), positions(body))
        identity = _literal(repr(identity_of(node.op, node.dtype)), node.dtype)
        total, lanes = self._assign(identity), self._lanes if is_shared else 1
        is_long = not dim.known_at_most(dim.product(x.size for x in loops), 4 * _RUN * lanes)
        aside = (
            self._assign(identity) if is_long and node.op == "add" and node.dtype.is_float else ""
        )

        def accumulate(nested: list[list[Loop]]) -> None:
            if not nested:
                self.line(f"{total} = {node.op}({total}, {self.value(body)})")
                return
            with self.loop(nested[0], is_shared, node.portion) as index:
                accumulate(nested[1:])
                if aside:
                    self.line(f"if {index} & {_RUN * lanes - 1} >= {(_RUN - 1) * lanes}:")
                    self.line(f"    {aside}, {total} = add({aside}, {total}), {identity}")

        accumulate([loops] if is_shared or node.portion else [[loop] for loop in loops])
        if aside:
            self.line(f"{total} = add({aside}, {total})")
        if is_shared:
            self.line(f"for halving in range({lanes.bit_length() - 1}):")
            self.line(f"    {total} = {node.op}({total}, exchange(slots, {total}, 1 << halving))")
        return total
