"""Writes an epilogue that gets its sums in registers, as the variable `sums`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nxrt.compiler.cpu.loops.folds import Writer
from nxrt.compiler.fusion.indexing import Loop
from nxrt.compiler.fusion.nest import Block, own_cost
from nxrt.compiler.fusion.scalars import Scalar, Tile
from nxrt.shape.dim import Dim


class SumsWriter(Writer):
    """One loop of the kernel's library binds the counters of all the nest's inner loops."""

    def _expression(self, node: Scalar, block: Block, name: str) -> str:
        return "sums" if isinstance(node, Tile) else super()._expression(node, block, name)

    @property
    def instructions(self) -> int:
        return 2 + sum(map(own_cost, self.nest.inner[-1].statements))

    def number(self, name: str, value: Dim | tuple[Dim, ...]) -> str:
        """A parameter for a size or a table."""
        self.parameters[name] = value
        return name

    @contextmanager
    def sums_from(self, call: str) -> Iterator[None]:
        """The loop over `call`, with the epilogue up to its store."""
        inner = self.nest.inner
        counters = ", ".join(self.counter(block.loops[0]) for block in inner)
        with self.indented(f"for {counters}, {self.span(inner[-1])}, sums in {call}:"):
            yield

    def epilogue(self) -> str:
        """Writes all but the store, and gives the name of the result."""
        for block in self.nest.inner:
            self.statements(block.statements, block)
        return self.value(self.nest.value, self.nest.inner[-1])

    @property
    def result_place(self) -> str:
        assert self._destination is not None
        position, block = self.nest.destination, self.nest.inner[-1]
        return self.addressing.pointer(self._destination, position, block, writes=True)

    def ahead(self, loop: Loop, iterations: Dim) -> str:
        """A parameter for how far the result's place moves in so many iterations."""
        return self.number("ahead", iterations * loop.step(self.nest.destination))
