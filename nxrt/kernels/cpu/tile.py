"""The register-tiled microkernel that matmul, convolution and attention all run on."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.arithmetic import multiply_add, quotient_and_remainder
from nxrt.kernels.lanewise import lanewise
from nxrt.kernels.memory import load, prefetch, store
from nxrt.kernels.values import Pointer, Span, Value, Variable, loop, when
from nxrt.target import Target

_LINE_BYTES = 64
_UNROLL = 4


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


def _tile(
    target: Target,
    sums: Pointer,
    sums_stride: Value,
    accumulate: Value,
    rows: list[Pointer],
    a_step: Value,
    segments: Pointer,
    segment_count: Value,
    depth: Value,
    panel: Pointer,
    upcoming: tuple[Variable, Pointer, Value] | None,
) -> None:
    """`sums (+)= rows @ panel`, with every sum in a register for the whole depth."""
    span, vectors = Span(target.lanes(sums.dtype)), target.tile_vectors
    width = span.count * vectors
    places = [
        sums + sums_stride * i + span.count * j for i in range(len(rows)) for j in range(vectors)
    ]
    zero = depth.constant(0, sums.dtype).spread(span.count)
    # Few rows leave too few independent sums to fill the FMA pipes: take turns between copies.
    copies = 2 if len(places) < 8 else 1
    totals = [[Variable(zero) for _ in places] for _ in range(copies)]
    with when(accumulate):
        for total, place in zip(totals[0], places, strict=True):
            total.value = load(place, span)

    def step(start: Value, weights: Pointer, copy: int) -> None:
        columns = [load(weights + span.count * j, span) for j in range(vectors)]
        if upcoming is not None:
            position, base, stride = upcoming
            for _ in range(max(width * sums.dtype.itemsize // _LINE_BYTES, 1)):
                prefetch(base + position.value)
                position.value += stride
        for i, row in enumerate(rows):
            factor = load(row + start)
            for total, column in zip(totals[copy][i * vectors :], columns, strict=False):
                total.value = multiply_add(factor, column, total.value)

    unrolled = depth & -_UNROLL
    with loop(0, segment_count) as segment:
        start, weights = load(segments + segment), panel + segment * depth * width
        with loop(0, unrolled, _UNROLL) as k:
            for turn in range(_UNROLL):
                step(start + (k + turn) * a_step, weights + (k + turn) * width, turn % copies)
        with loop(unrolled, depth) as k:
            step(start + k * a_step, weights + k * width, 0)
    for place, *parts in zip(places, *totals, strict=True):
        store(place, sum((part.value for part in parts[1:]), parts[0].value), span)


def panel_product(target: Target, prefetching: bool) -> Callable[..., None]:
    """Builds the function that multiplies any number of rows by one panel."""

    @lanewise
    def multiply(
        sums: Pointer,
        sums_stride: Value,
        accumulate: Value,
        a: Pointer,
        row_offsets: Pointer,
        row_count: Value,
        a_step: Value,
        segments: Pointer,
        segment_count: Value,
        depth: Value,
        panel: Pointer,
        next_panel: Pointer,
    ) -> None:
        """Row `i` is `a[row_offsets[i] + segments[s] + k * a_step]` for each segment and each `k`.

        While it works, `next_panel` is fetched at an even pace, so that it is never waited for.
        """
        tiles = ceil_divide(row_count, row_count.constant(target.tile_rows))
        # Tiles differ by at most one row, so that no tile is left with too few to be efficient.
        height, taller = quotient_and_remainder(row_count, tiles)
        per_prefetch = min(_LINE_BYTES, target.tile_vectors * target.vector_bytes)
        pace = ceil_divide(tiles.constant(per_prefetch), tiles)
        as_bytes = next_panel.reinterpreted(DType.uint8)
        upcoming = (Variable(tiles.constant(0)), as_bytes, pace) if prefetching else None
        first = Variable(tiles.constant(0))
        with loop(0, tiles) as tile:
            count = height + (tile < taller).to(DType.int64)
            for rows in range(1, target.tile_rows + 1):
                with when(count == rows):
                    starts = [a + load(row_offsets + first.value + i) for i in range(rows)]
                    place = sums + first.value * sums_stride
                    shape = segments, segment_count, depth
                    _tile(
                        target,
                        place,
                        sums_stride,
                        accumulate,
                        starts,
                        a_step,
                        *shape,
                        panel,
                        upcoming,
                    )
            first.value += count

    return multiply
