"""Appends tokens to a cache of keys or values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.kernels.arithmetic import quotient_and_remainder
from nxrt.kernels.cpu.tile import ceil_divide
from nxrt.kernels.lanewise import lanewise
from nxrt.kernels.memory import load, store
from nxrt.kernels.values import Pointer, Span, Value, loop
from nxrt.target import Target


def extend(target: Target, grows: bool, block: int, lanes: int) -> Callable[..., int]:
    """An item is `block` rows of one head. `new` is `[batch, tokens, heads, width]`.

    Unless the cache `grows`, `present` starts out as the past, and `past` is not read.
    """

    def write(out: Pointer, count: Value, read: Callable[[Value, Span | None], Value]) -> None:
        whole = count & -lanes
        for first, last, span in ((0, whole, Span(lanes)), (whole, count, None)):
            with loop(first, last, lanes if span else 1) as i:
                store(out + i, read(i, span), span)

    @lanewise
    def copy(out: Pointer, x: Pointer, count: Value) -> None:
        write(out, count, lambda i, span: load(x + i, span))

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
            first, last = min(max(starts[batch], top), bottom), min(max(ends[batch], top), bottom)
            out = present + matrix * capacity * width
            if grows:
                copy(out + top * width, past + (matrix * held + top) * width, (first - top) * width)
            for row in range(first, last):
                token = batch * tokens + row - starts[batch]
                copy(out + row * width, new + (token * heads + head) * width, width)
            # Attention reads these rows with a weight of 0, which would not hide a NaN.
            clear(out + last * width, (bottom - last) * width)
        return 0

    return kernel
