"""The launch of a chain: its blocks, and the two generated kernels that work on its ring."""

from __future__ import annotations

import math
from typing import cast

from nxrt.compiler.cpu.gemm.blocking import even_share
from nxrt.compiler.cpu.gemm.operands import address_of, walk_table
from nxrt.compiler.cpu.gemm.thin import split_bias, thin_tile, tiles_call, widest_block
from nxrt.compiler.cpu.loops.launches import origins
from nxrt.compiler.cpu.loops.sums import SumsWriter
from nxrt.compiler.fusion.indexing import Affine, Axis, count, merge_axes
from nxrt.compiler.fusion.nest import make_nest, positions
from nxrt.compiler.fusion.steps import ChainStep, MatMulStep
from nxrt.compiler.launch import Address, Closure, Launch, bind, launch_of
from nxrt.dtypes import DType
from nxrt.kernels.specs.depthwise import LINE, Depthwise
from nxrt.program import Parameter
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.target import Target

_RING_LINES = 2048
"""The size to aim for, which leaves the L2 cache room for the operands."""
_BAND_PIXELS = 192
"""With fewer, a product would waste much of its last tile."""
_MOST_RING_COLUMNS = 192
_MOST_BAND = 32

_RING: dict[str, Parameter] = {"ring": DType.float32, "plane": None, "first": None, "last": None}
_FILL = _RING | {"sources": DType.int64, "places": DType.int64, "count": None}
_CONVOLVE = _RING | {"taps": DType.float32, "rows": DType.int64}
_CONVOLVE |= dict.fromkeys(["image", "top", "bottom", "left", "right"])


_COPY = """\
def copy_into_ring(ring, plane, first, last, sources, places, count, x, ahead):
    for i in counting(0, count):
        source, place = x + load(sources + i), ring + load(places + i)
        for channel, span in vectors(first, last, lanes={lanes}):
            prefetch(source + channel + ahead)
            store_in_ring(place, plane, channel - first, load(source + channel, span))
"""
_PIXELS_AHEAD = 24


def _copy(step: ChainStep) -> tuple[Closure, Shape]:
    """The kernel, and the walk table of the image's pixels."""
    axes = Axis(step.down.length), Axis(step.across.length)
    strides = zip(axes, (step.down.step, step.across.step), strict=True)
    pixels = walk_table([*step.batch, *axes], Affine((*step.image.position.terms, *strides)))
    arguments = Address(step.image.buffer, step.origin), _PIXELS_AHEAD * step.across.step
    source = _COPY.format(lanes=LINE)
    return bind("copy_into_ring", arguments, direct=(*_FILL.values(),), source=source), pixels


def _product(step: MatMulStep, target: Target) -> Closure:
    row, column = step.epilogue.rows[0], step.epilogue.columns
    bias, value = split_bias(step)
    nest = make_nest(value, Affine(), (), (), [row, column], column, 0)
    writer = SumsWriter(nest, target, None)
    writer.statements(nest.top.statements, nest.top)
    with writer.sums_from(tiles_call(writer, step, bias, "sources, count", target)):
        pixel, channel = f"ring + load(places + {writer.counter(row)})", writer.counter(column)
        writer.line(f"store_in_ring({pixel}, plane, {channel} - first, {writer.epilogue()})")
    return writer.closure("multiply_into_ring", _FILL)


def _turns(columns: Dim) -> int:
    """How many neighbouring outputs share their loads. The last of them may be computed twice."""
    return min(7, 8, key=lambda n: -columns % n) if isinstance(columns, int) else 8


def _convolve(step: ChainStep, band: Dim, target: Target) -> Closure:
    store, down, across = step.store, step.down.window, step.across.window
    batch = merge_axes(step.batch, [store.position, *positions(step.epilogue)])
    loops = [step.down.loop, step.across.loop, step.channels]
    nest = make_nest(step.epilogue, store.position, batch, (), loops, step.channels, 0, loops[1])
    writer = SumsWriter(nest, target, store.buffer)
    if batch:
        counters, sizes = (", ".join(map(name, batch)) for name in (writer.counter, writer.size))
        writer.line(f"[{counters}] = unravel(image, {sizes})")
    writer.statements(nest.top.statements, nest.top)
    lanes = target.lanes(DType.float32)
    numbers = {"height": down.size, "row_stride": down.stride, "row_dilation": down.dilation}
    arguments = (
        "ring, plane, taps, rows, (top, bottom, left, right, first, last)",
        f"down=({', '.join(writer.number(*item) for item in numbers.items())})",
        f"across={across.size, across.stride, across.dilation}",
        f"turns={_turns(across.count)}, multiple={1 if step.channels.size % lanes else lanes}",
    )
    with writer.sums_from(f"window_sums({', '.join(arguments)})"):
        writer.epilogue()
        writer.line(f"prefetch({writer.result_place} + {writer.ahead(step.down.loop, band)})")
        writer.store_result(nest.inner[-1])
    return writer.closure("slide_over_ring", _CONVOLVE)


def _block_height(step: ChainStep, others: Dim, cores: int) -> Dim:
    """Cuts the rows only as far as the cores need it: each block computes its margin again."""
    window = step.down.window

    def duration(height: Dim) -> Dim:
        turns = dim.ceil_divide(others * dim.ceil_divide(window.count, height), cores)
        return turns * ((height - 1) * window.stride + window.reach)

    parts = dim.ceil_divide(cores, dim.maximum(others, 1)), cores
    few, many = (dim.maximum(dim.ceil_divide(window.count, n), 1) for n in parts)
    return dim.select(dim.less(duration(many), duration(few)), many, few)


def chain_launch(step: ChainStep, target: Target) -> Launch:
    down, across, product = step.down.window, step.across.window, step.product
    channels, batch = cast(int, step.channels.size), count(step.batch)
    taps, unit, widest = down.size * across.size, LINE, Depthwise.most_channels
    values, depth = [step.store.value], cast(Dim, 2)
    if product is None:
        fill, pixels = _copy(step)
    else:
        tile, pixels = thin_tile(product, target), walk_table(product.rows, product.a.position)
        fill, depth = _product(product, tile), count(product.depth)
        unit = math.lcm(LINE, tile.tile_columns(DType.float32))
        widest = min(widest, widest_block(product, target))
        values.insert(0, product.epilogue.store.value)

    # The ring must hold the rows of one window for `unit` channels, whatever the image's size.
    room = min(Depthwise.ring_lines * LINE // (unit * down.reach), _MOST_RING_COLUMNS)
    most = (room - across.reach) // across.stride + 1
    block_width = dim.minimum(even_share(across.count, most, 1), dim.maximum(across.count, 1))
    columns = (block_width - 1) * across.stride + across.reach
    wanted = dim.clamp(_BAND_PIXELS // (columns * down.stride), 1, _MOST_BAND)
    per_channel = ((wanted - 1) * down.stride + down.reach) * columns
    block_channels = even_share(
        channels, dim.minimum(_RING_LINES * LINE // per_channel, widest), unit
    )
    others = batch * dim.ceil_divide(across.count, block_width)
    others *= dim.ceil_divide(channels, block_channels)
    block_height = _block_height(step, others, target.cores)
    ring_rows = Depthwise.ring_lines * LINE // (block_channels * columns)
    fitting = (ring_rows - down.reach) // down.stride
    band = even_share(block_height, dim.minimum(wanted * 3 // 2, fitting + 1), 1)

    spec = Depthwise(
        fill=fill, convolve=_convolve(step, band, target), pixels=pixels,
        weights=address_of(step.weights), channels=channels, taps=taps, batch=batch,
        height=step.down.length, width=step.across.length, out_height=down.count,
        out_width=across.count, reach_down=down.reach, reach_across=across.reach,
        stride_down=down.stride, stride_across=across.stride, pad_top=down.before,
        pad_left=across.before, block_height=block_height, block_width=block_width,
        block_channels=block_channels, band=band,
        steps=depth * down.stride * across.stride + taps,
    )  # fmt: skip
    return launch_of(spec, target, nodes=origins(*values))
