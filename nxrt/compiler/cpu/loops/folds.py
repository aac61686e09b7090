"""Writes the reductions of a loop nest as Python.

A long float sum is added in stretches, each from zero, which bounds its rounding error:

    for stretch in stretches(0, size, 512):
        for i in stretch: total.include(term(i))
        total.settle()
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import cast

from nxrt.compiler.cpu.loops.source import MapWriter, literal
from nxrt.compiler.fusion.nest import Block, slide_along
from nxrt.compiler.fusion.scalars import Apply, Fold, Load, Scalar, Slide, reachable
from nxrt.compiler.spelling import identity
from nxrt.shape.dim import Dim

_STRETCH = 512
"""How many terms one lane adds up in a stretch."""


def _factors(fold: Fold, last: Block) -> tuple[Scalar, ...]:
    """The term, or its two factors where one instruction can multiply and add."""
    [term] = fold.operands
    is_product = isinstance(term, Apply) and term.op == "multiply" and term in last.statements
    return term.operands if fold.op == "add" and is_product else (term,)


def _needed(fold: Fold, block: Block, last: Block) -> list[Scalar]:
    is_fused = block is last and len(_factors(fold, last)) == 2
    return [node for node in block.statements if not (is_fused and node in fold.operands)]


def _guests(block: Block) -> dict[Fold, Fold]:
    """Loop fusion: a count that directly follows a float sum over the same row joins its loop."""

    def length(node: Scalar, kind: str) -> Dim | None:
        if not (isinstance(node, Fold) and node.op == "add" and node.dtype.kind == kind):
            return None
        body, *inner = block.fold_bodies[node]
        return body.length if body.vectorised and not (inner or body.portion) else None

    return {
        cast(Fold, host): cast(Fold, guest)
        for host, guest in pairwise(block.statements)
        if (size := length(host, "float")) is not None and size == length(guest, "int")
        if host not in reachable([guest])
    }


class Writer(MapWriter):
    def fold(self, node: Fold, block: Block, name: str) -> None:
        if node in (guests := _guests(block)).values():
            return
        folds = [node, guests[node]] if node in guests else [node]
        bodies, names = block.fold_bodies[node], [self.value(fold, block) for fold in folds]
        for fold, each in zip(folds, names, strict=True):
            self.line(f"{each}_total = Total({fold.op}, {literal(identity(fold), fold.dtype)})")
        self._fold_loops(node, bodies, f"{name}_total", guest=guests.get(node))
        reading = "across_lanes" if bodies[-1].vectorised else "result"
        for each in names:
            self.line(f"{each} = {each}_total.{reading}()")

    def _join(self, guest: Fold, host: Block) -> None:
        """Writes a sum's body into the loop of another."""
        assert host.parent is not None
        [body] = host.parent.fold_bodies[guest]
        own, given = (f"{self.counter(x.loops[0])}, {self.span(x)}" for x in (body, host))
        self.line(f"{own} = {given}")
        self.statements(_needed(guest, body, body), body)
        total = f"{self.value(guest, host.parent)}_total"
        self._include(guest, body, total, f"span={self.span(body)}")

    def _stretched(self, fold: Fold, bodies: Sequence[Block]) -> tuple[Block, int] | None:
        """The loop of a long sum to cut into stretches, and their length."""
        if fold.op != "add" or not fold.dtype.is_float or fold.slides:
            return None
        room = _STRETCH
        for body in reversed(bodies):
            if body.vectorised:
                room *= self.loops.width(body).elements
            if not isinstance(size := body.loops[0].size, int) or size > room:
                return body, room
            room //= max(size, 1)
        return None

    def _bounds(self, block: Block) -> str:
        if block.portion is None:
            return ""
        [loop], (start, width) = block.loops, block.portion
        first = self.addressing.number(start, block)
        last = f"minimum({first} + {self.parameter('width', block, width)}, {self.size(loop)})"
        return f"{first}, {last}"

    def _fold_loops(
        self,
        fold: Fold,
        bodies: Sequence[Block],
        total: str,
        depth: int = 0,
        guest: Fold | None = None,
    ) -> None:
        block, last, stretched = bodies[depth], bodies[-1], self._stretched(fold, bodies)
        [loop], blocked = block.loops, block.blocked_block
        if block is last and blocked and (slide := slide_along(fold, blocked.loops[0])):
            return self._slide(fold, slide, block, blocked, total)
        bounds = self._bounds(block)
        multiple = int(bool(bounds))
        with ExitStack() as stack:
            if stretched and block is stretched[0]:
                whole, bounds = bounds or f"0, {self.size(loop)}", self.name("stretch", block)
                header = f"for {bounds} in stretches({whole}, {stretched[1]}):"
                stack.enter_context(self.indented(header))
                stack.callback(self.line, f"{total}.settle()")
                bounds = f"*{bounds}"
            stack.enter_context(self.indented(self.loops.header(block, bounds, multiple)))
            for slide in fold.slides:
                if slide.is_padded and slide.window in loop.axes:
                    place = self.addressing.number(slide.position, block)
                    header = f"with within({place}, {self._length(slide)}):"
                    stack.enter_context(self.indented(header))
            self.statements(_needed(fold, block, last), block)
            if block is not last:
                return self._fold_loops(fold, bodies, total, depth + 1)
            span = [f"span={self.span(block)}"] * block.vectorised
            self._include(fold, block, total, *span)
            return None if guest is None else self._join(guest, block)

    def _include(self, fold: Fold, last: Block, total: str, *options: str) -> None:
        factors = (self.value(factor, last) for factor in _factors(fold, last))
        self.line(f"{total}.include({', '.join([*factors, *options])})")

    def _length(self, slide: Slide) -> str:
        return self.parameter("length", slide, slide.length)

    def _slide(self, fold: Fold, slide: Slide, block: Block, blocked: Block, total: str) -> None:
        """A window under an unrolled loop: load each element once, for all outputs that use it."""
        [outer], [window] = blocked.loops, block.loops
        turns, tap = self.counter(outer), self.counter(window)
        dilation = cast(int, window.step(slide.position))
        needed, addressing = _needed(fold, block, block), self.addressing
        addressing.renamed = {outer: f"{turns}.first", window: "0"}
        for load in (node for node in needed if isinstance(node, Load)):
            line = self.name("line", load)
            self.line(f"{line} = pinned({addressing.pointer(load.buffer, load.position, block)})")
            counter, parts = ("place", dilation) if blocked.binds(load) else (tap, 1)
            step = addressing.step(load.position, window, parts)
            addressing.pointers[load] = f"{line} + {counter} * {step}"
        stride = outer.step(slide.position)
        arguments: list[object] = [f"len({turns})", window.size, stride, dilation]
        if slide.is_padded:
            first = addressing.number(slide.position, block)
            arguments += [first, self._length(slide), *slide.margins]
        addressing.renamed = {}
        listed = ", ".join(map(str, arguments))
        with self.indented(f"for place, readers in sliding({listed}):"):
            self.statements([node for node in needed if blocked.binds(node)], block)
            with self.indented(f"for turn, {tap} in readers:"):
                self.statements([node for node in needed if not blocked.binds(node)], block)
                self._include(fold, block, total, "turn=turn")
