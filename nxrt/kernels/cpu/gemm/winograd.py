"""3 x 3 convolution by Winograd's minimal filtering, F(2 x 2, 3 x 3) or F(4 x 4, 3 x 3).

In each item, a block of tiles and of filters:

    for each tile:   inputs[tile] = B' @ pixels @ B                     # `_spread`
    for each point:  sums[:, point] = inputs[:, point] @ (G @ w @ G')   # `_multiply`, a GEMM
    for each tile:   finish(A' @ sums[tile] @ A)                        # `_collect`

The size of the tile is an argument, so that each run can choose it. Large tiles can do without
weights that were transformed beforehand: each item then transforms its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.gemm.winograd_guard import Screen, mend
from nxrt.kernels.cpu.gemm.winograd_memory import LINE, RING, Memory, either
from nxrt.kernels.cpu.gemm.winograd_transforms import backward, evaluate, forward
from nxrt.kernels.dsl.arithmetic import minimum, multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.iteration import stretches, unravel
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, prefetch, store
from nxrt.kernels.dsl.native import address_of, pointer_to
from nxrt.kernels.dsl.scratch import release, scratch
from nxrt.kernels.dsl.values import Pointer, Value, Variable, any_lane, loop, when, where
from nxrt.kernels.specs.gemm import Winograd
from nxrt.target import WINOGRAD_POINTS, Target


def _each_size(args: Winograd) -> Iterator[int]:
    """Traces the caller's loop body for each size of tile, under a test for that size."""
    for outputs in WINOGRAD_POINTS:
        with when(args.outputs == outputs):
            yield outputs


def _spread_run(
    m: Memory, outputs: int, image: Value, top: Value, start: Value, stop: Value, passed: Value
) -> None:
    """Transforms each column of pixels once, and then each tile from its columns."""
    args, span, points, side = m.args, m.span, WINOGRAD_POINTS[outputs], outputs + 2
    screen, x = Screen(outputs, args.gains, span, RING), Variable(start * outputs)
    rows = [(m.has_row(top + i), m.address(image, top + i, x.value)) for i in range(side)]
    heads = [Variable(address_of(either(is_there, row, m.zeros))) for is_there, row in rows]
    steps = [where(is_there, 4 * args.pixel_stride, 0) for is_there, _ in rows]

    def in_ring(column: Value) -> Pointer:
        return m.ring + (column & RING - 1) * m.inputs_stride

    with loop(start, stop) as across:
        tile, left = passed + across - start, across * outputs
        with loop(x.value, left + side) as column:
            is_there, out = m.has_column(column), in_ring(column)
            sources = [either(is_there, pointer_to(y.value, DType.float32), m.zeros) for y in heads]
            with screen.measuring(column) as include, loop(0, args.channels, span.count) as k:
                # The last vector overlaps the one before, so that none is partial.
                channel = minimum(k, args.channels - span.count)
                pixels = [load(source + channel, span) for source in sources]
                include(pixels, channel)
                for i, value in enumerate(forward(pixels, points)):
                    store(out + channel + i * args.channels, value, span)
            for head, step in zip(heads, steps, strict=True):
                head.value += step
        x.value = left + side
        columns, out = [in_ring(left + j) for j in range(side)], m.inputs + tile * m.inputs_stride
        with loop(0, side * args.channels, span.count) as k:
            for j, value in enumerate(forward([load(y + k, span) for y in columns], points)):
                store(out + k + j * m.inputs_plane, value, span)
        uneven = screen.is_uneven(left, args.out_height - top, args.out_width - left)
        store(m.uneven + tile, uneven.to(DType.int64))


def _spread(m: Memory, first: Value, count: Value) -> None:
    """The input transform. Notes the tiles where some window may be far smaller than the rest."""
    for run in m.runs(first, count):
        for outputs in _each_size(m.args):
            _spread_run(m, outputs, *run)


def _transform_weights(m: Memory, weights: Pointer, j: Value, depth: Value) -> None:
    """Fills `m.panels` with the points `(:, j)` of a large tile, for `depth` channels."""
    span, width = m.span, m.width
    factors = [load(m.factors + (3 * j + x)).spread(span.count) for x in range(3)]
    with loop(0, depth * width, width) as line, loop(0, j.constant(width), span.count) as k:
        taps = [load(weights + (line * 9 + k) + tap * width, span) for tap in range(9)]
        rows = [
            multiply_add(a, factors[0], multiply_add(b, factors[1], c * factors[2]))
            for a, b, c in (taps[:3], taps[3:6], taps[6:])
        ]
        for i, value in enumerate(evaluate(rows, Winograd.factors(4))):
            store(m.panels + (line + k) + i * m.panel_size, value, span)


def _multiply(m: Memory, first: Value, count: Value, left: Value, right: Value) -> None:
    """Meanwhile it prefetches the next weights, and the places of the results."""
    args, side, width, one = m.args, m.side, m.width, count.constant(1)
    channels, is_stored = args.channels, args.is_transformed != 0
    matrix = ceil_divide(args.columns, one * width) * width * channels
    stride, block = _padded(m, right - left), where(is_stored, channels, m.depth)
    product = panel_product(m.target, prefetching=True)

    grid = [ceil_divide(n, args.outputs) for n in (args.out_height, args.out_width)]
    image, y, x = unravel(first, one, *grid)
    corner = ((image * args.out_height + y * args.outputs) * args.out_width) + x * args.outputs
    out = args.out + offset_at(args.out_rows, corner)
    out_step = offset_at(args.out_rows, one)
    out_row = offset_at(args.out_rows, args.out_width)

    def stored(i: Value, j: Value, column: Value) -> Pointer:
        return args.transformed + ((i * side + j) * matrix + column * channels)

    with loop(0, channels, block) as k, loop(left, right, width) as column:
        depth, is_last = minimum(block, channels - k), column + width >= right
        following = where(is_last, left, column + width)
        taps = args.weights + 9 * (column * channels + k * width)
        next_taps = args.weights + 9 * (following * channels + where(is_last, k + block, k) * width)
        with loop(0, side) as j:
            with when(~is_stored):
                _transform_weights(m, taps, j, depth)
            with loop(0, side) as i:
                own, ends = m.panels + i * m.panel_size, i == side - 1
                is_done = ends & (j == side - 1)
                after = stored(
                    where(ends, 0, i + 1), where(is_done, 0, j + ends.to(DType.int64)),
                    where(is_done, following, column),
                )  # fmt: skip
                with when(~is_stored):
                    share = m.depth * width // 4
                    with loop(0, one * share, LINE) as line:
                        prefetch(next_taps + ((j * side + i) * share + line))
                is_output = (i < args.outputs) & (j < args.outputs) & (k + block >= channels)
                product(
                    m.sums + (j * m.sums_plane + i * stride + column - left), m.sums_stride, k > 0,
                    m.inputs + (j * m.inputs_plane + i * channels + k), m.offsets, count, one < 0,
                    one, m.offsets, one, depth,
                    either(is_stored, stored(i, j, column), own), either(is_stored, after, own),
                    (
                        out + (i * out_row + j * out_step + column * args.out_itemsize),
                        where(is_output, out_step * args.outputs, 0),
                    ),
                )  # fmt: skip


def _padded(m: Memory, columns: Value) -> Value:
    return (columns + m.width - 1) // m.width * m.width


def _collect_tile(m: Memory, outputs: int, out: Pointer, tile: Value, stride: Value) -> Value:
    """The output transform. Gives whether some result is not finite."""
    span, points, side = m.span, WINOGRAD_POINTS[outputs], outputs + 2
    sums = m.sums + tile * m.sums_stride
    with loop(0, side * stride, span.count) as k:
        row = [load(sums + j * m.sums_plane + k, span) for j in range(side)]
        for place, value in enumerate(backward(row, points)):
            store(m.half + place * m.sums_stride + k, value, span)
    probe = Variable(tile.constant(0, DType.float32).spread(span.count))
    with loop(0, tile.constant(outputs)) as x, loop(0, stride, span.count) as k:
        half = m.half + (x * m.sums_stride + k)
        values = backward([load(half + i * stride, span) for i in range(side)], points)
        for y, value in enumerate(values):
            store(out + (y * m.out_stride + x * stride + k), value, span)
        # Between them, the first and the last row read the sums of every point.
        probe.value += (values[0] + values[-1]) * 0
    return any_lane(probe.value != probe.value)


def _collect(
    m: Memory, first: Value, count: Value, left: Value, right: Value, error: Variable
) -> None:
    args, size, stride = m.args, m.args.outputs, _padded(m, right - left)
    for image, top, start, stop, passed in m.runs(first, count):
        for begin, end in stretches(start, stop, m.together):
            with loop(begin, end) as across:
                tile, out = passed + across - start, m.out + (across - begin) * size * stride
                overflowed = Variable(tile < 0)
                for outputs in _each_size(args):
                    overflowed.value = _collect_tile(m, outputs, out, tile, stride)
                with when(overflowed.value | (load(m.uneven + tile) != 0), likely=False):
                    mend(m, out, (image, top, across * size), left, stride, overflowed.value)
            with loop(0, minimum(args.out_height - top, size)) as y, when(error.value == 0):
                row = (image * args.out_height + top + y) * args.out_width
                error.value = call_closure(
                    args.finish, m.out + y * m.out_stride, stride, y.constant(0),
                    row + begin * size, row + minimum(end * size, args.out_width), left, right,
                )  # fmt: skip


def winograd(spec: Winograd, target: Target) -> Callable[..., int]:
    @lanewise
    def run(start: Value, stop: Value, args: Winograd, result: Pointer) -> None:
        m = Memory(args, target.with_tile(spec.vectors))
        error = Variable(where(m.handle == 0, start.constant(spec.out_of_memory), 0))
        with when(m.handle != 0):
            m.fill()
            with loop(start, stop) as item:
                column_blocks = ceil_divide(args.columns, args.block_columns)
                tile_block, column_block = quotient_and_remainder(item, column_blocks)
                first, left = tile_block * args.block_rows, column_block * args.block_columns
                count = minimum(args.block_rows, args.rows - first)
                right = minimum(left + args.block_columns, args.columns)
                with when((item == start) | (column_block == 0)):
                    _spread(m, first, count)
                _multiply(m, first, count, left, right)
                _collect(m, first, count, left, right, error)
            release(m.handle)
        store(result, error.value)

    def kernel(start: int, stop: int, args: Winograd) -> int:
        result = scratch(args.finish, 1)
        run(start, stop, args, result)
        return result[0]

    return kernel
