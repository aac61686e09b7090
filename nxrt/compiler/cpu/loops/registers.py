"""Picks a loop's vector width, its interleave count, and its factor for unroll-and-jam."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nxrt.compiler.fusion.nest import Block, Nest, is_short, own_cost
from nxrt.compiler.fusion.scalars import Counted, Fold, Scalar
from nxrt.dtypes import DType
from nxrt.shape.dim import typical
from nxrt.target import Target

_CHEAP, _COSTLY = 8, 32
"""Instructions for one element. A cheap body needs more copies in flight to hide latency."""
_CROWDED = 12
_HUGE = 160
"""More copies of a body this long would take far longer to compile, and run no faster."""
_MOST_TURNS = 8
_LONG_COLUMN = 12


@dataclass(frozen=True)
class Width:
    lanes: int
    registers: int
    """How many vectors one iteration works on."""
    multiple: int
    """A power of two that divides the loop's length."""

    @property
    def elements(self) -> int:
        return self.lanes * self.registers


def _inside(nest: Nest, block: Block) -> list[Scalar]:
    return [x for inner in nest.blocks() if block in inner.chain() for x in inner.statements]


def _heaviest_body(nest: Nest, block: Block) -> int:
    bodies = (inner for inner in nest.blocks() if block in inner.chain())
    return max(sum(map(own_cost, body.statements)) for body in bodies)


def _slides(nodes: list[Scalar]) -> bool:
    return any(isinstance(x, Fold) and x.slides for x in nodes)


def _registers(nest: Nest, block: Block, inside: list[Scalar], target: Target) -> int:
    instructions = _heaviest_body(nest, block)
    if instructions > _HUGE:
        return 1
    if block not in nest.inner:
        # Four copies of an exponential, with their totals and constants, overflow 16 registers.
        is_roomy = not {"avx512f", "neon"}.isdisjoint(target.features)
        return 4 if instructions <= (_COSTLY if is_roomy else _CROWDED) else 2
    has_folds = any(isinstance(x, Fold) for x in inside)
    if _slides(inside):
        return 1 if block.blocked_block else 2
    if block.blocked_block:
        return 2 if has_folds else 1
    if not has_folds or instructions > _COSTLY:
        return 2
    # A fold down long columns meets a new page in every row, so it takes several lines of each.
    terms = max(typical(inner.trips) for inner in nest.blocks()) // max(typical(block.trips), 1)
    return 8 if terms >= _LONG_COLUMN else 2


def vector_width(nest: Nest, block: Block, target: Target) -> Width:
    """The width of a vectorised loop, before any loop around it is unrolled and jammed."""
    inside, size = _inside(nest, block), block.loops[0].size
    # A counter is int64, but LLVM computes it in the type that its reader converts it to.
    held = (x for x in inside if block.binds(x) and not isinstance(x, Counted))
    widest = max((x.dtype.compute.itemsize for x in held), default=4)
    lanes = target.vector_bytes // widest
    registers = _registers(nest, block, inside, target)
    if any(x.dtype is DType.bool_ for x in inside):
        # LLVM carries a wider mask across a branch bit by bit.
        registers = max(min(registers, target.vector_bytes // lanes), 1)
    if not isinstance(size, int):
        return Width(lanes, registers, 1)
    # One masked vector costs less than two that overlap, if the work is long.
    is_heavy = block in nest.inner and _heaviest_body(nest, block) > _CROWDED
    while lanes > max(2 * size - 1 if is_heavy else size, 2):
        lanes //= 2
    while registers > 1 and lanes * registers > size:
        registers //= 2
    return Width(lanes, registers, math.gcd(size, lanes * registers))


def turns(nest: Nest, block: Block, target: Target) -> int:
    """The factor for unroll-and-jam: how many iterations of a blocked loop run at once."""
    inside, [loop] = _inside(nest, block), block.loops
    size = loop.size if isinstance(loop.size, int) else None
    if size is not None and is_short(loop):
        return size
    instructions = _heaviest_body(nest, block)
    if instructions > _HUGE:
        return 2
    if _slides(inside):
        # Images tend to be a multiple of 7 wide.
        return 7 if size is None else math.ceil(size / math.ceil(size / _MOST_TURNS))
    vector = next((inner for inner in nest.inner if inner.vectorised), None)
    has_folds = any(isinstance(x, Fold) for x in inside)
    is_heavy = instructions > (_CHEAP if has_folds else _COSTLY)
    count = _MOST_TURNS // 2 if is_heavy or (has_folds and vector) else _MOST_TURNS
    while size is not None and count > size:
        count //= 2
    return count
