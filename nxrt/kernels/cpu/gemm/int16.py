"""The left operand of `MatmulI16`: a block of float32 rows, rounded to int16 just before its use.

for each row of the block:
    scale = norm(row) / left_norm
    codes = rint(row / scale)        # the scale is stored behind them
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.dot import scale_behind
from nxrt.kernels.dsl.arithmetic import across_add, larger, multiply_add, sqrt
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, on_stack, prefetch, store
from nxrt.kernels.dsl.values import (
    Pointer,
    Span,
    Value,
    Variable,
    branch,
    call_llvm,
    llvm_type,
    loop,
    when,
    where,
)
from nxrt.kernels.specs.gemm import Matmul, MatmulI16
from nxrt.target import Target

_LEAST_SQUARES, _MOST_SQUARES = 2.0**-80, 2.0**120
"""Between these, a float32 sum of squares has lost nothing to underflow or overflow."""
_LEAST_FLOAT = 2.0**-149
_INFINITY = float("inf")
_ROWS_AHEAD, _LINE_FLOATS = 3, 16

_Block = tuple[Pointer, Pointer, Pointer, Value, Value]
"""`a, row_offsets, segments, segment_count, length`, as `panel_product` takes them."""
_Visit = Callable[[Value, Value], None]
_Each = Callable[[_Visit, int], None]


def _each_vector(block: _Block, row: Value, visit: _Visit, lanes: int) -> None:
    """Visits a row's vectors, each with its position. A run's last one is filled with zeros."""
    a, row_offsets, segments, runs, length = block
    whole = length & -lanes
    with loop(0, runs) as run:
        start, first = a + load(row_offsets + row) + load(segments + run), run * length
        with loop(0, whole, lanes) as k:
            visit(load(start + k, Span(lanes)), first + k)
        with when(whole < length):
            visit(load(start + whole, Span(lanes, length - whole)), first + whole)


def _fetch_row(block: _Block, row: Value) -> None:
    """Rounding has too little arithmetic to hide a cache miss behind."""
    a, row_offsets, segments, runs, length = block
    with loop(0, runs) as run:
        start = a + load(row_offsets + row) + load(segments + run)
        with loop(0, length, _LINE_FLOATS) as k:
            prefetch(start + k)


def _codes(x: Value) -> Value:
    """Rounds to the nearest int16. The clamp costs nothing: x86 narrows with saturation."""
    kind = llvm_type(DType.int32, x.count)
    whole = x.holding(
        call_llvm(x.builder, "lrint", [kind, x.llvm.type], kind, [x.llvm]), DType.int32
    )
    whole = larger(whole, whole.constant(-(2**15)))
    return where(whole < 2**15 - 1, whole, 2**15 - 1).to(DType.int16)


def _sum_of_squares(each: _Each, zero: Value, lanes: int) -> Value:
    """In the type of `zero`."""
    squares = Variable(zero.spread(lanes))

    def add(x: Value, _: Value) -> None:
        squares.value = multiply_add(x.to(zero.dtype), x.to(zero.dtype), squares.value)

    each(add, lanes)
    return across_add(squares.value)


def _round_row(codes: Pointer, each: _Each, total: Value, lanes: int) -> Value:
    """Stores the codes, and gives their scale. If the norm is NaN or infinite, so is the scale."""
    scale = Variable(total)
    is_ordinary = (total > _LEAST_SQUARES) & (total < _MOST_SQUARES)
    with branch(is_ordinary, likely=True) as (ordinary, extreme):
        with ordinary:
            norm = sqrt(total)
            factor, scale.value = MatmulI16.left_norm / norm, norm * (1 / MatmulI16.left_norm)
            each(lambda x, at: store(codes + at, _codes(x * factor)), 4 * lanes)
        with extreme:
            scale.value = _round_extreme_row(codes, each, total.constant(0, DType.float64), lanes)
    return scale.value


def _round_extreme_row(codes: Pointer, each: _Each, zero: Value, lanes: int) -> Value:
    """The same in float64, where no square of a float32 overflows or vanishes."""
    norm = sqrt(_sum_of_squares(each, zero, lanes))
    # A subnormal scale has few digits, and must not be rounded down.
    scale = where(norm == 0, 0, norm / MatmulI16.left_norm + _LEAST_FLOAT).to(DType.float32)
    factor = 1 / scale.to(DType.float64)
    is_usable = (scale > 0) & (scale < _INFINITY)

    def write(x: Value, at: Value) -> None:
        scaled = (x.to(DType.float64) * factor).to(DType.float32)
        store(codes + at, _codes(where(is_usable, scaled, 0)))

    each(write, lanes)
    return scale


def block_rounding(spec: Matmul, target: Target) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Builds what runs before and after the products of a block. For other formats, no-ops."""
    rounds, lanes = isinstance(spec, MatmulI16), target.lanes(DType.float32)
    width = target.tile_columns(DType.float32)

    @lanewise
    def round_block(room: Pointer, block: _Block, height: Value) -> tuple[_Block, Value, Value]:
        """Gives the block to multiply, its depth in a panel, and whether it held an infinity."""
        _, row_offsets, _, runs, length = block
        has_infinity = Variable(height < 0)
        if not rounds:
            return block, runs * length, has_infinity.value
        offsets, depth = on_stack(row_offsets, spec.most_rows), (runs * length + 1) & -2
        zero = height.constant(0, DType.float32)
        squares = Variable(zero)
        # A row is measured one turn before it is rounded, which hides the latency of the sum.
        with loop(-1, height) as row:
            total = squares.value
            with when(row + _ROWS_AHEAD < height):
                _fetch_row(block, row + _ROWS_AHEAD)
            with when(row + 1 < height):
                each = partial(_each_vector, block, row + 1)
                squares.value = _sum_of_squares(each, zero, 4 * lanes)
            with when(row >= 0):
                codes, each = room + row * MatmulI16.row_room, partial(_each_vector, block, row)
                scale = _round_row(codes, each, total, lanes)
                has_infinity.value |= scale == _INFINITY
                store(scale_behind(codes, depth), where(scale == _INFINITY, 0, scale))
                store(offsets + row, row * MatmulI16.row_room)
        # One run that starts at 0, as the first row does.
        return (room, offsets, offsets, runs.constant(1), depth), depth + 2, has_infinity.value

    @lanewise
    def add_infinities(
        sums: Pointer, stride: Value, block: _Block, height: Value, panel: Pointer, wanted: Value
    ) -> None:
        """Beside an infinity only the signs of the weights matter, and their codes keep those."""
        if not rounds:
            return
        a, row_offsets, segments, runs, length = block
        with when(wanted, likely=False), loop(0, height) as row, loop(0, runs) as run:
            start, place = a + load(row_offsets + row) + load(segments + run), sums + row * stride
            with loop(0, length) as k, when(abs(x := load(start + k)) == _INFINITY):
                at = run * length + k
                pairs = load((panel + (at & -2) * width).reinterpreted(DType.int32), Span(width))
                weights = where((at & 1) == 0, pairs << 16, pairs) >> 16
                store(place, load(place, Span(width)) + x * weights.to(DType.float32))

    return round_block, add_infinities
