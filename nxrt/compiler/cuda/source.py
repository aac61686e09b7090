"""Writes scalar expressions as the device functions that a CUDA kernel calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.indexing import Affine, Loop, count, merge_axes, outermost_first
from nxrt.compiler.fusion.nest import positions
from nxrt.compiler.fusion.scalars import Apply, Fold, Load, Scalar, reachable
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Argument
from nxrt.compiler.spelling import CASTS, Spelling, identity, number
from nxrt.dtypes import DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

STATUS = Buffer(DType.int64, 1, "output", -1)
"""Where a run's first failed check leaves its code."""
LANES = "lane", "halvings", "spacing", "slots"
"""A thread is one `lane` of the `1 << halvings` that share a row, `spacing` threads apart."""
_LITERAL_SIZES = 2, 3, 4, 8, 16, 32
"""Loop sizes that are written as literals: the cheaper division is worth another kernel."""
_RUN = 256
"""A thread adds a long float sum in runs of this many terms, which bounds its rounding error."""


def main_read(value: Scalar) -> Affine:
    """The position of the read that covers most elements, which threads should follow."""
    reads = [node for node in reachable([value]) if isinstance(node, Load)]
    read = max(reads, key=lambda x: typical(count(x.axes)), default=None)
    return Affine() if read is None else read.position


def memory_type(dtype: DType) -> DType:
    """Kernels load and store narrow floats and bools as unsigned bits."""
    return dtype.unsigned if dtype.is_narrow_float or dtype is DType.bool_ else dtype


def _literal(text: str, dtype: DType) -> str:
    return number(text, dtype) if dtype is DType.bool_ else f"{dtype.compute.name}({text})"


@dataclass
class _Scope:
    """A function's body, or a loop's. Each value is computed in the outermost one that can."""

    loops: list[Loop]
    lines: list[str] = field(default_factory=list)
    values: dict[Scalar, str] = field(default_factory=dict)

    def binds(self, node: Scalar) -> bool:
        return any(axis in node.axes for loop in self.loops for axis in loop.axes)


class Writer(Spelling):
    """Collects one kernel's functions and arguments."""

    def __init__(self, sizes: Sequence[Dim], errors: list[str]) -> None:
        """The kernel itself reads `sizes`. `errors` gains a message for each check."""
        super().__init__(errors)
        self._sizes, self._has_lanes = sizes, False
        self._functions: list[str] = []
        self._used: dict[str, int] = {}
        self._scopes: list[_Scope] = []
        self._counters: dict[Loop, str] = {}

    def memory_type(self, dtype: DType) -> DType:
        return memory_type(dtype)

    @property
    def arguments(self) -> list[Argument]:
        return [*self._sizes, *self.parameters.values()]

    @property
    def source(self) -> str:
        return "\n\n".join(self._functions)

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    @contextmanager
    def function(
        self, name: str, indices: Mapping[str, Sequence[Loop]], *others: str
    ) -> Iterator[None]:
        """Each of `indices` is a flat index into its loops. Given `LANES`, threads share folds."""
        self._used, self._has_lanes = {}, set(LANES) <= set(others)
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
        """One `for` over `loops`, or a `portion` of them. If `shared`, the lanes take turns.

        Gives the variable that counts this thread's turns.
        """
        end = self.parameter("size", tuple(loops), count(loops))
        start = self._absolute(portion[0]) if portion else []
        if portion:
            width = self.parameter("width", portion, portion[1])
            end = f"min({' + '.join([*start, width])}, {end})"
        start += ["lane"] * shared
        turn, turns, outer = self.fresh("n"), " - ".join([end, *start]), self._scopes[-1]
        self._scopes.append(scope := _Scope(list(loops)))
        index = self.fresh("n") if start else turn
        if start:
            passed = f"({turn} << halvings)" if shared else turn
            self.line(f"{index} = {' + '.join([*start, passed])}")
        self._unravel(index, loops)
        yield turn
        self._scopes.pop()
        # A `range` with a variable step would divide.
        turns = f"(({turns} - 1) >> halvings) + 1" if shared else turns
        outer.lines += [f"for {turn} in range({turns}):", *(f"    {x}" for x in scope.lines)]

    def parameter(self, prefix: str, key: Hashable, argument: Argument) -> str:
        """Each function starts by unpacking the arguments that it uses."""
        name = super().parameter(prefix, key, argument)
        self._used[name] = len(self._sizes) + list(self.parameters).index(name)
        return name

    def _unravel(self, index: str, loops: Sequence[Loop]) -> None:
        """Splits a flat index into a counter for each loop."""
        for loop in loops[:0:-1]:
            if loop.size in _LITERAL_SIZES:
                size = divisor = str(loop.size)
            else:
                size = self.parameter("size", (loop,), loop.size)
                reciprocal = dim.floor_divide(2**63 - 1, loop.size)
                divisor = f"{size}, {self.parameter('reciprocal', loop, reciprocal)}"
            rest, self._counters[loop] = self.fresh("n"), self.fresh("i")
            self.line(f"{rest} = quotient({index}, {divisor})")
            self.line(f"{self._counters[loop]} = {index} - {rest} * {size}")
            index = rest
        if loops:
            self._counters[loops[0]] = index

    def _terms(self, position: Affine) -> list[str]:
        return [
            self.scaled(self._counters[loop], step, (position.terms, loop))
            for scope in self._scopes
            for loop in scope.loops
            if (step := loop.step(position)) != 0
        ]

    def _absolute(self, position: Affine) -> list[str]:
        if position.offset == 0:
            return self._terms(position)
        return [self.parameter("number", position, position.offset), *self._terms(position)]

    def _element(self, buffer: Buffer, position: Affine, writes: bool = False) -> str:
        pointer = self.address(buffer, position.offset, writes)
        return f"{pointer}[{' + '.join(self._terms(position)) or 0}]"

    def stored_form(self, node: Scalar) -> str:
        return self.narrow(self.value(node), node.dtype)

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
        name = self.fresh("v")
        self.line(f"{name} = {text}")
        return name

    def _widened(self, text: str, dtype: DType) -> str:
        bits = self._assign(text)
        if memory_type(dtype) is dtype:
            return bits
        name = self.fresh("v")
        self.line(f"{name} = {self.widen(bits, dtype, name)}")
        return name

    def _compute(self, node: Scalar) -> str:
        match node:
            case scalars.Literal():
                return self._assign(_literal(node.text, node.dtype))
            case scalars.Counted():
                return self._assign(f"int64({' + '.join(self._absolute(node.position)) or 0})")
            case scalars.Tile():
                return "total"
            case scalars.Load(operands=()):
                return self._widened(self._element(node.buffer, node.position), node.dtype)
            case scalars.Load():
                return self._widened(self._gather(node), node.dtype)
            case scalars.Fold():
                return self._fold(node)
        assert isinstance(node, Apply)
        operands = [self.value(operand) for operand in node.operands]
        if node.op == "check":
            self._check(node, operands[1])
            return operands[0]
        text = self.operation(node, operands)
        return self._widened(text, node.dtype) if node.op in CASTS else self._assign(text)

    def _gather(self, node: Load) -> str:
        """A bounds-checked load: a kernel runs on after a failed check, with the bad index."""
        terms = self._absolute(node.position)
        for axis, (operand, stride) in enumerate(zip(node.operands, node.strides, strict=True)):
            terms.append(self.scaled(self.value(operand), stride, (node, axis)))
        buffer, offset = node.buffer, self._assign(" + ".join(terms))
        pointer = self.address(buffer)
        size = self.parameter("size", buffer, buffer.size)
        zero = _literal("0", memory_type(buffer.dtype))
        return f"{pointer}[{offset}] if 0 <= {offset} < {size} else {zero}"

    def _check(self, node: Apply, is_valid: str) -> None:
        status = self.parameter("status", None, Address(STATUS, writes=True))
        self.line(f"if not {is_valid} and {status}[0] == 0:")
        self.line(f"    {status}[0] = {self.parameter('code', node, self.error_code(node))}")

    def _fold(self, node: Fold) -> str:
        assert not node.slides, "only the CPU's passes slide a fold"
        [body], is_shared = node.operands, self._has_lanes and len(self._scopes) == 1
        loops = merge_axes(outermost_first(node.over, main_read(body)), positions(body))
        start = _literal(identity(node), node.dtype)
        total, is_long = self._assign(start), not dim.known_at_most(count(loops), 4 * _RUN)
        aside = self._assign(start) if is_long and node.op == "add" and node.dtype.is_float else ""

        def accumulate(nested: list[list[Loop]]) -> None:
            if not nested:
                self.line(f"{total} = {node.op}({total}, {self.value(body)})")
                return
            with self.loop(nested[0], is_shared, node.portion) as turn:
                accumulate(nested[1:])
                if aside:
                    self.line(f"if {turn} & {_RUN - 1} == {_RUN - 1}:")
                    self.line(f"    {aside}, {total} = add({aside}, {total}), {start}")

        accumulate([loops] if is_shared or node.portion or aside else [[loop] for loop in loops])
        if aside:
            self.line(f"{total} = add({aside}, {total})")
        if is_shared:
            self.line("for halving in range(halvings):")
            other = f"exchange(slots, {total}, spacing << halving)"
            self.line(f"    {total} = {node.op}({total}, {other})")
        return total
