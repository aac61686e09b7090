"""Thin convolutions: many pixels and a small depth. Each gets a kernel that holds its epilogue."""

from __future__ import annotations

import math
from typing import cast

from nxrt.compiler.cpu.gemm.blocking import even_share, fitting_tile
from nxrt.compiler.cpu.gemm.inner_product import takes_inner_product
from nxrt.compiler.cpu.gemm.int16 import runs_in_int16
from nxrt.compiler.cpu.gemm.operands import segments_of, walk_table, weight_address
from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.compiler.cpu.loops.launches import origins
from nxrt.compiler.cpu.loops.sums import SumsWriter
from nxrt.compiler.fusion.indexing import count
from nxrt.compiler.fusion.nest import make_nest, own_cost, positions
from nxrt.compiler.fusion.scalars import Apply, Load, Scalar, Tile, reachable, replaced
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.compiler.launch import Launch
from nxrt.dtypes import DType
from nxrt.primitives.tensor import MatMul
from nxrt.shape import dim
from nxrt.target import Target

_FEWEST_PIXELS = 32
_FREE_SIDE = 6
"""What a free side of an image counts as. One alone may be time, with a few steps in each run."""
_THIN = 64
_MOST_DEPTH = 1024
_COSTLY_EPILOGUE = 7
_MOST_INSTRUCTIONS = 40
"""The epilogue is compiled once for each register of a tile."""
_MOST_BLOCK_ROWS = 384
_BLOCKS_PER_CORE = 4
_PREFETCH_BYTES = 4096


def _instructions(value: Scalar) -> int:
    return sum(own_cost(x) for x in reachable([value]) if x.operands)


def is_plain(value: Scalar) -> bool:
    """Whether an epilogue is short, and works in 32-bit lanes or narrower ones."""
    nodes = reachable([value])
    is_narrow = all(x.dtype.compute.itemsize <= 4 for x in nodes)
    can_fail = any(isinstance(x, Apply) and x.op == "check" for x in nodes)
    return is_narrow and not can_fail and _instructions(value) <= _MOST_INSTRUCTIONS


def _is_float_convolution(step: MatMulStep) -> bool:
    """One of a single group, with constant weights."""
    product = step.product
    types = {product.dtype, *(x.dtype for x in product.inputs)}
    is_convolution = type(product) is MatMul and product.depth_rank > 1 and not step.batch
    return is_convolution and types == {DType.float32} and not isinstance(step.b, Load)


def fits_registers(step: MatMulStep, target: Target) -> bool:
    """Whether `product_tiles` can run this step, and no kernel has a cheaper way to multiply."""
    product, epilogue, store = step.product, step.epilogue, step.epilogue.store
    if not _is_float_convolution(step):
        return False
    pixels = math.prod(n if isinstance(n, int) else _FREE_SIDE for n in product.shape[2:-1])
    if pixels < _FEWEST_PIXELS or not epilogue.rows or not is_plain(store.value):
        return False
    tiles = {x.position for x in reachable([store.value]) if isinstance(x, Tile)}
    starts, length = segments_of(step)
    return (
        epilogue.columns.step(store.position) == 1
        and all(epilogue.columns.step(x) in (0, 1) for x in set(positions(store.value)) - tiles)
        and 0 < cast(int, count(step.depth)) <= _MOST_DEPTH
        # No tile spans two runs of rows.
        and (len(epilogue.rows) == 1 or dim.typical(epilogue.rows[-1].size) >= _FEWEST_PIXELS)
        and not runs_in_int16(step, target, len(starts), length)
        and not takes_inner_product(step, target)
    )


def is_thin(step: MatMulStep, target: Target) -> bool:
    """Whether that pays. The general kernel is better at hiding the wait for large operands."""
    if not _is_float_convolution(step):
        return False
    columns, length = cast(tuple[int, int], (step.product.shape[-1], segments_of(step)[1]))
    is_costly = _instructions(step.epilogue.store.value) >= _COSTLY_EPILOGUE
    pays = min(length, columns) < _THIN or (is_costly and columns <= widest_block(step, target))
    return pays and fits_registers(step, target)


def thin_tile(step: MatMulStep, target: Target) -> Target:
    return fitting_tile(target, DType.float32, step.product.shape[-1], DType.float32)


def widest_block(step: MatMulStep, target: Target) -> int:
    """How many columns have weights that stay in the cache together."""
    return 3 * target.panel_bytes // 2 // (4 * cast(int, count(step.depth)))


def split_bias(step: MatMulStep) -> tuple[Load | None, Scalar]:
    """The bias, from which the sums can start, and the epilogue without its addition."""
    value, columns = step.epilogue.store.value, step.epilogue.columns
    readers = [x for x in reachable([value]) if any(isinstance(y, Tile) for y in x.operands)]
    match readers:
        case [Apply(op="add", operands=(Tile() as sums, Load(operands=()) as bias)) as addition]:
            if bias.axes == set(columns.axes):
                return bias, replaced(value, lambda node, _: sums if node is addition else None)
    return None, value


def tiles_call(
    writer: SumsWriter, step: MatMulStep, bias: Load | None, rows: str, target: Target
) -> str:
    """The text that multiplies `rows`, which spells their offsets and their count."""
    assert not isinstance(step.b, Load)
    width, (starts, length) = target.tile_columns(DType.float32), segments_of(step)
    panels = weight_address(step.b(Panels(width)), DType.float32)
    runs = writer.number("segments", starts) if starts != (0,) else None
    unroll = next(n for n in (4, 3, 2, 1) if length % n == 0)
    sizes = writer.number("segment_count", len(starts)), writer.number("depth", length)
    depth = f"Depth({runs}, {', '.join(sizes)}, {unroll=})"
    start = bias and writer.address(bias.buffer, bias.position.offset)
    a, b = writer.address(step.a.buffer, step.a.position.offset), writer.address(panels.buffer)
    columns, lanes = cast(int, step.product.shape[-1]), target.lanes(DType.float32)
    multiple = next(n for n in (width, lanes, 1) if columns % n == 0)
    shape = f"vectors={target.tile_vectors}, {multiple=}"
    return f"product_tiles({a}, {rows}, {depth}, {b}, {start}, first, last, {shape})"


def thin_launch(step: MatMulStep, target: Target) -> Launch:
    target, epilogue, store = thin_tile(step, target), step.epilogue, step.epilogue.store
    rows, columns = count(step.rows), cast(int, step.product.shape[-1])
    width, unit = target.tile_columns(DType.float32), target.tile_rows
    block_columns = cast(int, even_share(columns, widest_block(step, target), width))
    column_blocks = math.ceil(columns / block_columns)
    parts = math.ceil(_BLOCKS_PER_CORE / column_blocks) * target.cores
    tallest = dim.clamp(dim.ceil_divide(rows, parts), 4 * unit, _MOST_BLOCK_ROWS)
    block_rows = even_share(rows, tallest, unit)

    *outer, row = epilogue.rows
    bias, value = split_bias(step)
    nest = make_nest(value, store.position, (), outer, [row, epilogue.columns], epilogue.columns, 0)
    writer = SumsWriter(nest, target, store.buffer)
    sizes = {"rows": rows, "height": block_rows, "columns": columns, "width": block_columns}
    blocks = ", ".join(writer.number(*item) for item in sizes.items())
    table = writer.number("a_rows", walk_table(step.rows, step.a.position))
    counters = ", ".join([*map(writer.counter, outer), "top, bottom, passed"])
    loop_sizes = ", ".join(map(writer.size, epilogue.rows))
    writer.statements(nest.top.statements, nest.top)
    with writer.indented(f"for begin, end, first, last in result_blocks(start, stop, {blocks}):"):
        writer.line(f"offsets = row_offsets({table}, begin, end, {_MOST_BLOCK_ROWS})")
        with writer.indented(f"for {counters} in runs(begin, end, {loop_sizes}):"):
            writer.statements(nest.item.statements, nest.item)
            with writer.sums_from(
                tiles_call(writer, step, bias, "offsets + passed, bottom - top", target)
            ):
                writer.line(f"{writer.counter(row)} += top")
                result = writer.narrow(writer.epilogue(), store.buffer.dtype)
                ahead = writer.ahead(row, max(_PREFETCH_BYTES // (4 * block_columns), unit))
                writer.line(f"places = in_registers({writer.result_place})")
                writer.line(f"prefetch(places + {ahead})")
                writer.line(f"store(places, {result}, {writer.span(nest.inner[-1])})")
    closure = writer.closure("thin", {"start": None, "stop": None})
    steps = count(step.depth) + writer.instructions
    cycles = block_rows * block_columns * steps // (2 * target.lanes(DType.float32))
    items = dim.ceil_divide(rows, block_rows) * column_blocks
    return Launch(closure, items, cycles, (), origins(store.value), step.a.buffer)
