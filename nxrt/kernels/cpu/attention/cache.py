"""Caches of keys and values, and packed sequences. The ops have checked every index."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.arithmetic import quotient_and_remainder
from nxrt.kernels.dsl.iteration import vectors, vectors_then_scalars
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value, loop, when, where
from nxrt.kernels.math.narrow import widened
from nxrt.kernels.specs.attention import ExtendCache, ExtendWindow, FillSlots, Owners
from nxrt.target import Target


@lanewise
def _is_same(a: Pointer, b: Pointer) -> Value:
    return Value(a.builder, a.builder.icmp_unsigned("==", a.llvm, b.llvm), DType.bool_)


def extend_cache(spec: ExtendCache, target: Target) -> Callable[..., int]:
    dtype, grows, keeps_padding, block = spec.dtype, spec.grows, spec.keeps_padding, spec.block
    lanes = 32 // dtype.itemsize

    @lanewise
    def copy(out: Pointer, x: Pointer, count: Value) -> None:
        for i, span in vectors_then_scalars(count, lanes):
            store(out + i, load(x + i, span), span)

    @lanewise
    def copy_finite(out: Pointer, x: Pointer, count: Value) -> None:
        with loop(0, count) as i:
            element = load(x + i)
            store(out + i, where(abs(widened(element, dtype)) < math.inf, element, 0))

    @lanewise
    def clear(out: Pointer, count: Value) -> None:
        for i, span in vectors_then_scalars(count, lanes):
            store(out + i, i.constant(0, out.dtype), span)

    @lanewise
    def evict(out: Pointer, args: Any, batch: Value, kept: Value) -> None:
        if isinstance(spec, ExtendWindow):
            drop = load(args.drops + batch)
            with when(drop > 0):
                copy(out, out + drop * args.width, kept * args.width)

    def kernel(start: int, stop: int, args: ExtendCache) -> int:
        heads, held, used, width = args.heads, args.held, args.used, args.width
        capacity = used if grows else held
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(used, block))
            batch, head = quotient_and_remainder(matrix, heads)
            top = part * block
            bottom = min(top + block, used)
            begin, end = args.starts[batch], args.ends[batch]
            written = begin + args.tokens if keeps_padding else end
            first, last = min(max(begin, top), bottom), min(max(written, top), bottom)
            out = args.present + matrix * capacity * width
            evict(out, args, batch, begin)
            if grows:
                kept = args.past + (matrix * held + top) * width
                copy(out + top * width, kept, (first - top) * width)
            # Attention reads the rows beyond `ends` with a weight of 0, which would not hide a NaN.
            for row in range(first, last):
                token = args.new + ((batch * args.tokens + row - begin) * heads + head) * width
                if row < end:
                    copy(out + row * width, token, width)
                else:
                    copy_finite(out + row * width, token, width)
            if bottom == used and not _is_same(args.present, args.past):
                bottom = capacity
            clear(out + last * width, (bottom - last) * width)
        return 0

    return kernel


def owners(start: int, stop: int, args: Owners) -> int:
    for sequence in range(start, stop):
        for token in range(args.offsets[sequence], args.offsets[sequence + 1]):
            args.out[token] = sequence
    return 0


@lanewise
def _copy(out: Pointer, x: Pointer, width: Value) -> None:
    for i, span in vectors(0, width, 16 // x.dtype.itemsize):
        store(out + i, load(x + i, span), span)


def fill_slots(start: int, stop: int, args: FillSlots) -> int:
    for token in range(args.tokens):
        if args.slots[token] >= 0:
            out = args.cache + (args.slots[token] * args.heads + start) * args.width
            new = args.new + (token * args.heads + start) * args.width
            _copy(out, new, (stop - start) * args.width)
    return 0
