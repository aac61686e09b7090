"""RoiAlign and MaxRoiPool, on channels-last images. Vectors run along the channels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import maximum
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, where
from nxrt.kernels.specs.arrays import AlignRegions, MaxRegions, Regions
from nxrt.target import Target

_VECTORS = 4
"""How many registers of channels share the arithmetic on one position."""

_Bin = Callable[[Pointer, Value, Value, Value, Span], Value]
"""From an image's first channel, a region, a row and a column, to the value of that bin."""


def _each_bin(start: Value, stop: Value, args: Regions, lanes: int, pool: _Bin) -> None:
    with loop(start, stop) as item, loop(0, args.bin_columns) as column:
        region, row = item // args.bin_rows, item % args.bin_rows
        image = args.x + load(args.images + region) * args.height * args.width * args.channels
        result = args.out + (item * args.bin_columns + column) * args.channels
        with loop(0, args.channels, lanes) as channel:
            span = Span(lanes, args.channels - channel)
            store(result + channel, pool(image + channel, region, row, column, span), span)


@contextmanager
def _samples(
    args: AlignRegions, entry: Value, position: Value, length: Value
) -> Iterator[tuple[Value, list[tuple[Value, Value]]]]:
    """Loop over a bin's samples along one axis: whether each counts, and its pixels and weights."""
    first, size, count = (load(table + entry) for table in (args.first, args.size, args.samples))
    real, last = first.dtype, length - 1
    with loop(0, count.to(DType.int64)) as i:
        at = first + position.to(real) * size + (i.to(real) + 0.5) * size / count
        inside = (at >= -1) & (at <= length.to(real))
        at = where(inside & (at > 0), at, 0)
        low = where(at.to(DType.int64) < last, at.to(DType.int64), last)
        fraction = where(low < last, at - low.to(real), 0)
        yield inside, [(low, 1 - fraction), (where(low < last, low + 1, last), fraction)]


def align_regions(spec: AlignRegions, target: Target) -> Callable[..., int]:
    largest, combine = spec.largest, maximum if spec.largest else operator.add

    @lanewise
    def run(start: Value, stop: Value, args: AlignRegions) -> None:
        def pool(image: Pointer, region: Value, row: Value, column: Value, span: Span) -> Value:
            count = load(args.samples + 2 * region) * load(args.samples + 2 * region + 1)
            initial = where(count > 0, count.constant(-math.inf if largest else 0), 0)
            total = Variable(initial.spread(span.count))
            with (
                _samples(args, 2 * region, row, args.height) as (y_inside, rows),
                _samples(args, 2 * region + 1, column, args.width) as (x_inside, columns),
            ):
                corners = (
                    load(image + (y * args.width + x) * args.channels, span) * (a * b)
                    for y, a in rows
                    for x, b in columns
                )
                sample = where(y_inside & x_inside, functools.reduce(combine, corners), 0)
                total.value = combine(total.value, sample)
            return total.value if largest else total.value * (1 / where(count > 0, count, 1))

        _each_bin(start, stop, args, _VECTORS * target.lanes(spec.dtype), pool)

    def kernel(start: int, stop: int, args: AlignRegions) -> int:
        run(start, stop, args)
        return 0

    return kernel


def max_regions(spec: MaxRegions, target: Target) -> Callable[..., int]:
    @lanewise
    def run(start: Value, stop: Value, args: MaxRegions) -> None:
        def pool(image: Pointer, region: Value, row: Value, column: Value, span: Span) -> Value:
            row, column = region * args.bin_rows + row, region * args.bin_columns + column
            top, bottom = load(args.top + row), load(args.bottom + row)
            left, right = load(args.left + column), load(args.right + column)
            initial = where((top < bottom) & (left < right), top.constant(-math.inf, spec.dtype), 0)
            best = Variable(initial.spread(span.count))
            with loop(top, bottom) as y, loop(left, right) as x:
                pixel = load(image + (y * args.width + x) * args.channels, span)
                best.value = maximum(best.value, pixel)
            return best.value

        _each_bin(start, stop, args, _VECTORS * target.lanes(spec.dtype), pool)

    def kernel(start: int, stop: int, args: MaxRegions) -> int:
        run(start, stop, args)
        return 0

    return kernel
