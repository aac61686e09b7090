"""Writes the statements of a loop nest as Python.

`headers.py` writes its loops, `addressing.py` its loads and stores, and `folds.py` its reductions.
`nxrt.kernels.generated` lists the functions that the text may call.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nxrt.compiler.cpu.loops.addressing import Addressing, is_vector
from nxrt.compiler.cpu.loops.headers import Loops
from nxrt.compiler.cpu.loops.text import Text
from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.indexing import Affine
from nxrt.compiler.fusion.nest import Block, Nest
from nxrt.compiler.fusion.scalars import Apply, Fold, Scalar
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.spelling import CASTS, number
from nxrt.dtypes import DType
from nxrt.target import Target


def literal(text: str, dtype: DType) -> str:
    return f"literal({number(text, dtype)}, {dtype.compute.name})"


class MapWriter(Text, ABC):
    def __init__(self, nest: Nest, target: Target, destination: Buffer | None) -> None:
        """Without a destination, it writes an epilogue that updates a product's tile in place."""
        super().__init__()
        self.nest, self._destination = nest, destination
        text = weakref.proxy(self)  # A cycle would keep the nest's weights until a collection.
        self.loops, self.addressing = Loops(text, nest, target, destination), Addressing(text)

    @contextmanager
    def loop(self, block: Block, header: str) -> Iterator[None]:
        with self.indented(header):
            self.statements(block.statements, block)
            yield

    def statements(self, nodes: Iterable[Scalar], block: Block) -> None:
        for node in nodes:
            name = self.value(node, block)
            if isinstance(node, Fold):
                self.fold(node, block, name)
            else:
                self.line(f"{name} = {self._expression(node, block, name)}")

    @abstractmethod
    def fold(self, node: Fold, block: Block, name: str) -> None:
        """Writes the lines that leave a reduction's result in `name`."""

    def _expression(self, node: Scalar, block: Block, name: str) -> str:
        match node:
            case scalars.Literal():
                return literal(node.text, node.dtype)
            case scalars.Counted():
                return self.addressing.count(node, block)
            case scalars.Tile():
                return f"load({self._tile_pointer()}, {self.span(block)})"
            case scalars.Load():
                return self._widened(self.addressing.load(node, block), node.dtype, name)
            case scalars.Spill():
                self._store(node.position, term := self.value(node.operands[0], block), block)
                return term
            case scalars.Reload():
                assert self._destination is not None
                pointer = self.addressing.pointer(self._destination, node.position, block, True)
                return f"load({pointer}{f', {self.span(block)}' * bool(block.vector_block)})"
        assert isinstance(node, Apply)
        operands = [self.value(operand, block) for operand in node.operands]
        if node.op == "check":
            return self._check(node, operands, block)
        text = self.operation(node, operands)
        return self._widened(text, node.dtype, name) if node.op in CASTS else text

    def _check(self, node: Apply, operands: list[str], block: Block) -> str:
        span = [self.span(block)] if is_vector(node, block) else []
        self.line(f"require({', '.join([str(self.error_code(node)), operands[1], *span])})")
        if span and not is_vector(node.operands[0], block):
            return f"splat({operands[0]}, {span[0]})"
        return operands[0]

    def _widened(self, text: str, dtype: DType, name: str) -> str:
        if self.memory_type(dtype) is dtype:
            return text
        self.line(f"{name}_bits = {text}")
        return self.widen(f"{name}_bits", dtype, name)

    def _tile_pointer(self) -> str:
        row, column = (self.counter(block.loops[0]) for block in self.nest.inner)
        return f"corner + {row} * tile_stride + {column}"

    def _store(self, position: Affine, value: str, block: Block) -> None:
        assert self._destination is not None
        self.line(self.addressing.store(self._destination, position, value, block))

    def store_result(self, block: Block) -> None:
        value = self.value(self.nest.value, block)
        if self._destination is None:
            self.line(f"store({self._tile_pointer()}, {value}, {self.span(block)})")
        else:
            self._store(self.nest.destination, self.narrow(value, self._destination.dtype), block)
