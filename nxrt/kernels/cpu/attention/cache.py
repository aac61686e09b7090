"""Appends tokens to a cache of keys or values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels import math as vector_math
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop, where
from nxrt.target import Target


@lanewise
def _is_same(a: Pointer, b: Pointer) -> Value:
    return Value(a.builder, a.builder.icmp_unsigned("==", a.llvm, b.llvm), DType.bool_)


def extend(
    target: Target, dtype: DType, grows: bool, keeps_padding: bool, block: int
) -> Callable[..., int]:
    """An item is `block` rows of one head. `new` is `[batch, tokens, heads, width]`.

    Unless the cache `grows`, `present` starts out as the past, and `past` is only an address.
    """
    lanes = 32 // dtype.itemsize
    widen = getattr(vector_math, f"widen_{dtype}") if dtype.is_narrow_float else lambda x: x

    def write(out: Pointer, count: Value, read: Callable[[Value, Span | None], Value]) -> None:
        whole = count & -lanes
        for first, last, span in ((0, whole, Span(lanes)), (whole, count, None)):
            with loop(first, last, lanes if span else 1) as i:
                store(out + i, read(i, span), span)

    @lanewise
    def copy(out: Pointer, x: Pointer, count: Value) -> None:
        write(out, count, lambda i, span: load(x + i, span))

    @lanewise
    def copy_finite(out: Pointer, x: Pointer, count: Value) -> None:
        with loop(0, count) as i:
            element = load(x + i)
            store(out + i, where(abs(widen(element)) < math.inf, element, 0))

    @lanewise
    def clear(out: Pointer, count: Value) -> None:
        write(out, count, lambda i, span: i.constant(0, out.dtype))

    def kernel(
        start: int, stop: int, present: Any, past: Any, new: Any, starts: Any, ends: Any,
        heads: int, held: int, tokens: int, used: int, width: int,
    ) -> int:  # fmt: skip
        capacity = used if grows else held
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(used, block))
            batch, head = quotient_and_remainder(matrix, heads)
            top = part * block
            bottom = min(top + block, used)
            end = starts[batch] + tokens if keeps_padding else ends[batch]
            first, last = min(max(starts[batch], top), bottom), min(max(end, top), bottom)
            out = present + matrix * capacity * width
            if grows:
                copy(out + top * width, past + (matrix * held + top) * width, (first - top) * width)
            # Attention reads the rows beyond `ends` with a weight of 0, which would not hide a NaN.
            for row in range(first, last):
                token = new + ((batch * tokens + row - starts[batch]) * heads + head) * width
                if row < ends[batch]:
                    copy(out + row * width, token, width)
                else:
                    copy_finite(out + row * width, token, width)
            if bottom == used and not _is_same(present, past):
                bottom = capacity
            clear(out + last * width, (bottom - last) * width)
        return 0

    return kernel
