"""Attention for one query at a time, as in decoding. Vectors run along each key and value.

It keeps an online softmax, as `tiled.py` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.attention.softmax import inverse_of, mask_probe, normalized, shift_for
from nxrt.kernels.cpu.gemm.tile import offset_at
from nxrt.kernels.dsl.arithmetic import (
    across_add,
    across_larger,
    larger,
    multiply_add,
    quotient_and_remainder,
)
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import active_or, call_closure, load, span_of, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, where
from nxrt.kernels.math import exp_nonpositive
from nxrt.kernels.specs.attention import Decoding
from nxrt.target import MAX_HEAD_SIZE, Target

_BLOCK_KEYS = 256
_KEYS_AT_ONCE = 4
_VECTORS_AT_ONCE = 8


def row_stages(dtype: DType, lanes: int, zero_nan: bool) -> tuple[Callable[..., Any], ...]:
    whole = Span(lanes)

    def zeros(like: Value) -> Value:
        return like.constant(0, dtype).spread(lanes)

    @lanewise
    def score(
        scores: Pointer, query: Pointer, keys: Pointer, stride: Value, count: Value, depth: Value
    ) -> None:
        with loop(0, count, _KEYS_AT_ONCE) as first:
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
    ) -> None:  # fmt: skip
        def add(first: Value, spans: list[Span]) -> None:
            columns = [first + lanes * i for i in range(len(spans))]
            totals = [Variable(zeros(count)) for _ in columns]
            with loop(0, count) as key:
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

    def kernel(start: int, stop: int, args: Decoding) -> int:
        adjust, keys, channels = args.adjust, args.keys, args.channels
        k_stride, v_stride = args.k_stride, args.v_stride
        scores, sums = scratch(args.q, _BLOCK_KEYS), scratch(args.q, MAX_HEAD_SIZE)
        for item in range(start, stop):
            batch, row = quotient_and_remainder(item, args.queries)
            query = args.q + (offset_at(args.q_batches, batch) + row * args.q_stride)
            k_matrix = args.k + offset_at(args.k_batches, batch)
            v_matrix = args.v + offset_at(args.v_batches, batch)
            peak, total = number(-math.inf), number(0)
            clear(sums, channels)
            for top in range(0, keys, _BLOCK_KEYS):
                count = min(_BLOCK_KEYS, keys - top)
                if has_mask and is_hidden(adjust, scores, 0, batch, row, row + 1, top, top + count):
                    continue
                score(scores, query, k_matrix + top * k_stride, k_stride, count, args.depth)
                call_closure(adjust, scores, 0, batch, row, row + 1, top, top + count)
                peak, decay, added = weigh(scores, count, peak)
                total = total * decay + added
                mix(sums, decay, scores, v_matrix + top * v_stride, v_stride, count, channels)
            normalize(sums, total, channels, keys)
            error = call_closure(args.finish, sums, 0, batch, row, row + 1, 0, channels)
            if error:
                return error
        return 0

    return kernel
