"""Writes a loop nest as Python. No name from the model reaches the text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from nxrt.compiler.indexing import Affine, Loop
from nxrt.compiler.nest import Block, Nest
from nxrt.compiler.scalars import Apply, Counted, Fold, Literal, Load, Scalar, Tile
from nxrt.compiler.steps import Address, Argument
from nxrt.compiler.storage import Buffer
from nxrt.dtypes import DType
from nxrt.primitives.operations import identity_of
from nxrt.shape.dim import Dim
from nxrt.target import Target

_SHUFFLED_STRIDES = (2, 3, 4)


def _literal(text: str, dtype: DType) -> str:
    if dtype is DType.bool_:
        return str(text not in ("0", "False"))
    return f"{dtype.compute.name}({text})"


class Writer:
    """Collects one kernel's lines, parameters and error messages."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target = nest, target
        self.parameters: dict[str, Argument] = {}
        self.errors: list[str] = []
        self._lines: list[str] = []
        self._depth = 1
        self._serials: Counter[str] = Counter()
        self._names: dict[Hashable, str] = {}
        self._bits: dict[str, str] = {}
        """For a narrow float that was loaded or rounded, the variable with its exact bits."""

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
        return "\n".join([header, *self._lines, "    return 0", ""])

    def _name(self, prefix: str, key: Hashable) -> str:
        if (prefix, key) not in self._names:
            self._names[prefix, key] = f"{prefix}{self._serials[prefix]}"
            self._serials[prefix] += 1
        return self._names[prefix, key]

    def parameter(self, prefix: str, key: Hashable, argument: Argument) -> str:
        name = self._name(prefix, key)
        self.parameters.setdefault(name, argument)
        return name

    def counter(self, loop: Loop) -> str:
        return self._name("i", loop)

    def size(self, loop: Loop) -> str:
        return self.parameter("size", loop, loop.size)

    def lanes(self, block: Block) -> int:
        """Two registers of the widest type, which hides latency, unless the loop is shorter."""
        inside = (x for b in self.nest.blocks() if block in b.chain() for x in b.statements)
        widest = max((x.dtype.compute.itemsize for x in inside), default=4)
        lanes, size = 2 * self.target.vector_bytes // max(widest, 2), block.loops[0].size
        if isinstance(size, int):
            if size % lanes == lanes // 2 and size < 8 * lanes:
                lanes //= 2
            while lanes > max(size, 2):
                lanes //= 2
        return lanes

    @contextmanager
    def loop(self, block: Block, start: str = "0", stop: str = "") -> Iterator[None]:
        """Run the block's statements in its loop. `start` is a multiple of the lanes."""
        [loop] = block.loops
        counter, stop = self.counter(loop), stop or self.size(loop)
        lanes = self.lanes(block) if block.vectorised else 1
        with self.indented(f"for {counter} in range({start}, {stop}, {lanes}):"):
            if block.vectorised:
                is_full = isinstance(loop.size, int) and loop.size % lanes == 0
                span = f"full_span({lanes})" if is_full else f"span_of({lanes}, {stop} - {counter})"
                self.line(f"{self._name('span', block)} = {span}")
            self.statements(block)
            yield

    def _span(self, block: Block) -> str:
        return self._name("span", block.vector_block)

    def _is_vector(self, node: Scalar, block: Block) -> bool:
        vector = block.vector_block
        return vector is not None and vector.binds(node)

    def _step(self, position: Affine, loop: Loop) -> str:
        step = loop.step(position)
        if step in (0, 1):
            return str(step)
        return self.parameter("stride", (position.terms, loop), step)

    def _offset(self, position: Affine, block: Block) -> list[str]:
        loops = [loop for outer in reversed(list(block.chain())) for loop in outer.loops]
        steps = ((self.counter(loop), self._step(position, loop)) for loop in loops)
        return [f"{i} * {step}".removesuffix(" * 1") for i, step in steps if step != "0"]

    def _pointer(self, buffer: Buffer, position: Affine, block: Block, writes: bool = False) -> str:
        address = Address(buffer, position.offset, reads=not writes, writes=writes)
        base = self.parameter("out" if writes else "x", address, address)
        return " + ".join([base, *self._offset(position, block)])

    def _lane_step(self, position: Affine, block: Block) -> tuple[Dim, str]:
        vector = block.vector_block
        if vector is None:
            return 0, "0"
        return vector.loops[0].step(position), self._step(position, vector.loops[0])

    def value(self, node: Scalar, block: Block) -> str:
        return self._name("v", (node, block.home_of(node)))

    def statements(self, block: Block) -> None:
        for node in block.statements:
            name = self.value(node, block)
            if isinstance(node, Fold):
                self._fold(node, block, name)
            elif (text := self._expression(node, block, name)) is not None:
                self.line(f"{name} = {text}")

    def _expression(self, node: Scalar, block: Block, name: str) -> str | None:
        match node:
            case Literal():
                return _literal(node.text, node.dtype)
            case Counted():
                offset = node.position.offset
                start = [] if offset == 0 else [self.parameter("number", offset, offset)]
                first = " + ".join(start + self._offset(node.position, block)) or "0"
                if not self._is_vector(node, block):
                    return f"int64({first})"
                step = self._lane_step(node.position, block)[1]
                return f"lane_numbers({first}, {step}, {self._span(block)})"
            case Tile():
                return f"load({self.tile_pointer(block)}, {self._span(block)})"
            case Load():
                return self._widened(self._load(node, block), node.dtype, name)
        assert isinstance(node, Apply)
        operands = [self.value(operand, block) for operand in node.operands]
        if node.op == "check":
            origin = node.tensor.origin
            self.errors.append(f"{origin.label}: {node.detail}" if origin else node.detail)
            span = [self._span(block)] if self._is_vector(node, block) else []
            with self.indented(f"if any_false({', '.join([operands[1], *span])}):"):
                self.line(f"return {len(self.errors)}")
            if span and not self._is_vector(node.operands[0], block):
                return f"splat({operands[0]}, {span[0]})"
            return operands[0]
        if node.op == "convert":
            return self._convert(node, operands[0], name)
        return f"{node.op}({', '.join(operands)})"

    def tile_pointer(self, block: Block) -> str:
        return f"tile_row + {self.counter(self.nest.inner[0].loops[0])}"

    def _widened(self, text: str, dtype: DType, name: str) -> str:
        if not dtype.is_narrow_float:
            return text
        self._bits[name] = f"{name}_bits"
        self.line(f"{name}_bits = {text}")
        return f"widen_{dtype.name}({name}_bits)"

    def _convert(self, node: Apply, operand: str, name: str) -> str:
        if not node.dtype.is_narrow_float:
            return f"convert({operand}, {node.dtype.name})"
        source = node.operands[0].dtype
        if not source.is_float:
            operand = f"convert({operand}, {'float32' if source.itemsize < 4 else 'float64'})"
        function = "_".join(filter(None, ("narrow", node.detail, node.dtype.name)))
        return self._widened(f"{function}({operand})", node.dtype, name)

    def _load(self, node: Load, block: Block) -> str:
        pointer, scattered = self._pointer(node.buffer, node.position, block), []
        for operand, stride in zip(node.operands, node.strides, strict=True):
            factor = (
                ""
                if stride == 1
                else f" * {self.parameter('stride', (node, operand, stride), stride)}"
            )
            term = self.value(operand, block) + factor
            if self._is_vector(operand, block):
                scattered.append(term)
            else:
                pointer += f" + {term}"
        if not self._is_vector(node, block):
            return f"load({pointer})"
        (step, step_name), span = self._lane_step(node.position, block), self._span(block)
        if scattered:
            scattered += [f"lane_numbers(0, {step_name}, {span})"] * (step != 0)
            return f"gather({pointer}, {' + '.join(scattered)}, {span})"
        if step == 1:
            return f"load({pointer}, {span})"
        if step in _SHUFFLED_STRIDES:
            return f"load_every({pointer}, {step}, {span})"
        return f"load_strided({pointer}, {step_name}, {span})"

    def _fold(self, node: Fold, block: Block, name: str) -> None:
        bodies, [body] = block.fold_bodies[node], node.operands
        last, total = bodies[-1], f"{name}_total"
        start = identity = _literal(repr(identity_of(node.op, node.dtype)), node.dtype)
        if last.vectorised:
            start = f"splat({identity}, full_span({self.lanes(last)}))"
        elif self._is_vector(node, block):
            start = f"splat({identity}, {self._span(block)})"
        self.line(f"{total} = {start}")
        with self.loops(bodies):
            term = self.value(body, last)
            size = last.loops[0].size
            if last.vectorised and not (isinstance(size, int) and size % self.lanes(last) == 0):
                term = f"active_or({term}, {identity}, {self._span(last)})"
                self.line(f"{total} = {node.op}({total}, {term})")
            elif node.op == "add" and isinstance(body, Apply) and body.op == "multiply":
                a, b = (self.value(operand, last) for operand in body.operands)
                self.line(f"{total} = multiply_add({a}, {b}, {total})")
            else:
                self.line(f"{total} = {node.op}({total}, {term})")
        self.line(f"{name} = across_{node.op}({total})" if last.vectorised else f"{name} = {total}")

    @contextmanager
    def loops(self, blocks: Sequence[Block]) -> Iterator[None]:
        if not blocks:
            yield
            return
        with self.loop(blocks[0]), self.loops(blocks[1:]):
            yield

    def store(self, buffer: Buffer, block: Block) -> None:
        position, value = self.nest.destination, self.value(self.nest.value, block)
        if buffer.dtype.is_narrow_float:
            value = self._bits.get(value, f"narrow_{buffer.dtype.name}({value})")
        pointer = self._pointer(buffer, position, block, writes=True)
        step, step_name = self._lane_step(position, block)
        if block.vector_block is None:
            self.line(f"store({pointer}, {value})")
        elif step in (0, 1):
            self.line(f"store({pointer}, {value}, {self._span(block)})")
        else:
            self.line(f"store_strided({pointer}, {step_name}, {value}, {self._span(block)})")

    def store_in_tile(self, block: Block) -> None:
        value = self.value(self.nest.value, block)
        self.line(f"store({self.tile_pointer(block)}, {value}, {self._span(block)})")

    def unravel(self, position: str, digits: Sequence[tuple[str, str]]) -> None:
        """Set the counters, given with their sizes, from a row-major position."""
        for counter, size in digits[:0:-1]:
            self.line(f"rest, {counter} = quotient_and_remainder({position}, {size})")
            position = "rest"
        if digits:
            self.line(f"{digits[0][0]} = {position}")

    def advance(self, digits: Sequence[tuple[str, str]]) -> None:
        """Step the counters like an odometer."""
        if digits:
            counter, size = digits[-1]
            self.line(f"{counter} += 1")
            if len(digits) > 1:
                with self.indented(f"if {counter} == {size}:"):
                    self.line(f"{counter} = 0")
                    self.advance(digits[:-1])

    def digits(self, loops: Sequence[Loop]) -> list[tuple[str, str]]:
        return [(self.counter(loop), self.size(loop)) for loop in loops]
