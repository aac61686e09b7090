"""Arranges an expression in loops: their order, which one is vectorised, what is hoisted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nxrt.compiler.indexing import Affine, Axis, Loop, merge_axes
from nxrt.compiler.scalars import Apply, Fold, Load, MustStore, Positioned, Scalar, Tile, reachable
from nxrt.primitives.operations import OPERATIONS
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical

_SHORTEST_VECTOR = 4
_STORE_COST = 12
"""Writing an element and reading it back, in instructions."""
_LAUNCH_COST = 4000
_FEW_ITEMS, _LONG_ITEM = 8, 1 << 16


@dataclass(eq=False)
class Block:
    """The body of a loop, or of the kernel, or of one work item."""

    parent: Block | None = None
    loops: tuple[Loop, ...] = ()
    """The counters that it binds."""
    vectorised: bool = False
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
        """The outermost block in which everything that `node` depends on is known."""
        return next(block for block in self.chain() if block.binds(node) or not block.parent)

    @property
    def vector_block(self) -> Block | None:
        return next((block for block in self.chain() if block.vectorised), None)

    @property
    def trips(self) -> Dim:
        return dim.product(loop.size for block in self.chain() for loop in block.loops)


@dataclass
class Nest:
    """`value` goes to `destination`. Threads share out the iterations of `item.loops`."""

    value: Scalar
    destination: Affine
    top: Block
    item: Block
    inner: list[Block]
    divisible: bool
    """Whether the first inner loop, too, may be cut into separate items."""

    def blocks(self) -> Iterator[Block]:
        pending = [self.top, self.item, *self.inner]
        while pending:
            yield (block := pending.pop())
            pending += [body for bodies in block.fold_bodies.values() for body in bodies]


def dominant_access(value: Scalar) -> Positioned | None:
    """The read that covers most elements, whose layout the loops should follow."""

    def rank(node: Positioned) -> tuple[bool, int, bool]:
        covered = dim.product(axis.size for axis in node.axes)
        is_data = isinstance(node, Load) and node.buffer.kind != "weight"
        return isinstance(node, Tile), typical(covered), is_data

    reads = (node for node in reachable([value]) if isinstance(node, Load | Tile))
    return max(reads, key=rank, default=None)


def positions(value: Scalar) -> list[Affine]:
    return [node.position for node in reachable([value]) if isinstance(node, Positioned)]


def _is_short(loop: Loop) -> bool:
    return isinstance(loop.size, int) and loop.size < _SHORTEST_VECTOR


def _fold_loops(fold: Fold) -> list[Loop]:
    body = fold.operands[0]
    access = dominant_access(body)
    position = Affine() if access is None else access.position
    axes = sorted(fold.over, key=lambda axis: -abs(typical(position.step(axis))))
    return merge_axes(axes, positions(body))


def _place(node: Scalar, within: Block) -> None:
    block = within.home_of(node)
    if node in block.statements:
        return
    inner = block
    if isinstance(node, Fold):
        loops = _fold_loops(node)
        has_folds = any(
            isinstance(x, Fold) and x.axes & set(node.over) for x in reachable(node.operands)
        )
        wide = block.vector_block is None and not has_folds and not _is_short(loops[-1])
        bodies = block.fold_bodies[node] = []
        for loop in loops:
            bodies.append(inner := Block(inner, (loop,), wide and loop is loops[-1]))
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
    divisible: bool,
) -> Nest:
    """`fixed` counters are set once for a call, and `shared` ones for each item."""
    top = Block(None, tuple(fixed))
    blocks = [Block(top, tuple(shared))]
    for loop in inner:
        blocks.append(Block(blocks[-1], (loop,), loop is vector))
    _place(value, blocks[-1])
    return Nest(value, destination, top, blocks[0], blocks[1:], divisible)


def _choose_vector(loops: list[Loop], rows: list[Loop], folds: list[Fold]) -> Loop | None:
    """The loop to vectorise, or None to leave the lanes to the reductions."""
    usable = [loop for loop in loops if not _is_short(loop)] or loops
    along_row = next((loop for loop in reversed(usable) if loop not in rows), None)
    if not folds or not usable:
        return usable[-1] if usable else None
    fold = max(folds, key=lambda fold: typical(dim.product(axis.size for axis in fold.over)))
    access, innermost = dominant_access(fold.operands[0]), _fold_loops(fold)[-1]
    if access is not None:
        for loop in reversed(rows):
            if typical(loop.step(access.position)) == 1 and not _is_short(loop):
                return loop
        across = not _is_short(innermost) and typical(innermost.step(access.position)) == 1
        if not across and usable[-1] in rows:
            return usable[-1]
    return along_row


def plan_nest(value: Scalar, destination: Affine, axes: Sequence[Axis]) -> Nest:
    """Raises `MustStore` for a tensor that these loops would compute again and again."""
    ordered = sorted(axes, key=lambda axis: -abs(typical(destination.step(axis))))
    loops = merge_axes(ordered, [destination, *positions(value)])
    folds = [x for x in reachable([value]) if isinstance(x, Fold) and x.axes <= set(axes)]
    rows = [loop for loop in loops if all(loop.axes[0] in fold.axes for fold in folds)]
    rest = [loop for loop in loops if loop not in rows]
    row_count, row_length = (typical(dim.product(x.size for x in part)) for part in (rows, rest))
    if row_count < _FEW_ITEMS and row_length > _LONG_ITEM:
        raise MustStore(min(folds, key=lambda fold: len(fold.axes)).tensor)

    vector = _choose_vector(loops, rows, folds)
    shared = [loop for loop in rows if loop is not vector]
    inner = [loop for loop in rest if loop is not vector]
    if vector is not None:
        inner.insert(0 if vector in rows else len(inner), vector)
        # Short loops go inside, where they write to the lines that their neighbours just did.
        while (
            vector in rows
            and shared
            and loops.index(shared[-1]) > loops.index(vector)
            and _is_short(shared[-1])
        ):
            inner.insert(1, shared.pop())
    nest = make_nest(value, destination, (), shared, inner, vector, vector in rows)
    reject_repeats(nest)
    return nest


def own_cost(node: Scalar) -> int:
    if isinstance(node, Apply):
        slow = node.op == "divide" and not node.dtype.is_float
        return 100 if slow else OPERATIONS[node.op].cost
    return int(isinstance(node, Load | Fold))


def _cost(node: Scalar, block: Block) -> int:
    """What one evaluation takes, leaving aside what is hoisted out of `block`."""
    total = 0
    for part in reachable([node]):
        if part in block.statements:
            total += own_cost(part)
            if isinstance(part, Fold):
                body = block.fold_bodies[part][-1]
                steps = typical(body.trips) // max(typical(block.trips), 1)
                total += steps * (1 + _cost(part.operands[0], body))
    return total


def reject_repeats(nest: Nest) -> None:
    trips: Counter[Tensor] = Counter()
    homes: dict[Scalar, Block] = {}
    for block in nest.blocks():
        for node in block.statements:
            if isinstance(node, Apply | Fold):
                trips[node.tensor] += typical(block.trips)
                homes[node] = block
    for node in reversed(reachable([nest.value])):
        count, size = trips[node.tensor], typical(node.tensor.size)
        if node in homes and count > size:
            wasted = (count - size) * (_cost(node, homes[node]) - 1)
            if wasted > size * _STORE_COST + count + _LAUNCH_COST:
                raise MustStore(node.tensor)
