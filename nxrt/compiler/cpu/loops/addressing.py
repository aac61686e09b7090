"""Writes the address arithmetic of a loop nest, and picks each load and store by its stride."""

from __future__ import annotations

from collections.abc import Mapping

from nxrt.compiler.cpu.loops.text import Text
from nxrt.compiler.fusion.indexing import Affine, Loop
from nxrt.compiler.fusion.nest import Block
from nxrt.compiler.fusion.scalars import Counted, Load, Scalar
from nxrt.compiler.fusion.storage import Buffer
from nxrt.shape import dim
from nxrt.shape.dim import Dim

_SHUFFLED_STRIDES = (2, 3, 4)


def is_vector(node: Scalar, block: Block) -> bool:
    vector = block.vector_block
    return vector is not None and vector.binds(node)


class Addressing:
    def __init__(self, text: Text) -> None:
        self._text = text
        self.renamed: Mapping[Loop, str] = {}
        """What to write instead of a loop's counter."""
        self.pointers: dict[Load, str] = {}
        """What to write instead of a load's address."""

    def step(self, position: Affine, loop: Loop, parts: int = 1) -> str:
        step = loop.step(position) // parts
        return str(step) if step in (0, 1) else self._text.parameter("stride", step, step)

    def _offset(self, position: Affine, block: Block) -> list[str]:
        loops = (loop for outer in reversed(list(block.chain())) for loop in outer.loops)
        steps = ((loop, step) for loop in loops if (step := loop.step(position)) != 0)
        terms = ((self.renamed.get(loop, self._text.counter(loop)), step) for loop, step in steps)
        return [self._text.scaled(counter, step, step) for counter, step in terms if counter != "0"]

    def number(self, position: Affine, block: Block) -> str:
        """A position as an int64, for the first lane."""
        offset = position.offset
        start = [] if offset == 0 else [self._text.parameter("number", offset, offset)]
        return f"index({' + '.join(start + self._offset(position, block)) or '0'})"

    def pointer(self, buffer: Buffer, position: Affine, block: Block, writes: bool = False) -> str:
        base = self._text.address(buffer, position.offset, writes)
        return " + ".join([base, *self._offset(position, block)])

    def _lane_step(self, position: Affine, block: Block) -> tuple[Dim, str]:
        """The stride from one lane to the next, and its text."""
        if block.vector_block is None:
            return 0, "0"
        loop = block.vector_block.loops[0]
        step = loop.step(position)
        return step, str(step) if step in _SHUFFLED_STRIDES else self.step(position, loop)

    def count(self, node: Counted, block: Block) -> str:
        first = self.number(node.position, block)
        if not is_vector(node, block):
            return first
        step = self._lane_step(node.position, block)[1]
        return f"lane_numbers({first}, {step}, {self._text.span(block)})"

    def load(self, node: Load, block: Block) -> str:
        pointer = self.pointers.get(node) or self.pointer(node.buffer, node.position, block)
        scattered = []
        for operand, stride in zip(node.operands, node.strides, strict=True):
            term = self._text.scaled(self._text.value(operand, block), stride, stride)
            if is_vector(operand, block):
                scattered.append(term)
            else:
                pointer += f" + {term}"
        if not is_vector(node, block):
            return f"load({pointer})"
        (step, step_name), span = self._lane_step(node.position, block), self._text.span(block)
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

    def store(self, buffer: Buffer, position: Affine, value: str, block: Block) -> str:
        pointer = self.pointer(buffer, position, block, writes=True)
        step, step_name = self._lane_step(position, block)
        if block.vector_block is None:
            return f"store({pointer}, {value})"
        if step in (0, 1):
            return f"store({pointer}, {value}, {self._text.span(block)})"
        function = "store_every" if step in _SHUFFLED_STRIDES else "store_strided"
        return f"{function}({pointer}, {step_name}, {value}, {self._text.span(block)})"
