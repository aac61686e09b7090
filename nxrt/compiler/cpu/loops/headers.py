"""Writes the `for` line of each loop: plain, unrolled, unrolled and jammed, or vectorised."""

from __future__ import annotations

import math

from nxrt.compiler.cpu.loops.registers import Width, turns, vector_width
from nxrt.compiler.cpu.loops.text import Text
from nxrt.compiler.fusion.nest import Block, Nest, is_short, is_unrolled
from nxrt.compiler.fusion.scalars import Load, Reload, reachable
from nxrt.compiler.fusion.storage import Buffer
from nxrt.shape import dim
from nxrt.shape.dim import typical
from nxrt.target import Target

_IDEMPOTENT = ("maximum", "minimum", "larger")
_MOST_COPIES = 16
"""How many copies of a body unrolling may make."""


class Loops:
    def __init__(self, text: Text, nest: Nest, target: Target, destination: Buffer | None) -> None:
        self._text, self._nest, self._target, self._destination = text, nest, target, destination

    def width(self, block: Block) -> Width:
        return vector_width(self._nest, block, self._target)

    def turns(self, block: Block) -> int:
        return turns(self._nest, block, self._target)

    def header(self, block: Block, bounds: str = "", multiple: int = 0, least: int = 0) -> str:
        """The range in `bounds` has at least `least` iterations, and a multiple of `multiple`."""
        [loop] = block.loops
        counter = self._text.counter(loop)
        if block.blocked and is_short(loop):
            return f"for {counter} in [all_at_once({loop.size})]:"
        if not bounds and self._unrolls(block):
            return f"for {counter} in range({loop.size}):"
        if not bounds:
            bounds, least = f"0, {self._text.size(loop)}", int(max(dim.bounds(loop.size)[0], 0))
        if block.blocked:
            count = self.turns(block)
            return f"for {counter} in blocks({bounds}, {count}{', roomy=True' * (least >= count)}):"
        if not block.vectorised:
            return f"for {counter} in counting({bounds}):"
        width, blocked = self.width(block), block.blocked_block
        registers = str(width.registers)
        if blocked and block not in self._nest.inner and width.registers > 1:
            registers = f"max({registers} // len({self._text.counter(blocked.loops[0])}), 1)"
        multiple = min(multiple or width.multiple, width.multiple)
        shape = f"lanes={width.lanes}, registers={registers}"
        targets = f"{counter}, {self._text.span(block)}"
        if multiple % width.lanes and self._may_repeat(block):
            shape += ", roomy=True" * (least >= width.lanes)
            return f"for {targets} in overlapping({bounds}, {shape}):"
        return f"for {targets} in vectors({bounds}, {shape}, {multiple=}):"

    def _unrolls(self, block: Block) -> bool:
        if block.vectorised or block.blocked or block.fold_bodies or block.length == 0:
            return False
        inner = (x for x in block.chain() if x not in (self._nest.item, self._nest.top))
        copies = math.prod(typical(x.length) for x in inner if is_unrolled(x.loops[0]))
        return is_unrolled(block.loops[0]) and copies <= _MOST_COPIES

    def _may_repeat(self, block: Block) -> bool:
        """Whether iterations may run twice, so that the last vector can overlap the one before."""
        if block not in self._nest.inner:
            owners = (x for outer in block.chain() for x in outer.fold_bodies.items())
            return next(fold for fold, bodies in owners if block in bodies).op in _IDEMPOTENT
        reads = reachable([self._nest.value])
        return self._destination is not None and not any(
            isinstance(x, Reload) or (isinstance(x, Load) and x.buffer is self._destination)
            for x in reads
        )
