"""Kernels that update a cache in place.

A kernel runs even after a failed check, so each clamps the positions that it reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba import cuda

from nxrt.kernels.cuda.operations import corner, find, thread_among
from nxrt.kernels.cuda.tracing import inlined
from nxrt.kernels.specs.cuda import EvictRows, ExtendCache, ScatterRows

quotient = find("quotient")


@inlined
def _share_of_head(threads: int, parts: int) -> tuple[int, int, int]:
    """This thread's head, counted over the whole batch, its first element and its stride."""
    matrix, _, first = corner(1, parts * threads, 1, threads)
    return matrix, first + thread_among(threads), parts * threads


@inlined
def _unchanged(x: Any) -> Any:
    return x


def extend_cache(spec: ExtendCache) -> Callable[..., None]:
    threads, grows, keeps_padding = spec.threads, spec.grows, spec.keeps_padding
    is_narrow = spec.dtype.is_narrow_float
    widen = find(f"widen_{spec.dtype.name}") if is_narrow else _unchanged
    kind = (spec.dtype.unsigned if is_narrow else spec.dtype).storage.type

    def kernel(args: ExtendCache) -> None:
        heads, held, used, width = args.heads, args.held, args.used, args.width
        matrix, first, stride = _share_of_head(threads, args.parts)
        batch = quotient(matrix, heads)
        head = matrix - batch * heads
        begin, end = max(min(args.starts[batch], min(held, used)), 0), args.ends[batch]
        out = matrix * (used if grows else held) * width
        if grows:
            for i in range(first, begin * width, stride):
                args.present[out + i] = args.past[matrix * held * width + i]
        for i in range(first, (used - begin) * width, stride):
            token, x = quotient(i, width), kind(0)
            if token < args.tokens:
                row = (batch * args.tokens + token) * heads + head
                given = args.new[row * width + i - token * width]
                # Attention reads the padding with a weight of 0, which would not hide a NaN.
                if begin + token < end or (keeps_padding and abs(widen(given)) < math.inf):
                    x = given
            args.present[out + begin * width + i] = x

    return kernel


def evict_rows(spec: EvictRows) -> Callable[..., None]:
    """Only elements that lie a multiple of the move apart meet, and one thread has all those."""
    threads, each = spec.threads, spec.each
    kind = (spec.dtype.unsigned if spec.dtype.is_narrow_float else spec.dtype).storage.type

    def kernel(args: EvictRows) -> None:
        matrix, first, stride = _share_of_head(threads, args.parts)
        batch, held, width = quotient(matrix, args.heads), args.held, args.width
        drop = max(min(args.drops[batch], held), 0)
        move, kept = drop * width, max(min(args.starts[batch], held - drop), 0) * width
        out, values = matrix * held * width, cuda.local.array(each, kind)
        for start in range(first, min(move, kept), stride):
            for top in range(start, kept, each * move):
                for i in range(each):
                    if top + i * move < kept:
                        values[i] = args.present[out + top + (i + 1) * move]
                for i in range(each):
                    if top + i * move < kept:
                        args.present[out + top + i * move] = values[i]

    return kernel


def scatter_rows(spec: ScatterRows) -> Callable[..., None]:
    threads = spec.threads

    def kernel(args: ScatterRows) -> None:
        i, width = cuda.blockIdx.x * threads + thread_among(threads), args.width
        if i < args.count * width:
            update = quotient(i, width)
            row = args.rows[update]
            if 0 <= row < args.length:
                args.out[(row - update) * width + i] = args.new[i]

    return kernel
