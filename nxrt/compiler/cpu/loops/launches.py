"""Wraps a loop nest in a function: a kernel of its own, or the epilogue of a matrix product.

Threads share out a kernel's items. An item is one iteration of the outer loops, and one chunk of
each inner loop that can be divided:

    for [i0, chunk0] in indices(start, stop, size0, chunks0):
        for i1, span0 in vectors(*share(chunk0, chunks0, width0, size1)): ...
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from nxrt.compiler.cpu.loops.folds import Writer
from nxrt.compiler.fusion import scalars
from nxrt.compiler.fusion.arrange import crossing, shares_reads
from nxrt.compiler.fusion.indexing import Affine, Axis, Loop, combine
from nxrt.compiler.fusion.nest import Block, Nest, is_short, make_nest, own_cost
from nxrt.compiler.fusion.scalars import Rebuild, Scalar, folds_in, like, reachable, replaced
from nxrt.compiler.fusion.steps import LoopStep, Store
from nxrt.compiler.launch import Closure, Launch
from nxrt.dtypes import DType
from nxrt.graph import Node
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical
from nxrt.target import Target

_CHUNK_CYCLES = 8000
_TRANSPOSED_BYTES = 256
"""How much of each row one item of a transposition writes."""
_ITEM_OVERHEAD = 8


def origins(*values: Scalar) -> tuple[Node, ...]:
    """The ONNX nodes behind these expressions. Loads count only if nothing is computed."""
    nodes = [node for node in reachable(values) if node.tensor.inputs]
    computed = [node for node in nodes if node.operands or not isinstance(node, scalars.Load)]
    found = (node.tensor.origin for node in computed or nodes)
    return tuple(dict.fromkeys(origin for origin in found if origin is not None))


def _cycles(writer: Writer, widths: Mapping[Block, Dim]) -> Dim:
    """Estimates the cycles of one item, in which the loops in `widths` run one chunk."""
    nest = writer.nest
    folds = (item for block in nest.blocks() for item in block.fold_bodies.items())
    sliding = [bodies[-1] for fold, bodies in folds if fold.slides]
    lengths = {block: dim.minimum(width, block.length) for block, width in widths.items()}
    total: Dim = 0
    for block in nest.blocks():
        if nest.item in block.chain():
            inner = (b for b in block.chain() if b not in (nest.item, nest.top))
            trips = dim.product(lengths.get(b, b.length) for b in inner)
            # A sliding window is unrolled, and shares each load between several products.
            instructions = 2 + (block not in sliding) * sum(map(own_cost, block.statements))
            vector = block.vector_block
            per_cycle = 1 if vector is None else 2 * writer.loops.width(vector).lanes
            total += trips * instructions // per_cycle
    return total


def _chunk_widths(writer: Writer) -> dict[Block, Dim]:
    """The iterations in a chunk of each divisible loop, for items of about `_CHUNK_CYCLES`."""
    nest = writer.nest
    cut = [x for x in nest.inner[: nest.divisible] if not (x.blocked and is_short(x.loops[0]))]
    widths: dict[Block, Dim] = {
        x: writer.loops.turns(x) if x.blocked else writer.loops.width(x).elements for x in cut
    }
    has_folds = bool(folds_in(nest.value))
    for block in reversed(cut):
        unit = widths[block]
        cycles = _cycles(writer, widths)
        # Only a fold makes an element's cost depend on the sizes.
        count = _CHUNK_CYCLES // dim.maximum(cycles if has_folds else typical(cycles), 1)
        if block.vectorised and len(cut) == 2 and not has_folds:
            count = _TRANSPOSED_BYTES // nest.value.dtype.itemsize // unit
        widths[block] = unit * dim.maximum(count, 1)
        if block.blocked and len(cut) == 1 and not nest.inner[-1].vectorised:
            # Long rows are better shared out one by one.
            widths[block] = dim.select(dim.less(cycles, 4 * _CHUNK_CYCLES), widths[block], 1)
    return widths


def _digits(writer: Writer, chunks: Mapping[Block, Dim]) -> dict[str, str]:
    """The counters that an item's number is unravelled into, slowest first, with their sizes."""
    nest = writer.nest
    digits = [(writer.counter(loop), writer.size(loop)) for loop in nest.item.loops]
    # Data that all rows read stays in the cache if the chunk changes more slowly than the row.
    is_kept = len(chunks) == 1 and any(shares_reads(x, nest.value) for x in nest.item.loops[-1:])
    for block, count in chunks.items():
        digit = writer.name("chunk", block), writer.parameter("chunks", block, count)
        digits.insert(len(digits) - is_kept, digit)
    return dict(digits)


def _chunk_header(writer: Writer, block: Block, width: Dim | None) -> str:
    if width is None:
        return writer.loops.header(block)
    [loop] = block.loops
    parts = writer.name("chunk", block), writer.name("chunks", block)
    bounds = ", ".join([*parts, writer.parameter("width", block, width), writer.size(loop)])
    least = min(dim.bounds(loop.size)[0], dim.bounds(width)[0])
    return writer.loops.header(block, f"*share({bounds})", least=int(max(least, 0)))


def loop_launch(step: LoopStep, target: Target) -> Launch:
    nest, writer = step.nest, Writer(step.nest, target, step.store.buffer)
    widths = _chunk_widths(writer)
    # The last chunk takes the remainder too, so that whole vectors and blocks fit in it.
    chunks = {block: dim.maximum(block.length // width, 1) for block, width in widths.items()}
    items = dim.product(loop.size for loop in nest.item.loops) * dim.product(chunks.values())
    items *= step.condition
    # An empty result has no items, so that nothing hoisted reads from an empty input.
    for block in nest.inner:
        items *= dim.less(0, block.loops[0].size)
    cycles = _cycles(writer, widths)

    digits = _digits(writer, chunks)
    writer.statements(nest.top.statements, nest.top)
    bounds = ", ".join(["start, stop", *digits.values()])
    with ExitStack() as stack:
        stack.enter_context(writer.indented(f"for [{', '.join(digits)}] in indices({bounds}):"))
        writer.statements(nest.item.statements, nest.item)
        for block in nest.inner:
            stack.enter_context(writer.loop(block, _chunk_header(writer, block, widths.get(block))))
        writer.store_result([nest.item, *nest.inner][-1])
    closure = writer.closure("loops", {"start": None, "stop": None})
    errors, nodes = tuple(writer.errors), origins(step.store.value)
    return Launch(closure, items, cycles + _ITEM_OVERHEAD, errors, nodes)


def _tile_nest(
    value: Scalar, position: Affine, batch: Sequence[Loop], rows: Sequence[Loop], columns: Loop
) -> Nest:
    *outer, row = rows or [Loop((Axis(1),))]

    def in_column(node: Scalar, _: Rebuild) -> Scalar | None:
        """Makes the tile's load depend on the column, even if there is one, to stop hoisting."""
        if not isinstance(node, scalars.Tile) or columns.axes[-1] in node.axes:
            return None
        moved = combine([(node.position, 1), (Affine(((columns.axes[-1], 1),)), 1)])
        return like(node, dataclasses.replace(node, position=moved))

    value = replaced(value, in_column)
    loads = (x for x in reachable([value]) if isinstance(x, scalars.Load))
    reads = [x.position for x in loads if not x.operands]
    blocked = None if is_short(row) else crossing([row], columns, [position, *reads])
    return make_nest(value, position, batch, outer, [row, columns], columns, 0, blocked)


def tile_function(
    result: Store | Scalar,
    dtype: DType,
    batch: Sequence[Loop],
    rows: Sequence[Loop],
    columns: Loop,
    target: Target,
) -> tuple[Closure, tuple[str, ...], int]:
    """An epilogue, which maps a tile of a product: to memory for a `Store`, otherwise in place.

    Gives the function, its error messages, and its instructions for one element. The tile's
    first column must be a multiple of the lanes of a register.
    """
    if isinstance(result, Store):
        nest = _tile_nest(result.value, result.position, batch, rows, columns)
    else:
        nest = _tile_nest(result, Affine(), batch, rows, columns)
    writer = Writer(nest, target, result.buffer if isinstance(result, Store) else None)
    row, column = nest.inner
    if batch:
        counters, sizes = (", ".join(map(name, batch)) for name in (writer.counter, writer.size))
        writer.line(f"[{counters}] = unravel(batch, {sizes})")
    writer.statements(nest.top.statements, nest.top)
    counters = ", ".join([*map(writer.counter, nest.item.loops), "top, bottom, passed"])
    sizes = ", ".join(map(writer.size, (*nest.item.loops, *row.loops)))
    with writer.indented(f"for {counters} in runs(start, stop, {sizes}):"):
        writer.line("corner = tile + ((passed - top) * tile_stride - first)")
        writer.statements(nest.item.statements, nest.item)
        turns = f"separate_blocks(top, bottom, {writer.loops.turns(row)})" if row.blocked else ""
        header = f"for {writer.counter(row.loops[0])} in {turns or 'counting(top, bottom)'}:"
        across = writer.loops.header(column, "first, last", writer.loops.width(column).lanes)
        with writer.loop(row, header), writer.loop(column, across):
            writer.store_result(column)
    leading = "tile", "tile_stride", "batch", "start", "stop", "first", "last"
    closure = writer.closure("finish_tile", dict.fromkeys(leading) | {"tile": dtype})
    return closure, tuple(writer.errors), 2 + sum(map(own_cost, column.statements))
