"""Pools regions of channels-last images. An item is one row of bins of one region."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import maximum
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, where
from nxrt.target import Target

_VECTORS = 4
"""How many registers of channels share the arithmetic on one position."""


@dataclass(frozen=True)
class _Sizes:
    height: Value
    width: Value
    channels: Value
    bin_rows: Value
    bin_columns: Value


_Bin = Callable[[Pointer, Value, Value, Value, Span], Value]
"""From an image's first channel, a region, a row and a column, to the value of that bin."""


def _each_bin(
    start: Value, stop: Value, tensors: tuple[Pointer, ...], sizes: _Sizes, lanes: int, pool: _Bin
) -> None:
    out, x, images = tensors
    with loop(start, stop) as item, loop(0, sizes.bin_columns) as column:
        region, row = item // sizes.bin_rows, item % sizes.bin_rows
        image = x + load(images + region) * sizes.height * sizes.width * sizes.channels
        result = out + (item * sizes.bin_columns + column) * sizes.channels
        with loop(0, sizes.channels, lanes) as channel:
            span = Span(lanes, sizes.channels - channel)
            store(result + channel, pool(image + channel, region, row, column, span), span)


@contextmanager
def _samples(
    tables: tuple[Pointer, ...], entry: Value, position: Value, length: Value
) -> Iterator[tuple[Value, list[tuple[Value, Value]]]]:
    """Loop over a bin's samples along one axis: whether each counts, and its pixels and weights."""
    first, size, count = (load(table + entry) for table in tables)
    real, last = first.dtype, length - 1
    with loop(0, count.to(DType.int64)) as i:
        at = first + position.to(real) * size + (i.to(real) + 0.5) * size / count
        inside = (at >= -1) & (at <= length.to(real))
        at = where(inside & (at > 0), at, 0)
        low = where(at.to(DType.int64) < last, at.to(DType.int64), last)
        fraction = where(low < last, at - low.to(real), 0)
        yield inside, [(low, 1 - fraction), (where(low < last, low + 1, last), fraction)]


def align(target: Target, dtype: DType, largest: bool) -> Callable[..., int]:
    """The mean of bilinear samples or, as ONNX defines it, their largest weighted corner."""
    combine = maximum if largest else operator.add

    @lanewise
    def run(start: Value, stop: Value, tensors: Any, tables: Any, numbers: Any) -> None:
        sizes = _Sizes(*numbers)

        def pool(image: Pointer, region: Value, row: Value, column: Value, span: Span) -> Value:
            count = load(tables[2] + 2 * region) * load(tables[2] + 2 * region + 1)
            initial = where(count > 0, count.constant(-math.inf if largest else 0), 0)
            total = Variable(initial.spread(span.count))
            with (
                _samples(tables, 2 * region, row, sizes.height) as (y_inside, rows),
                _samples(tables, 2 * region + 1, column, sizes.width) as (x_inside, columns),
            ):
                corners = (
                    load(image + (y * sizes.width + x) * sizes.channels, span) * (a * b)
                    for y, a in rows
                    for x, b in columns
                )
                sample = where(y_inside & x_inside, functools.reduce(combine, corners), 0)
                total.value = combine(total.value, sample)
            return total.value if largest else total.value * (1 / where(count > 0, count, 1))

        _each_bin(start, stop, tensors, sizes, _VECTORS * target.lanes(dtype), pool)

    def kernel(  # type: ignore[no-untyped-def]
        start, stop, out, x, images, first, size, count, height, width, channels, rows, columns
    ) -> int:
        sizes = height, width, channels, rows, columns
        run(start, stop, (out, x, images), (first, size, count), sizes)
        return 0

    return kernel


def largest(target: Target, dtype: DType) -> Callable[..., int]:
    """The largest pixel between each bin's edges, or 0 if there is none."""

    @lanewise
    def run(start: Value, stop: Value, tensors: Any, edges: Any, numbers: Any) -> None:
        sizes = _Sizes(*numbers)

        def pool(image: Pointer, region: Value, row: Value, column: Value, span: Span) -> Value:
            top, bottom = (load(edge + region * sizes.bin_rows + row) for edge in edges[:2])
            left, right = (load(edge + region * sizes.bin_columns + column) for edge in edges[2:])
            initial = where((top < bottom) & (left < right), top.constant(-math.inf, dtype), 0)
            best = Variable(initial.spread(span.count))
            with loop(top, bottom) as y, loop(left, right) as x:
                pixel = load(image + (y * sizes.width + x) * sizes.channels, span)
                best.value = maximum(best.value, pixel)
            return best.value

        _each_bin(start, stop, tensors, sizes, _VECTORS * target.lanes(dtype), pool)

    def kernel(  # type: ignore[no-untyped-def]
        start,
        stop,
        out,
        x,
        images,
        top,
        bottom,
        left,
        right,
        height,
        width,
        channels,
        rows,
        columns,
    ) -> int:
        sizes = height, width, channels, rows, columns
        run(start, stop, (out, x, images), (top, bottom, left, right), sizes)
        return 0

    return kernel
