"""Writes rows by index, in order. Each row belongs to one item, so threads never meet."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.dsl import arithmetic
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop, where
from nxrt.target import Target

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": arithmetic.add,
    "multiply": arithmetic.multiply,
    # As in ORT, the update wins where either is NaN.
    "maximum": lambda old, new: where(old > new, old, new),
    "minimum": lambda old, new: where(old < new, old, new),
}


def scatter(target: Target, dtype: DType, combine: str, single: bool) -> Callable[..., int]:
    """`combine` names an operation, or is empty to overwrite. `single` rows have one element."""
    lanes = target.vector_bytes // dtype.itemsize

    def update(out: Pointer, new: Pointer, span: Span | None) -> None:
        value = load(new, span)
        store(out, _COMBINE[combine](load(out, span), value) if combine else value, span)

    @lanewise
    def update_row(out: Pointer, new: Pointer, width: Value) -> None:
        whole = width & -lanes
        with loop(0, whole, lanes) as i:
            update(out + i, new + i, Span(lanes))
        with loop(whole, width) as i:
            update(out + i, new + i, None)

    @lanewise
    def update_element(out: Pointer, new: Pointer) -> None:
        update(out, new, None)

    def elements(start, stop, out, rows, new, length, count, width, bands) -> int:  # type: ignore[no-untyped-def]
        for i in range(start * count, stop * count):
            row = load(rows + i)
            if not 0 <= row < length:
                return 1
            update_element(out + row, new + i)
        return 0

    def whole_rows(start, stop, out, rows, new, length, count, width, bands) -> int:  # type: ignore[no-untyped-def]
        # An item is one band of one group of `count` updates.
        for group in range(start // bands, (stop + bands - 1) // bands):
            for i in range(group * count, (group + 1) * count):
                row = load(rows + i)
                if not 0 <= row < length:
                    return 1
                if start <= group * bands + (row & (bands - 1)) < stop:
                    update_row(out + row * width, new + i * width, width)
        return 0

    return elements if single else whole_rows


def unpool(target: Target, dtype: DType) -> Callable[..., int]:
    """Zeros with `new` at `places`, on one thread, which keeps the zeros in its own cache."""
    lanes = target.vector_bytes // dtype.itemsize

    @lanewise
    def clear(out: Pointer, length: Value) -> None:
        zero, whole = length.constant(0, out.dtype), length & -lanes
        with loop(0, whole, lanes) as i:
            store(out + i, zero, Span(lanes))
        with loop(whole, length) as i:
            store(out + i, zero)

    def kernel(start, stop, out, places, new, length, count) -> int:  # type: ignore[no-untyped-def]
        clear(out, length)
        for i in range(count):
            place = load(places + i)
            if not 0 <= place < length:
                return 1
            store(out + place, load(new + i))
        return 0

    return kernel
