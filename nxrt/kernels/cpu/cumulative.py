"""Prefix sums and products. Each lane holds its own line, so the order of rounding is kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.cpu.transpose import transposed
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.iteration import vectors_then_scalars
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop
from nxrt.kernels.specs.arrays import Count, ScanColumns, ScanRows
from nxrt.target import Target


@dataclass(frozen=True)
class _Scan:
    spec: ScanRows

    def initial(self, like: Value, count: int | None) -> Value:
        # Adding to -0.0 changes nothing, not even the sign of a zero.
        zero = 0.0 if self.spec.exclusive else -0.0
        identity = zero if self.spec.operation == "add" else 1
        return like.constant(identity, self.spec.dtype).spread(count)

    def step(self, total: Value, x: Value) -> tuple[Value, Value]:
        """The next total, and what to store."""
        following = total + x if self.spec.operation == "add" else total * x
        return following, total if self.spec.exclusive else following

    def place(self, done: Value, length: Value, width: int = 1) -> Value:
        """Where the next `width` elements begin."""
        return length - width - done if self.spec.reverse else done


def scan_rows(spec: ScanRows, target: Target) -> Callable[..., int]:
    """Squares of the matrix are transposed in registers, so that each lane gets one row."""
    scan, block = _Scan(spec), spec.block
    side = min(target.lanes(spec.dtype), block)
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
                for j in range(side)[:: -1 if spec.reverse else 1]:
                    totals.value, columns[j] = scan.step(totals.value, columns[j])
                for start, values in zip(starts, transposed(columns), strict=True):
                    store(y + start, values, span)
            with loop(top, top + side) as row:
                so_far = totals.value.lane(row - top)
                finish_row(y + row * length, x + row * length, whole_length, length, so_far)
        with loop(whole_rows, rows) as row:
            so_far = scan.initial(rows, None)
            finish_row(y + row * length, x + row * length, row.constant(0), length, so_far)

    def kernel(start: int, stop: int, args: ScanRows) -> int:
        top, bottom = start * block, min(stop * block, args.lines)
        run(args.y + top * args.length, args.x + top * args.length, bottom - top, args.length)
        return 0

    return kernel


def scan_columns(spec: ScanColumns, target: Target) -> Callable[..., int]:
    scan, block = _Scan(spec), spec.block
    lanes = target.lanes(spec.dtype)

    @lanewise
    def run(y: Pointer, x: Pointer, count: Value, stride: Value, length: Value) -> None:
        totals = scratch(x, block)
        with loop(0, count, lanes) as j:
            store(totals + j, scan.initial(count, lanes), Span(lanes))
        with loop(0, length) as i:
            row = scan.place(i, length) * stride
            for j, span in vectors_then_scalars(count, lanes):
                total, result = scan.step(load(totals + j, span), load(x + (row + j), span))
                store(totals + j, total, span)
                store(y + (row + j), result, span)

    def kernel(start: int, stop: int, args: ScanColumns) -> int:
        columns, length = args.lines, args.length
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(columns, block))
            corner = matrix * length * columns + part * block
            count = min(block, columns - part * block)
            run(args.y + corner, args.x + corner, count, columns, length)
        return 0

    return kernel


def count(start: int, stop: int, args: Count) -> int:
    total, step = args.terms[0], args.terms[1]
    for i in range(args.length):
        args.y[i] = total
        total += step
    return 0
