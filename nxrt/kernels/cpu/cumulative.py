"""Running sums and products. Lanes hold separate lines, so each line keeps its order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.cpu.transpose import transposed
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop
from nxrt.target import Target


@dataclass(frozen=True)
class _Scan:
    dtype: DType
    operation: str
    exclusive: bool
    reverse: bool

    def initial(self, like: Value, count: int | None) -> Value:
        # Adding to -0.0 changes nothing, not even the sign of a zero.
        zero = 0.0 if self.exclusive else -0.0
        return like.constant(zero if self.operation == "add" else 1, self.dtype).spread(count)

    def step(self, total: Value, x: Value) -> tuple[Value, Value]:
        """The next total, and what to store."""
        following = total + x if self.operation == "add" else total * x
        return following, total if self.exclusive else following

    def place(self, done: Value, length: Value, width: int = 1) -> Value:
        """Where the next `width` elements begin."""
        return length - width - done if self.reverse else done


def scan_rows(target: Target, block: int, **options: Any) -> Callable[..., int]:
    """Along the last axis. An item is `block` rows, taken in transposed squares."""
    scan = _Scan(**options)
    side = min(target.lanes(scan.dtype), block)
    span = Span(side)

    def finish_row(y: Pointer, x: Pointer, done: Value, length: Value, so_far: Value) -> None:
        total = Variable(so_far)
        with loop(done, length) as i:
            total.value, result = scan.step(total.value, load(x + scan.place(i, length)))
            store(y + scan.place(i, length), result)

    @lanewise
    def run(y: Pointer, x: Pointer, rows: Value, length: Value) -> None:
        whole_rows, whole_length = rows & -side, length & -side
        with loop(0, whole_rows, side) as top:
            totals = Variable(scan.initial(rows, side))
            with loop(0, whole_length, side) as i:
                starts = [(top + row) * length + scan.place(i, length, side) for row in range(side)]
                columns = transposed([load(x + start, span) for start in starts])
                for j in range(side)[:: -1 if scan.reverse else 1]:
                    totals.value, columns[j] = scan.step(totals.value, columns[j])
                for start, values in zip(starts, transposed(columns), strict=True):
                    store(y + start, values, span)
            with loop(top, top + side) as row:
                so_far = totals.value.lane(row - top)
                finish_row(y + row * length, x + row * length, whole_length, length, so_far)
        with loop(whole_rows, rows) as row:
            so_far = scan.initial(rows, None)
            finish_row(y + row * length, x + row * length, row.constant(0), length, so_far)

    def kernel(start: int, stop: int, y: Any, x: Any, rows: int, length: int) -> int:
        top, bottom = start * block, min(stop * block, rows)
        run(y + top * length, x + top * length, bottom - top, length)
        return 0

    return kernel


def scan_columns(target: Target, block: int, **options: Any) -> Callable[..., int]:
    """Down the columns of a stack of matrices. An item is `block` columns of one of them."""
    scan = _Scan(**options)
    lanes = target.lanes(scan.dtype)

    @lanewise
    def run(y: Pointer, x: Pointer, count: Value, stride: Value, length: Value) -> None:
        totals, whole = scratch(x, block), count & -lanes
        with loop(0, count, lanes) as j:
            store(totals + j, scan.initial(count, lanes), Span(lanes))
        with loop(0, length) as i:
            row = scan.place(i, length) * stride
            for first, last, span in ((0, whole, Span(lanes)), (whole, count, None)):
                with loop(first, last, span.count if span else 1) as j:
                    total, result = scan.step(load(totals + j, span), load(x + (row + j), span))
                    store(totals + j, total, span)
                    store(y + (row + j), result, span)

    def kernel(start: int, stop: int, y: Any, x: Any, columns: int, length: int) -> int:
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(columns, block))
            corner = matrix * length * columns + part * block
            run(y + corner, x + corner, min(block, columns - part * block), columns, length)
        return 0

    return kernel


def count(target: Target) -> Callable[..., int]:
    """Starts from `terms[0]`, and adds `terms[1]` for each further element."""

    def kernel(start: int, stop: int, y: Any, terms: Any, length: int) -> int:
        total, step = terms[0], terms[1]
        for i in range(length):
            y[i] = total
            total += step
        return 0

    return kernel
