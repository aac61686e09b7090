"""Writes rows by index, in order. Each row belongs to one item, so threads do not race."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.kernels.dsl import arithmetic
from nxrt.kernels.dsl.iteration import vectors_then_scalars
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, where
from nxrt.kernels.specs.arrays import Scatter, Unpool
from nxrt.target import Target

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": arithmetic.add,
    "multiply": arithmetic.multiply,
    # As in ORT, the update wins where either is NaN.
    "maximum": lambda old, new: where(old > new, old, new),
    "minimum": lambda old, new: where(old < new, old, new),
}


def scatter(spec: Scatter, target: Target) -> Callable[..., int]:
    lanes, combine = target.vector_bytes // spec.dtype.itemsize, spec.combine

    def update(out: Pointer, new: Pointer, span: Span | None) -> None:
        value = load(new, span)
        store(out, _COMBINE[combine](load(out, span), value) if combine else value, span)

    @lanewise
    def update_row(out: Pointer, new: Pointer, width: Value) -> None:
        for i, span in vectors_then_scalars(width, lanes):
            update(out + i, new + i, span)

    @lanewise
    def update_element(out: Pointer, new: Pointer) -> None:
        update(out, new, None)

    def elements(start: int, stop: int, args: Scatter) -> int:
        for i in range(start * args.count, stop * args.count):
            row = load(args.rows + i)
            if not 0 <= row < args.length:
                return 1
            update_element(args.out + row, args.new + i)
        return 0

    def whole_rows(start: int, stop: int, args: Scatter) -> int:
        bands, width = args.bands, args.width
        for group in range(start // bands, (stop + bands - 1) // bands):
            for i in range(group * args.count, (group + 1) * args.count):
                row = load(args.rows + i)
                if not 0 <= row < args.length:
                    return 1
                if start <= group * bands + (row & (bands - 1)) < stop:
                    update_row(args.out + row * width, args.new + i * width, width)
        return 0

    return elements if spec.single else whole_rows


def unpool(spec: Unpool, target: Target) -> Callable[..., int]:
    lanes = target.vector_bytes // spec.dtype.itemsize

    @lanewise
    def clear(out: Pointer, length: Value) -> None:
        for i, span in vectors_then_scalars(length, lanes):
            store(out + i, length.constant(0, out.dtype), span)

    def kernel(start: int, stop: int, args: Unpool) -> int:
        clear(args.out, args.length)
        for i in range(args.count):
            place = load(args.places + i)
            if not 0 <= place < args.length:
                return 1
            store(args.out + place, load(args.new + i))
        return 0

    return kernel
