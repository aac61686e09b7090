"""Generated kernels: fused loops, and the functions that a product calls on each tile."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt.compiler.cpu.source import Writer
from nxrt.compiler.fused import LoopStep, Store
from nxrt.compiler.indexing import Affine, Loop
from nxrt.compiler.nest import Block, Nest, dominant_access, make_nest, own_cost
from nxrt.compiler.scalars import Scalar, reachable
from nxrt.compiler.steps import Closure, Launch, bind
from nxrt.dtypes import DType
from nxrt.graph import Node
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical
from nxrt.target import Target

_CHUNK_CYCLES = 2000
_TRANSPOSE_CHUNK = 32
_ITEM_OVERHEAD = 8


def origins(*values: Scalar) -> tuple[Node, ...]:
    tensors = (node.tensor for node in reachable(values))
    found = (x.origin for x in tensors if x.inputs)
    return tuple(dict.fromkeys(origin for origin in found if origin is not None))


def _cycles(writer: Writer, within: Block, leaving_out: Sequence[Block]) -> Dim:
    """The cost of everything inside `within`, for one trip of the loops that are left out."""
    total: Dim = 0
    for block in writer.nest.blocks():
        if within in block.chain():
            loops = (loop for b in block.chain() if b not in leaving_out for loop in b.loops)
            instructions = 2 + sum(map(own_cost, block.statements))
            vector = block.vector_block
            share = 1 if vector is None or vector in leaving_out else writer.lanes(vector)
            total += dim.product(loop.size for loop in loops) * instructions // share
    return total


def _transposed_loop(nest: Nest) -> Loop | None:
    """The shared loop along which the main input is contiguous, if the lanes cut across it."""
    access = dominant_access(nest.value)
    if access is None or abs(typical(nest.inner[0].loops[0].step(access.position))) < 8:
        return None
    return next((loop for loop in nest.item.loops if loop.step(access.position) == 1), None)


def loop_launch(step: LoopStep, target: Target) -> Launch:
    nest, writer = step.nest, Writer(step.nest, target)
    digits = writer.digits(nest.item.loops)
    items = dim.product(loop.size for loop in nest.item.loops)
    cycles = _cycles(writer, nest.item, [nest.item])
    bounds: tuple[str, ...] = ()
    if nest.divisible:
        first = nest.inner[0]
        length, lanes = first.loops[0].size, writer.lanes(first)
        per_vector = _cycles(writer, first, [nest.item, first])
        chunk = lanes * max(_CHUNK_CYCLES // max(typical(per_vector), 1), 1)
        if (fastest := _transposed_loop(nest)) is not None:
            chunk = max(lanes, _TRANSPOSE_CHUNK)
        if not isinstance(length, int) or length > chunk:
            chunks, width = dim.ceil_divide(length, chunk), writer.parameter("width", 0, chunk)
            digits.append(("chunk", writer.parameter("chunks", 0, chunks)))
            if fastest is not None:
                digits.append(digits.pop(nest.item.loops.index(fastest)))
            bounds = (
                f"chunk * {width}",
                f"min(chunk * {width} + {width}, {writer.size(first.loops[0])})",
            )
            items, cycles = (
                items * chunks,
                per_vector * dim.ceil_divide(dim.minimum(length, chunk), lanes),
            )
    # An empty result has no items, so that nothing hoisted reads from an empty input.
    for block in nest.inner:
        items *= dim.less(0, block.loops[0].size)

    writer.statements(nest.top)
    writer.unravel("start", digits)
    with writer.indented("for _ in range(start, stop):"):
        writer.statements(nest.item)
        if nest.inner:
            with writer.loop(nest.inner[0], *bounds), writer.loops(nest.inner[1:]):
                writer.store(step.store.buffer, nest.inner[-1])
        else:
            writer.store(step.store.buffer, nest.item)
        writer.advance(digits)
    source = writer.function("loops", ("start", "stop"))
    closure = bind("loops", list(writer.parameters.values()), source=source)
    return Launch(
        closure, items, cycles + _ITEM_OVERHEAD, tuple(writer.errors), origins(nest.value)
    )


def tile_function(
    result: Store | Scalar,
    dtype: DType,
    batch: Sequence[Loop],
    rows: Sequence[Loop],
    columns: Loop,
    target: Target,
) -> tuple[Closure, tuple[str, ...], int]:
    """Maps a block of a product: to memory for a `Store`, otherwise in place.

    Gives the function, its error messages, and its instructions for one element.
    """
    value, position = (
        (result.value, result.position) if isinstance(result, Store) else (result, Affine())
    )
    nest = make_nest(value, position, batch, rows, [columns], columns, True)
    writer, [inner] = Writer(nest, target), nest.inner
    writer.unravel("batch", writer.digits(batch))
    writer.statements(nest.top)
    writer.unravel("start", writer.digits(rows))
    with writer.indented("for row in range(stop - start):"):
        writer.line("tile_row = tile + (row * tile_stride - first)")
        writer.statements(nest.item)
        with writer.loop(inner, "first", "last"):
            if isinstance(result, Store):
                writer.store(result.buffer, inner)
            else:
                writer.store_in_tile(inner)
        writer.advance(writer.digits(rows))
    leading = "tile", "tile_stride", "batch", "start", "stop", "first", "last"
    closure = bind(
        "finish_tile",
        list(writer.parameters.values()),
        direct=(dtype, *(None,) * (len(leading) - 1)),
        source=writer.function("finish_tile", leading),
    )
    return closure, tuple(writer.errors), 2 + sum(map(own_cost, inner.statements))
