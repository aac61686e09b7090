"""Places an expression in a given loop nest, with loop-invariant hoisting, and estimates its cost.

place(node, block):
    move out to the outermost block in which all of the node's axes are bound
    if it is a fold, open its reduction loops there, and place its operand inside them
    otherwise place its operands, then append the node
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.indexing import Affine, Loop, count, merge_axes, outermost_first
from nxrt.compiler.fusion.scalars import Fold, MustStore, Scalar, Slide, folds_in, reachable
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

_SHORTEST_VECTOR = 4
_STORE_COST = 12
"""Writing an element and reading it back, in instructions."""
_LAUNCH_COST = 4000
_MOST_TAPS = 64
"""Windows that share loads are fully unrolled, so their size is limited."""


@dataclass(eq=False)
class Block:
    """The body of a loop, or of the kernel, or of one work item."""

    parent: Block | None = None
    loops: tuple[Loop, ...] = ()
    """The counters that it binds."""
    vectorised: bool = False
    blocked: bool = False
    """Whether it is unrolled and jammed: several iterations at once, in separate registers."""
    portion: tuple[Affine, Dim] | None = None
    """Its start and greatest length, if it runs only a part of its loop."""
    statements: dict[Scalar, None] = field(default_factory=dict)
    fold_bodies: dict[Fold, list[Block]] = field(default_factory=dict)

    def chain(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent

    def binds(self, node: Scalar) -> bool:
        return any(axis in node.axes for loop in self.loops for axis in loop.axes)

    def home_of(self, node: Scalar) -> Block:
        """The block to hoist `node` to: the outermost one in which all its axes are bound."""
        return next(block for block in self.chain() if block.binds(node) or not block.parent)

    @property
    def vector_block(self) -> Block | None:
        return next((block for block in self.chain() if block.vectorised), None)

    @property
    def blocked_block(self) -> Block | None:
        return next((block for block in self.chain() if block.blocked), None)

    @property
    def length(self) -> Dim:
        return self.portion[1] if self.portion else count(self.loops)

    @property
    def trips(self) -> Dim:
        return dim.product(block.length for block in self.chain())


@dataclass
class Nest:
    """Stores `value` at `destination`. An iteration of `item.loops` is a thread's unit of work."""

    value: Scalar
    destination: Affine
    top: Block
    item: Block
    inner: list[Block]
    divisible: int
    """How many of the `inner` loops, from the outermost, may also be split among threads."""

    def blocks(self) -> Iterator[Block]:
        pending = [self.top, self.item, *self.inner]
        while pending:
            yield (block := pending.pop())
            pending += [body for bodies in block.fold_bodies.values() for body in bodies]


def dominant_access(value: Scalar) -> scalars.Positioned | None:
    """The read that covers most elements, whose layout the loops should follow."""

    def rank(node: scalars.Positioned) -> tuple[bool, int, bool]:
        is_data = isinstance(node, scalars.Load) and node.buffer.kind != "weight"
        return isinstance(node, scalars.Tile), typical(count(node.axes)), is_data

    reads = (node for node in reachable([value]) if isinstance(node, scalars.Load | scalars.Tile))
    return max(reads, key=rank, default=None)


def positions(value: Scalar) -> list[Affine]:
    nodes = reachable([value])
    bounding = (position for x in nodes if isinstance(x, Fold) for position in x.bounding)
    return [*(node.position for node in nodes if isinstance(node, scalars.Positioned)), *bounding]


def is_short(loop: Loop) -> bool:
    return isinstance(loop.size, int) and loop.size < _SHORTEST_VECTOR


def is_unrolled(loop: Loop) -> bool:
    """Whether a reduction loop is short enough to unroll fully instead of vectorising it."""
    return isinstance(loop.size, int) and loop.size <= _SHORTEST_VECTOR


def fold_loops(fold: Fold) -> list[Loop]:
    access = dominant_access(fold.operands[0])
    position = Affine() if access is None else access.position
    return merge_axes(outermost_first(fold.over, position), positions(fold))


def longest(loops: Sequence[Loop]) -> Loop:
    return max(loops, key=lambda loop: typical(loop.size))


def slide_along(fold: Fold, loop: Loop) -> Slide | None:
    """The window that `loop` slides, if consecutive iterations can share their loads."""
    moved = [slide for slide in fold.slides if loop.step(slide.position) != 0]
    if len(moved) != 1:
        return None
    [slide], [term] = moved, fold.operands
    stride, dilation = loop.step(slide.position), slide.position.step(slide.window)
    if not all(isinstance(n, int) and n > 0 for n in (stride, dilation, slide.window.size)):
        return None
    read, *weights = term.operands or (term,)
    assert isinstance(read, scalars.Load)
    unit = dim.exact_quotient(read.position.step(slide.window), dilation)
    is_plain = unit is not None and loop.step(read.position) == unit * stride
    is_shared = not any(loop.axes[-1] in weight.axes for weight in weights)
    return slide if is_plain and is_shared and typical(slide.window.size) <= _MOST_TAPS else None


def _open_fold(fold: Fold, block: Block) -> Block:
    """Give a fold its loops, and return the innermost."""
    loops = fold_loops(fold)
    blocked = block.blocked_block
    if blocked and (slide := slide_along(fold, blocked.loops[0])):
        loops.sort(key=lambda loop: slide.window in loop.axes)
    has_inner_fold = any(x.axes & set(fold.over) for x in folds_in(*fold.operands))
    wide = not (block.vector_block or fold.slides or is_unrolled(loops[-1]) or has_inner_fold)
    bodies = block.fold_bodies[fold] = []
    for loop in loops:
        portion = fold.portion if loop is longest(loops) else None
        bodies.append(block := Block(block, (loop,), wide and loop is loops[-1], portion=portion))
    return block


def _place(node: Scalar, within: Block) -> None:
    block = within.home_of(node)
    if node in block.statements:
        return
    inner = _open_fold(node, block) if isinstance(node, Fold) else block
    for operand in node.operands:
        _place(operand, inner)
    block.statements[node] = None


def make_nest(
    value: Scalar,
    destination: Affine,
    fixed: Sequence[Loop],
    shared: Sequence[Loop],
    inner: Sequence[Loop],
    vector: Loop | None,
    divisible: int,
    blocked: Loop | None = None,
) -> Nest:
    """From the outside in: `fixed` loops are set by the caller, `shared` ones number the items."""
    top = Block(None, tuple(fixed))
    blocks = [Block(top, tuple(shared))]
    for loop in inner:
        blocks.append(Block(blocks[-1], (loop,), loop is vector, loop is blocked))
    _place(value, blocks[-1])
    return Nest(value, destination, top, blocks[0], blocks[1:], divisible)


def own_cost(node: Scalar) -> int:
    if isinstance(node, scalars.Apply):
        slow = node.op == "divide" and not node.dtype.is_float
        return 100 if slow else OPERATIONS[node.op].cost
    return int(isinstance(node, scalars.Load | Fold))


def cost(node: Scalar, block: Block) -> int:
    """Roughly the instructions of one evaluation, without what is hoisted out of `block`."""
    total = 0
    for part in reachable([node]):
        if part in block.statements:
            total += own_cost(part)
            if isinstance(part, Fold):
                body = block.fold_bodies[part][-1]
                steps = typical(body.trips) // max(typical(block.trips), 1)
                total += steps * (1 + cost(part.operands[0], body))
    return total


def reject_repeats(nest: Nest) -> None:
    """Raises `MustStore` for a tensor that costs more to recompute than to store and load."""
    trips: Counter[Tensor] = Counter()
    homes: dict[Scalar, Block] = {}
    for block in nest.blocks():
        for node in block.statements:
            if isinstance(node, scalars.Apply | Fold):
                trips[node.tensor] += typical(block.trips)
                homes[node] = block
    for node in reversed(reachable([nest.value])):
        times, size = trips[node.tensor], typical(node.tensor.size)
        if node in homes and times > size:
            wasted = (times - size) * (cost(node, homes[node]) - 1)
            if wasted > size * _STORE_COST + times + _LAUNCH_COST:
                raise MustStore(node.tensor, "its reader would compute each element many times")
