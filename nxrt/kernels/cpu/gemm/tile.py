"""The register-tiled GEMM microkernel that matmul, convolution, attention and RNNs share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.dot import Dot, scale_behind
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, prefetch, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when, where
from nxrt.target import Target

_LINE_BYTES = 64


@lanewise
def offset_at(table: Pointer, position: Value) -> Value:
    """Where a row-major position lies. The table holds a count, then (size, stride) pairs."""
    rest, offset = Variable(position), Variable(position.constant(0))
    count = load(table)
    with loop(1, count) as axis:
        rest.value, index = quotient_and_remainder(rest.value, load(table + (2 * axis - 1)))
        offset.value += index * load(table + 2 * axis)
    with when(count > 0):
        offset.value += rest.value * load(table + 2 * count)
    return offset.value


@lanewise
def ceil_divide(a: Value, b: Value) -> Value:
    return quotient_and_remainder(a + b - 1, b)[0]


@dataclass(frozen=True)
class _Depth:
    """What is summed over: `count` runs of `length` elements, each `step` apart in `a`."""

    starts: Pointer
    count: Value
    length: Value
    step: Value


def _tile(
    dot: Dot,
    sums: list[Pointer],
    accumulate: Value,
    rows: list[Pointer],
    may_reorder: Value,
    depth: _Depth,
    panel: Pointer,
    fetch_ahead: Callable[[], None],
) -> None:
    """`sums (+)= rows @ panel`, with every sum in a register for the whole depth."""
    dtype, vectors, group = sums[0].dtype, dot.target.tile_vectors, dot.group
    span = Span(dot.target.lanes(dtype))
    width = span.count * vectors
    places = [row + span.count * j for row in sums for j in range(vectors)]
    is_scaled = dot.a is DType.int16 and dtype.is_float
    zero = depth.length.constant(0, DType.int32 if is_scaled else dtype).spread(span.count)
    # Few rows leave too few independent sums to fill the FMA pipes: take turns between copies.
    copies = 2 if len(places) < 8 else 1
    totals = [[Variable(zero) for _ in places] for _ in range(copies)]

    def step(offset: Variable, weights: Pointer, k: Value, copy: int) -> None:
        line = weights + k * width
        columns = [dot.columns(line + span.count * group * j, span.count) for j in range(vectors)]
        fetch_ahead()
        for i, row in enumerate(rows):
            dot.accumulate_row(totals[copy], i, dot.factor(row + offset.value), columns)
        offset.value += depth.step * group

    # A large tile needs little unrolling, and with more LLVM hoists its loads until they spill.
    unroll = 2 if len(places) > 12 else 4
    unrolled = depth.length & -(unroll * group)
    if copies > 1:
        unrolled = where(may_reorder, unrolled, 0)
    with loop(0, depth.count) as segment:
        offset = Variable(load(depth.starts + segment))
        weights = panel + segment * depth.length * width
        with loop(0, unrolled, unroll * group) as k:
            for turn in range(unroll):
                step(offset, weights, k + turn * group, turn % copies)
        with loop(unrolled, depth.length, group) as k:
            step(offset, weights, k, 0)
    if is_scaled:
        totals = [_scaled(totals, rows, panel, depth.length, span)]
    # Earlier blocks of the depth come in last: beside a large sum, small terms would be lost.
    with when(accumulate):
        for total, place in zip(totals[0], places, strict=True):
            total.value += load(place, span)
    for place, *parts in zip(places, *totals, strict=True):
        store(place, sum((part.value for part in parts[1:]), parts[0].value), span)


def _scaled(
    totals: list[list[Variable]], rows: list[Pointer], panel: Pointer, depth: Value, span: Span
) -> list[Variable]:
    """Integer sums as floats. The two scales are applied in turn: their product might vanish."""
    vectors = len(totals[0]) // len(rows)
    scales, results = scale_behind(panel, depth * (vectors * span.count)), []
    for i, (first, *others) in enumerate(zip(*totals, strict=True)):
        total = sum((part.value for part in others), first.value).to(DType.float32)
        total *= load(scales + i % vectors * span.count, span)
        results.append(Variable(total * load(scale_behind(rows[i // vectors], depth))))
    return results


def _pacer(upcoming: Pointer, step_bytes: int, tiles: Value) -> Callable[[], None]:
    """Spreads the prefetches of the next panel evenly over the steps of all the tiles."""
    lines = -(-step_bytes // _LINE_BYTES)
    pace = ceil_divide(tiles.constant(step_bytes // lines), tiles)
    position = Variable(tiles.constant(0))

    def fetch() -> None:
        for _ in range(lines):
            prefetch(upcoming.reinterpreted(DType.uint8) + position.value)
            position.value += pace

    return fetch


def _fetch_rows(matrix: Pointer, stride: Value, first: Value, count: Value, size: int) -> None:
    with when(stride != 0), loop(first, first + count) as row:
        for offset in range(0, size, _LINE_BYTES):
            prefetch(matrix + row * stride + offset)


def tiles_of(
    row_count: Value, most: int, before: Callable[[Value, Value], None] = lambda first, count: None
) -> Iterator[list[Value]]:
    """Emits a loop over tiles of rows. The caller's loop body is traced once for each height."""
    tiles = ceil_divide(row_count, row_count.constant(most))
    # Tiles differ by at most one row, so that no tile is left with too few to be efficient.
    height, taller = quotient_and_remainder(row_count, tiles)
    first = Variable(tiles.constant(0))
    with loop(0, tiles) as tile:
        count = height + (tile < taller).to(DType.int64)
        before(first.value, count)
        for size in range(1, most + 1):
            with when(count == size):
                yield [first.value + i for i in range(size)]
        first.value += count


def panel_product(
    target: Target, prefetching: bool, operands: tuple[DType, DType] | None = None
) -> Callable[..., None]:
    """Builds the function that multiplies any number of rows by one panel.

    `operands` are the types of `a` and the panel, where they are not those of the sums.
    """

    @lanewise
    def multiply(
        sums: Pointer,
        sums_stride: Value,
        accumulate: Value,
        a: Pointer,
        row_offsets: Pointer,
        row_count: Value,
        may_reorder: Value,
        a_step: Value,
        segments: Pointer,
        segment_count: Value,
        length: Value,
        panel: Pointer,
        next_panel: Pointer,
        *streams: tuple[Pointer, Value],
    ) -> None:
        """Row `i` is `a[row_offsets[i] + segments[s] + k * a_step]` for each segment and each `k`.

        While it works, `next_panel` is fetched at an even pace, so that it is never waited for.
        So are `streams`, the byte matrices that the epilogue will touch, each with its row stride.

        With `may_reorder`, a short tile sums in a faster order. Rows that are divided among the
        cores must do without, or their sums would depend on the number of cores.
        """
        dot = Dot(target, *(operands or (sums.dtype, sums.dtype)))
        depth = _Depth(segments, segment_count, length, a_step)
        width = target.tile_columns(sums.dtype)
        tiles = ceil_divide(row_count, row_count.constant(target.tile_rows))
        step_bytes = width * dot.group * next_panel.dtype.itemsize
        fetch_ahead = _pacer(next_panel, step_bytes, tiles) if prefetching else lambda: None

        def fetch_streams(first: Value, count: Value) -> None:
            for matrix, stride in streams:
                _fetch_rows(matrix, stride, first, count, width * sums.dtype.itemsize)

        for rows in tiles_of(row_count, target.tile_rows, fetch_streams):
            starts = [a + load(row_offsets + row) for row in rows]
            places = [sums + row * sums_stride for row in rows]
            _tile(dot, places, accumulate, starts, may_reorder, depth, panel, fetch_ahead)

    return multiply
