"""How a loop nest fills the registers: lanes, vectors side by side, and turns in a block."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nxrt.compiler.nest import Block, Nest, is_short, own_cost
from nxrt.compiler.scalars import Fold, Scalar
from nxrt.target import Target

_CHEAP, _COSTLY = 8, 48
"""Instructions for one element. A cheap body waits on latency; a costly one only bloats."""
_MOST_TURNS = 8


@dataclass(frozen=True)
class Width:
    lanes: int
    registers: int
    multiple: int
    """A power of two that divides the loop's length."""


def _inside(nest: Nest, block: Block) -> list[Scalar]:
    return [x for inner in nest.blocks() if block in inner.chain() for x in inner.statements]


def _heaviest_body(nest: Nest, block: Block) -> int:
    bodies = (inner for inner in nest.blocks() if block in inner.chain())
    return max(sum(map(own_cost, body.statements)) for body in bodies)


def _slides(nodes: list[Scalar]) -> bool:
    return any(isinstance(x, Fold) and x.slides for x in nodes)


def vector_width(nest: Nest, block: Block, target: Target) -> Width:
    """For one turn of any blocked loop around it."""
    inside, size = _inside(nest, block), block.loops[0].size
    widest = max((x.dtype.compute.itemsize for x in inside if block.binds(x)), default=4)
    lanes = target.vector_bytes // widest
    folds = block not in nest.inner or any(isinstance(x, Fold) for x in inside)
    registers = 4 if folds and _heaviest_body(nest, block) <= _CHEAP else 2
    if block.blocked_block and block in nest.inner:
        registers = 2 if folds and not _slides(inside) else 1
    if not isinstance(size, int):
        return Width(lanes, registers, 1)
    while lanes > max(size, 2):
        lanes //= 2
    while registers > 1 and lanes * registers > size:
        registers //= 2
    return Width(lanes, registers, math.gcd(size, lanes * registers))


def turns(nest: Nest, block: Block, target: Target) -> int:
    """How many turns of a blocked loop run at once."""
    inside, [loop] = _inside(nest, block), block.loops
    size = loop.size if isinstance(loop.size, int) else None
    if size is not None and is_short(loop):
        return size
    if _slides(inside):
        # Images tend to be a multiple of 7 wide.
        return 7 if size is None else math.ceil(size / math.ceil(size / _MOST_TURNS))
    vector = next((inner for inner in nest.inner if inner.vectorised), None)
    has_folds = any(isinstance(x, Fold) for x in inside)
    is_heavy = _heaviest_body(nest, block) > (_CHEAP if has_folds else _COSTLY)
    count = _MOST_TURNS // 2 if is_heavy or (has_folds and vector) else _MOST_TURNS
    while size is not None and count > size:
        count //= 2
    return count
