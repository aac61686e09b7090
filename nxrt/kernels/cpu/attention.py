"""Attention in tiles, with a running softmax, so that the score matrix never exists.

An item is one panel of queries. Everything is held transposed, with a query in each lane:
softmax then needs no sums across lanes, and keys and values are read in place, at any strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.arithmetic import larger, less, quotient_and_remainder, where
from nxrt.kernels.cpu.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.transpose import transposer
from nxrt.kernels.math import exp_nonpositive
from nxrt.kernels.memory import call_closure, full_span, load, scratch, splat, store
from nxrt.target import MAX_HEAD_SIZE, Target

_SCORE_BYTES = 16 << 10


def attention(target: Target, dtype: DType, zero_nan: bool) -> Callable[..., int]:
    width, number = target.tile_columns(dtype), dtype.storage.type
    most_keys = _SCORE_BYTES // (width * dtype.itemsize)
    head_room, score_room = MAX_HEAD_SIZE * width, most_keys * width
    multiply, transpose = panel_product(target, prefetching=False), transposer(target, dtype)

    def kernel(
        start: int, stop: int, adjust: Any, finish: Any,
        q: Any, q_batches: Any, q_stride: int,
        k: Any, k_batches: Any, k_stride: int, k_step: int,
        v: Any, v_batches: Any, v_stride: int, v_step: int,
        queries: int, keys: int, depth: int, channels: int,
    ) -> int:  # fmt: skip
        panel, scores, mixed = scratch(q, head_room), scratch(q, score_room), scratch(q, head_room)
        key_offsets, channel_offsets = scratch(adjust, most_keys), scratch(adjust, MAX_HEAD_SIZE)
        block_keys = ceil_divide(max(keys, 1), ceil_divide(max(keys, 1), most_keys))
        for key in range(block_keys):
            key_offsets[key] = key * k_stride
        for channel in range(channels):
            channel_offsets[channel] = channel * v_step
        one_run, span = key_offsets, full_span(width)
        zeros, lowest = splat(number(0), span), splat(number(-math.inf), span)

        for item in range(start, stop):
            batch, block = quotient_and_remainder(item, ceil_divide(queries, width))
            first = block * width
            count = min(width, queries - first)
            k_matrix, v_matrix = k + offset_at(k_batches, batch), v + offset_at(v_batches, batch)
            if count < width:
                for line in range(depth):
                    store(panel + line * width, zeros, span)
            transpose(
                panel,
                width,
                q + (offset_at(q_batches, batch) + first * q_stride),
                q_stride,
                count,
                depth,
            )
            for channel in range(channels):
                store(mixed + channel * width, zeros, span)

            peak, total = lowest, zeros
            for top in range(0, keys, block_keys):
                height = min(block_keys, keys - top)
                multiply(
                    scores, width, False, k_matrix + top * k_stride, key_offsets, height, k_step,
                    one_run, 1, depth, panel, panel,
                )  # fmt: skip
                call_closure(adjust, scores, width, batch, top, top + height, first, first + count)
                earlier_peak = peak
                for key in range(height):
                    peak = larger(peak, load(scores + key * width, span))
                # While every score so far is masked out, the weights must come to 0, not NaN.
                shift = where(less(lowest, peak), peak, zeros)
                if top:
                    decay = exp_nonpositive(earlier_peak - shift)
                    total *= decay
                    for channel in range(channels):
                        sums = mixed + channel * width
                        store(sums, load(sums, span) * decay, span)
                for key in range(height):
                    weights = exp_nonpositive(load(scores + key * width, span) - shift)
                    store(scores + key * width, weights, span)
                    total += weights
                values = v_matrix + top * v_stride
                multiply(
                    mixed, width, True, values, channel_offsets, channels, v_stride,
                    one_run, 1, height, scores, scores,
                )  # fmt: skip

            scale = number(1) / total if keys else zeros
            for channel in range(channels):
                result = load(mixed + channel * width, span) * scale
                if zero_nan:
                    result = where(less(zeros, total), result, zeros)
                store(mixed + channel * width, result, span)
            transpose(panel, channels, mixed, width, channels, count)
            error = call_closure(finish, panel, channels, batch, first, first + count, 0, channels)
            if error:
                return error
        return 0

    return kernel
