"""Writes a loop nest as Python. No name from the model reaches the text.

`nxrt.kernels.generated` lists the functions that the text may call.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from nxrt.compiler.cpu.loops.registers import Width, turns, vector_width
from nxrt.compiler.fusion.indexing import Affine, Loop
from nxrt.compiler.fusion.nest import Block, Nest, is_short, is_unrolled
from nxrt.compiler.fusion.scalars import (
    Apply,
    Counted,
    Fold,
    Literal,
    Load,
    Reload,
    Scalar,
    Spill,
    Tile,
    reachable,
)
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Argument
from nxrt.compiler.spelling import conversion, failure_message
from nxrt.dtypes import DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical
from nxrt.target import Target

_SHUFFLED_STRIDES = (2, 3, 4)
_IDEMPOTENT = ("maximum", "minimum", "larger")
_MOST_COPIES = 16
"""How many times unrolling may spell out a body."""


def literal(text: str, dtype: DType) -> str:
    if dtype is DType.bool_:
        text = str(text not in ("0", "False"))
    return f"literal({text}, {dtype.compute.name})"


class Text:
    """Collects one kernel's lines and parameters, and makes up their names."""

    def __init__(self) -> None:
        self.parameters: dict[str, Argument] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._serials: Counter[str] = Counter()
        self._names: dict[Hashable, str] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, name: str, leading: Sequence[str]) -> str:
        header = f"def {name}({', '.join([*leading, *self.parameters])}):"
        return "\n".join([header, *self._lines, ""])

    def name(self, prefix: str, key: Hashable) -> str:
        if (prefix, key) not in self._names:
            self._names[prefix, key] = f"{prefix}{self._serials[prefix]}"
            self._serials[prefix] += 1
        return self._names[prefix, key]

    def parameter(self, prefix: str, key: Hashable, argument: Argument) -> str:
        name = self.name(prefix, key)
        self.parameters.setdefault(name, argument)
        return name

    def counter(self, loop: Loop) -> str:
        return self.name("i", loop)

    def size(self, loop: Loop) -> str:
        return self.parameter("size", loop, loop.size)


class MapWriter(Text, ABC):
    """Writes loops, loads, stores and elementwise operations."""

    def __init__(self, nest: Nest, target: Target, destination: Buffer | None) -> None:
        """Without a destination, results go back into the tile."""
        super().__init__()
        self.nest, self.target, self._destination = nest, target, destination
        self.errors: list[str] = []
        self.renamed: Mapping[Loop, str] = {}
        """What to write instead of a loop's counter."""
        self.pointers: dict[Load, str] = {}
        """The addresses that are written in a way of their own."""
        self._bits: dict[str, str] = {}
        """For a narrow float that was loaded or rounded, the variable with its exact bits."""

    def width(self, block: Block) -> Width:
        return vector_width(self.nest, block, self.target)

    def turns(self, block: Block) -> int:
        return turns(self.nest, block, self.target)

    def header(self, block: Block, bounds: str = "", multiple: int = 0, least: int = 0) -> str:
        """The `for` line. `bounds` span a multiple of `multiple`, and at `least` so many."""
        [loop] = block.loops
        counter = self.counter(loop)
        if block.blocked and is_short(loop):
            return f"for {counter} in [all_at_once({loop.size})]:"
        if not bounds and self._unrolls(block):
            return f"for {counter} in range({loop.size}):"
        if not bounds:
            bounds, least = f"0, {self.size(loop)}", int(max(dim.bounds(loop.size)[0], 0))
        if block.blocked:
            count = self.turns(block)
            return f"for {counter} in blocks({bounds}, {count}{', roomy=True' * (least >= count)}):"
        if not block.vectorised:
            return f"for {counter} in counting({bounds}):"
        width, blocked = self.width(block), block.blocked_block
        registers = str(width.registers)
        if blocked and block not in self.nest.inner and width.registers > 1:
            registers = f"max({registers} // len({self.counter(blocked.loops[0])}), 1)"
        multiple = min(multiple or width.multiple, width.multiple)
        shape = f"lanes={width.lanes}, registers={registers}"
        if multiple % width.lanes and self._may_repeat(block):
            shape += ", roomy=True" * (least >= width.lanes)
            return f"for {counter}, {self.span(block)} in overlapping({bounds}, {shape}):"
        return f"for {counter}, {self.span(block)} in vectors({bounds}, {shape}, {multiple=}):"

    def _unrolls(self, block: Block) -> bool:
        if block.vectorised or block.blocked or block.fold_bodies or block.length == 0:
            return False
        inner = (x for x in block.chain() if x not in (self.nest.item, self.nest.top))
        copies = math.prod(typical(x.length) for x in inner if is_unrolled(x.loops[0]))
        return is_unrolled(block.loops[0]) and copies <= _MOST_COPIES

    def _may_repeat(self, block: Block) -> bool:
        """Whether running some turns twice leaves the same result."""
        if block not in self.nest.inner:
            owners = (x for outer in block.chain() for x in outer.fold_bodies.items())
            return next(fold for fold, bodies in owners if block in bodies).op in _IDEMPOTENT
        reads = reachable([self.nest.value])
        return self._destination is not None and not any(
            isinstance(x, Reload) or (isinstance(x, Load) and x.buffer is self._destination)
            for x in reads
        )

    @contextmanager
    def loop(self, block: Block, header: str = "") -> Iterator[None]:
        with self.indented(header or self.header(block)):
            self.statements(block.statements, block)
            yield

    def span(self, block: Block) -> str:
        return self.name("span", block.vector_block)

    def _is_vector(self, node: Scalar, block: Block) -> bool:
        vector = block.vector_block
        return vector is not None and vector.binds(node)

    def step(self, position: Affine, loop: Loop, parts: int = 1) -> str:
        step = loop.step(position) // parts
        if step in (0, 1):
            return str(step)
        return self.parameter("stride", step, step)

    def _offset(self, position: Affine, block: Block) -> list[str]:
        loops = (loop for outer in reversed(list(block.chain())) for loop in outer.loops)
        terms = ((self.renamed.get(x, self.counter(x)), x) for x in loops if x.step(position) != 0)
        return [
            f"{i} * {self.step(position, x)}".removesuffix(" * 1") for i, x in terms if i != "0"
        ]

    def number(self, position: Affine, block: Block) -> str:
        """A position as an int64, for the first lane."""
        offset = position.offset
        start = [] if offset == 0 else [self.parameter("number", offset, offset)]
        return f"index({' + '.join(start + self._offset(position, block)) or '0'})"

    def pointer(self, buffer: Buffer, position: Affine, block: Block, writes: bool = False) -> str:
        address = Address(buffer, position.offset, reads=not writes, writes=writes)
        base = self.parameter("out" if writes else "x", address, address)
        return " + ".join([base, *self._offset(position, block)])

    def _tile_pointer(self) -> str:
        row, column = (self.counter(block.loops[0]) for block in self.nest.inner)
        return f"corner + {row} * tile_stride + {column}"

    def _lane_step(self, position: Affine, block: Block) -> tuple[Dim, str]:
        vector = block.vector_block
        if vector is None:
            return 0, "0"
        step = vector.loops[0].step(position)
        return step, str(step) if step in _SHUFFLED_STRIDES else self.step(
            position, vector.loops[0]
        )

    def value(self, node: Scalar, block: Block) -> str:
        return self.name("v", (node, block.home_of(node)))

    def statements(self, nodes: Iterable[Scalar], block: Block) -> None:
        for node in nodes:
            name = self.value(node, block)
            if isinstance(node, Fold):
                self.fold(node, block, name)
            else:
                self.line(f"{name} = {self._expression(node, block, name)}")

    @abstractmethod
    def fold(self, node: Fold, block: Block, name: str) -> None:
        """Write the lines that leave a reduction's result in `name`."""

    def _expression(self, node: Scalar, block: Block, name: str) -> str:
        match node:
            case Literal():
                return literal(node.text, node.dtype)
            case Counted():
                first = self.number(node.position, block)
                if not self._is_vector(node, block):
                    return first
                step = self._lane_step(node.position, block)[1]
                return f"lane_numbers({first}, {step}, {self.span(block)})"
            case Tile():
                return f"load({self._tile_pointer()}, {self.span(block)})"
            case Load():
                return self._widened(self._load(node, block), node.dtype, name)
            case Spill():
                self._store(node.position, term := self.value(node.operands[0], block), block)
                return term
            case Reload():
                assert self._destination is not None
                pointer = self.pointer(self._destination, node.position, block, writes=True)
                return f"load({pointer}{f', {self.span(block)}' * bool(block.vector_block)})"
        assert isinstance(node, Apply)
        operands = [self.value(operand, block) for operand in node.operands]
        if node.op == "check":
            return self._check(node, operands, block)
        if node.op == "reinterpret":
            bits = self._stored_form(operands[0], node.operands[0].dtype)
            holder = (
                f"uint{8 * node.dtype.itemsize}" if node.dtype.is_narrow_float else node.dtype.name
            )
            return self._widened(f"reinterpret({bits}, {holder})", node.dtype, name)
        if node.op == "convert":
            return self._widened(conversion(node, operands[0]), node.dtype, name)
        return f"{node.op}({', '.join(operands)})"

    def _check(self, node: Apply, operands: list[str], block: Block) -> str:
        self.errors.append(failure_message(node))
        span = [self.span(block)] if self._is_vector(node, block) else []
        self.line(f"require({', '.join([str(len(self.errors)), operands[1], *span])})")
        if span and not self._is_vector(node.operands[0], block):
            return f"splat({operands[0]}, {span[0]})"
        return operands[0]

    def _widened(self, text: str, dtype: DType, name: str) -> str:
        if not dtype.is_narrow_float:
            return text
        self._bits[name] = f"{name}_bits"
        self.line(f"{name}_bits = {text}")
        return f"widen_{dtype.name}({name}_bits)"

    def _stored_form(self, value: str, dtype: DType) -> str:
        if not dtype.is_narrow_float:
            return value
        return self._bits.get(value, f"narrow_{dtype.name}({value})")

    def _load(self, node: Load, block: Block) -> str:
        pointer = self.pointers.get(node) or self.pointer(node.buffer, node.position, block)
        scattered = []
        for operand, stride in zip(node.operands, node.strides, strict=True):
            term = self.value(operand, block)
            if stride != 1:
                term += f" * {self.parameter('stride', stride, stride)}"
            if self._is_vector(operand, block):
                scattered.append(term)
            else:
                pointer += f" + {term}"
        if not self._is_vector(node, block):
            return f"load({pointer})"
        (step, step_name), span = self._lane_step(node.position, block), self.span(block)
        if scattered:
            scattered += [f"lane_numbers(index(0), {step_name}, {span})"] * (step != 0)
            return f"gather({pointer}, {' + '.join(scattered)}, {span})"
        if step == 1:
            return f"load({pointer}, {span})"
        if step == -1:
            return f"load_backwards({pointer}, {span})"
        if step in _SHUFFLED_STRIDES:
            return f"load_every({pointer}, {step}, {span})"
        if step == 0:
            return f"splat(load({pointer}), {span})"
        if dim.bounds(step) == (0, 1):
            return f"load_or_repeat({pointer}, {step_name}, {span})"
        return f"load_strided({pointer}, {step_name}, {span})"

    def _store(self, position: Affine, value: str, block: Block) -> None:
        assert self._destination is not None
        pointer = self.pointer(self._destination, position, block, writes=True)
        step, step_name = self._lane_step(position, block)
        if block.vector_block is None:
            self.line(f"store({pointer}, {value})")
        elif step in (0, 1):
            self.line(f"store({pointer}, {value}, {self.span(block)})")
        else:
            function = "store_every" if step in _SHUFFLED_STRIDES else "store_strided"
            self.line(f"{function}({pointer}, {step_name}, {value}, {self.span(block)})")

    def store_result(self, block: Block) -> None:
        value = self.value(self.nest.value, block)
        if self._destination is None:
            self.line(f"store({self._tile_pointer()}, {value}, {self.span(block)})")
            return
        self._store(self.nest.destination, self._stored_form(value, self._destination.dtype), block)
