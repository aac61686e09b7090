"""Attention for one query at a time, as in decoding. Vectors run along each key and value.

It keeps an online softmax, as `tiled.py` does. Queries that share their keys and values take turns
on each block of them, and meanwhile each fetches a part of the next block.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.attention.softmax import inverse_of, mask_probe, normalized, shift_for
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at
from nxrt.kernels.dsl.arithmetic import (
    across_add,
    across_larger,
    larger,
    multiply_add,
    quotient_and_remainder,
)
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import active_or, call_closure, load, prefetch, span_of, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, where
from nxrt.kernels.math import exp_nonpositive
from nxrt.kernels.specs.attention import Decoding
from nxrt.target import MAX_HEAD_SIZE, Target

_BLOCK_KEYS = 128
_KEYS_AT_ONCE = 4
_VECTORS_AT_ONCE = 8
_LINE_BYTES = 64


def _fetch(streams: tuple[tuple[Pointer, Value], ...], key: Value, count: int) -> None:
    """A stream is where to start prefetching, and how many elements for each key."""
    for start, pace in streams:
        with loop(key * pace, (key + count) * pace, _LINE_BYTES // start.dtype.itemsize) as i:
            prefetch(start + i)


def row_stages(dtype: DType, lanes: int, zero_nan: bool) -> tuple[Callable[..., Any], ...]:
    whole = Span(lanes)

    def zeros(like: Value) -> Value:
        return like.constant(0, dtype).spread(lanes)

    @lanewise
    def score(
        scores: Pointer, query: Pointer, keys: Pointer, stride: Value, count: Value, depth: Value,
        *upcoming: tuple[Pointer, Value],
    ) -> None:  # fmt: skip
        with loop(0, count, _KEYS_AT_ONCE) as first:
            _fetch(upcoming, first, _KEYS_AT_ONCE)
            # The last group repeats its last key rather than pass the end.
            picks = [where(first + i < count, first + i, count - 1) for i in range(_KEYS_AT_ONCE)]
            totals = [Variable(zeros(count)) for _ in picks]

            def add(k: Value, span: Span) -> None:
                for total, key in zip(totals, picks, strict=True):
                    part = load(keys + key * stride + k, span)
                    total.value = multiply_add(load(query + k, span), part, total.value)

            with loop(0, depth & -lanes, lanes) as k:
                add(k, whole)
            with loop(depth & -lanes, depth, lanes) as k:
                add(k, span_of(lanes, depth - k))
            for total, key in zip(totals, picks, strict=True):
                store(scores + key, across_add(total.value))

    @lanewise
    def weigh(scores: Pointer, count: Value, earlier: Value) -> tuple[Value, Value, Value]:
        """Gives the new peak, the factor for what came before, and the sum of these weights."""
        highest, total = Variable(earlier.spread(lanes)), Variable(zeros(count))
        lowest = earlier.constant(-math.inf)
        with loop(0, count, lanes) as key:
            span = span_of(lanes, count - key)
            logits = active_or(load(scores + key, span), lowest, span)
            store(scores + key, logits, whole)
            highest.value = larger(highest.value, logits)
        peak = across_larger(highest.value)
        with loop(0, count, lanes) as key:
            weights = exp_nonpositive(load(scores + key, whole) - shift_for(peak))
            store(scores + key, weights, whole)
            total.value += weights
        return peak, exp_nonpositive(earlier - shift_for(peak)), across_add(total.value)

    @lanewise
    def mix(
        sums: Pointer, decay: Value, weights: Pointer,
        values: Pointer, stride: Value, count: Value, channels: Value,
        *upcoming: tuple[Pointer, Value],
    ) -> None:  # fmt: skip
        def add(first: Value, spans: list[Span]) -> None:
            columns = [first + lanes * i for i in range(len(spans))]
            totals = [Variable(zeros(count)) for _ in columns]
            with loop(0, count) as key:
                _fetch(upcoming, key, 1)
                for total, column, span in zip(totals, columns, spans, strict=True):
                    part = load(values + key * stride + column, span)
                    total.value = multiply_add(load(weights + key), part, total.value)
            for total, column in zip(totals, columns, strict=True):
                earlier = load(sums + column, whole)
                store(sums + column, multiply_add(earlier, decay, total.value), whole)

        done = channels.constant(0)
        for vectors in (_VECTORS_AT_ONCE, _VECTORS_AT_ONCE // 2):
            end = channels & -(vectors * lanes)
            with loop(done, end, vectors * lanes) as first:
                add(first, [whole] * vectors)
            done = end
        with loop(done, channels, lanes) as first:
            add(first, [span_of(lanes, channels - first)])

    @lanewise
    def clear(sums: Pointer, channels: Value) -> None:
        with loop(0, channels, lanes) as channel:
            store(sums + channel, zeros(channels), whole)

    @lanewise
    def normalize(sums: Pointer, total: Value, channels: Value, keys: Value) -> None:
        inverse = inverse_of(total, keys)
        with loop(0, channels, lanes) as channel:
            result = normalized(load(sums + channel, whole), total, inverse, zero_nan)
            store(sums + channel, result, whole)

    return score, weigh, mix, clear, normalize


def decoding(spec: Decoding, target: Target) -> Callable[..., int]:
    dtype, has_mask = spec.dtype, spec.has_mask
    score, weigh, mix, clear, normalize = row_stages(dtype, target.lanes(dtype), spec.zero_nan)
    number, is_hidden = dtype.storage.type, mask_probe(target.lanes(dtype))
    most, sums_room = spec.most_queries, spec.most_queries * MAX_HEAD_SIZE

    def kernel(start: int, stop: int, args: Decoding) -> int:
        adjust, keys, channels, queries = args.adjust, args.keys, args.channels, args.queries
        k_stride, v_stride = args.k_stride, args.v_stride
        scores, all_sums = scratch(args.q, _BLOCK_KEYS), scratch(args.q, sums_room)
        peaks, totals = scratch(args.q, most), scratch(args.q, most)
        first, end = start * args.item_queries, min(stop * args.item_queries, args.batch * queries)
        while first < end:
            batch = quotient_and_remainder(first, queries)[0]
            k_at, v_at = offset_at(args.k_batches, batch), offset_at(args.v_batches, batch)
            next_k, next_v, sharing = k_at, v_at, 0
            while sharing < min(most, end - first) and next_k == k_at and next_v == v_at:
                peaks[sharing], totals[sharing] = number(-math.inf), number(0)
                clear(all_sums + sharing * MAX_HEAD_SIZE, channels)
                sharing += 1
                batch = quotient_and_remainder(first + sharing, queries)[0]
                next_k, next_v = offset_at(args.k_batches, batch), offset_at(args.v_batches, batch)
            # Rows with gaps between them are left to the hardware.
            k_pace = ceil_divide(k_stride * (k_stride == args.depth), sharing)
            v_pace = ceil_divide(v_stride * (v_stride == channels), sharing)
            for top in range(0, keys, _BLOCK_KEYS):
                count = min(_BLOCK_KEYS, keys - top)
                k, v = args.k + (k_at + top * k_stride), args.v + (v_at + top * v_stride)
                k_ahead, v_ahead = k + count * k_stride, v + count * v_stride
                if top + count == keys:
                    k_ahead, v_ahead = args.k + next_k, args.v + next_v
                for i in range(sharing):
                    batch, row = quotient_and_remainder(first + i, queries)
                    bottom = top + count
                    if has_mask and is_hidden(adjust, scores, 0, batch, row, row + 1, top, bottom):
                        continue
                    query = args.q + (offset_at(args.q_batches, batch) + row * args.q_stride)
                    upcoming = k_ahead + i * count * k_pace, k_pace
                    score(scores, query, k, k_stride, count, args.depth, upcoming)
                    call_closure(adjust, scores, 0, batch, row, row + 1, top, bottom)
                    peaks[i], decay, added = weigh(scores, count, peaks[i])
                    totals[i] = totals[i] * decay + added
                    upcoming = v_ahead + i * count * v_pace, v_pace
                    sums = all_sums + i * MAX_HEAD_SIZE
                    mix(sums, decay, scores, v, v_stride, count, channels, upcoming)
            for i in range(sharing):
                batch, row = quotient_and_remainder(first + i, queries)
                sums = all_sums + i * MAX_HEAD_SIZE
                normalize(sums, totals[i], channels, keys)
                error = call_closure(args.finish, sums, 0, batch, row, row + 1, 0, channels)
                if error:
                    return error
            first += sharing
        return 0

    return kernel
