"""Transposes a matrix in squares that fit the registers."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop, where
from nxrt.target import Target


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors, by swapping ever larger off-diagonal blocks."""
    count, block = len(rows), 1
    rows = list(rows)
    while block < count:
        upper = [i - block + count if i & block else i for i in range(count)]
        lower = [i + count if i & block else i + block for i in range(count)]
        for i in (i for i in range(count) if not i & block):
            a, b = rows[i], rows[i + block]
            rows[i], rows[i + block] = a.shuffle(upper, b), a.shuffle(lower, b)
        block *= 2
    return rows


def transposer(target: Target, dtype: DType) -> Callable[..., None]:
    side = min(target.lanes(dtype), 8)
    span = Span(side)

    @lanewise
    def transpose(
        out: Pointer, out_stride: Value, x: Pointer, x_stride: Value, rows: Value, columns: Value
    ) -> None:
        """`out[j, i] = x[i, j]`. Both have contiguous rows."""
        whole_rows, whole_columns = rows & -side, columns & -side
        with loop(0, whole_rows, side) as i, loop(0, whole_columns, side) as j:
            square = [load(x + (i + row) * x_stride + j, span) for row in range(side)]
            for row, values in enumerate(transposed(square)):
                store(out + (j + row) * out_stride + i, values, span)
        with loop(0, rows) as i, loop(where(i < whole_rows, whole_columns, 0), columns) as j:
            store(out + j * out_stride + i, load(x + i * x_stride + j))

    return transpose
