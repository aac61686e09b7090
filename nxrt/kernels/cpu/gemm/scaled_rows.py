"""Packs the left operand of Winograd's inner product, scaled to the size of the weights."""

from __future__ import annotations

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import across_add, multiply_add, sqrt
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, prefetch, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when, where
from nxrt.kernels.specs.inner_product import InnerProduct

ROWS, CHUNK = InnerProduct.tile_rows, InnerProduct.chunk
HEADER = 16
"""A tile starts with each row's sum of pairs, then the inverse of each row's scale."""
_LEAST_SQUARES, _MOST_SQUARES = 1e-24, 1e24
_MOST_SPIKY = 0.3
"""Of `sum(x^2) / sum(|x|)^2`, which is `1 / n` where `n` equal elements outweigh all others."""
_EXPONENT_BITS = 0x7F800000


def tile_size(chunks: Value) -> Value:
    return HEADER + chunks * (ROWS * CHUNK)


def _totals(parts: list[Variable]) -> Value:
    """The sums of four vectors, in four lanes."""

    def pairwise(x: Value, y: Value) -> Value:
        return x.shuffle([0, 2, 8, 10, 4, 6, 12, 14], y) + x.shuffle([1, 3, 9, 11, 5, 7, 13, 15], y)

    a, b, c, d = (part.value for part in parts)
    halves = pairwise(pairwise(a, b), pairwise(c, d))
    return halves.shuffle(range(4)) + halves.shuffle(range(4, 8))


@lanewise
def scale_rows(
    tiles: Pointer, direct: Pointer, a: Pointer, row_offsets: Pointer, rows: Value,
    chunk_offsets: Pointer, chunks: Value, weight_squares: Value,
) -> Value:  # fmt: skip
    """Writes tiles of `[chunks, ROWS, CHUNK]`. It reads two tiles' `row_offsets` past the last.

    A row that no scale suits becomes zeros, and is listed in `direct`. Gives how many there are.
    """
    span, zeros = Span(CHUNK), rows.constant(0, a.dtype).spread(CHUNK)
    found = Variable(rows.constant(0))
    # Twice as much, since the scale is rounded down to a power of two.
    wanted = weight_squares * (2 * CHUNK * chunks).to(a.dtype)
    with loop(0, rows, ROWS) as first:
        header = tiles + first // ROWS * tile_size(chunks)
        starts = [a + load(row_offsets + (first + i)) for i in range(2 * ROWS)]
        sources, upcoming = starts[:ROWS], starts[ROWS:]
        squares, sizes, pairs = ([Variable(zeros) for _ in sources] for _ in range(3))
        with loop(0, chunks) as chunk:
            offset = load(chunk_offsets + chunk)
            for source, square, size in zip(sources, squares, sizes, strict=True):
                x = load(source + offset, span)
                square.value, size.value = multiply_add(x, x, square.value), size.value + abs(x)
        energy, total = _totals(squares), _totals(sizes)
        suits = (energy > _LEAST_SQUARES) & (energy < _MOST_SQUARES)
        suits &= energy < _MOST_SPIKY * total * total
        scale = (sqrt(wanted / energy).bits(DType.int32) & _EXPONENT_BITS).bits(a.dtype)
        scale, inverse = where(suits, scale, 0), where(suits, 1 / scale, 0)
        with loop(0, chunks) as chunk:
            offset = load(chunk_offsets + chunk)
            for i, (source, pair) in enumerate(zip(sources, pairs, strict=True)):
                x = load(source + offset, span) * scale.lane(i)
                store(header + (HEADER + i * CHUNK) + chunk * (ROWS * CHUNK), x, span)
                pair.value = multiply_add(x, x.shuffle([1, 0, 3, 2, 5, 4, 7, 6]), pair.value)
                prefetch(upcoming[i] + offset, nearest=True)
        for i, pair in enumerate(pairs):
            store(header + i, pair.value.lane(0) - pair.value.lane(4))
        store(header + ROWS, inverse, Span(ROWS))
        is_direct = (~suits & (total != 0)).to(DType.int32)
        with when(across_add(is_direct) != 0, likely=False), loop(0, rows.constant(ROWS)) as row:
            is_listed = (is_direct.lane(row) != 0) & (first + row < rows)
            with when(is_listed):
                store(direct + found.value, first + row)
                found.value += 1
                # Zero times an infinity was not zero.
                store(header + row, zeros.lane(0))
                with loop(0, chunks) as chunk:
                    store(header + HEADER + (chunk * ROWS + row) * CHUNK, zeros, span)
    return found.value
