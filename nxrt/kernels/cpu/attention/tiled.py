"""FlashAttention: tiles and an online softmax, so that the matrix of scores never exists.

    for each block of keys, and each panel of the item's queries:
        scores = adjust(keys @ panel)
        new_peak = max(peak, max(scores))
        weights, decay = exp(scores - new_peak), exp(peak - new_peak)
        total, sums = total * decay + sum(weights), sums * decay + values' @ weights
    finish(sums / total)

Everything is held transposed, with a query in each lane, so softmax needs no sums across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nxrt.dtypes import DType
from nxrt.kernels.cpu.attention.softmax import inverse_of, mask_probe, normalized, shift_for
from nxrt.kernels.cpu.attention.spans import extent_finder
from nxrt.kernels.cpu.gemm.tile import ceil_divide, offset_at, panel_product
from nxrt.kernels.cpu.transpose import transposer
from nxrt.kernels.dsl.arithmetic import larger, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import call_closure, load, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, any_lane, loop, when
from nxrt.kernels.math import exp_nonpositive
from nxrt.kernels.specs.attention import Attention
from nxrt.target import MAX_HEAD_SIZE, Target

_MAX_KEYS = 96
_KEY_ROOM = 8192
"""Elements for one block of keys that had to be transposed."""


def panel_stages(dtype: DType, width: int, zero_nan: bool) -> tuple[Callable[..., Any], ...]:
    """A panel's state is its peak, then its total, then its sums for each channel."""
    span, underflow = Span(width), math.log(np.finfo(dtype.storage).smallest_subnormal) - 1

    @lanewise
    def fill(rows: Pointer, count: Value, number: Value) -> None:
        with loop(0, count) as row:
            store(rows + row * width, number.to(dtype), span)

    @lanewise
    def weigh(scores: Pointer, keys: Value, state: Pointer, channels: Value) -> Value:
        """Turn scores into weights. Gives False, with nothing changed, if all would be 0."""
        earlier, zeros = load(state, span), keys.constant(0, dtype).spread(width)
        highest, probe = Variable(zeros - math.inf), Variable(zeros)
        with loop(0, keys) as key:
            row = load(scores + key * width, span)
            highest.value, probe.value = larger(highest.value, row), probe.value + row
        peak = larger(earlier, highest.value)
        shift = shift_for(peak)
        counts = any_lane((highest.value - shift > underflow) | (probe.value != probe.value))
        counts |= any_lane(peak == math.inf)
        with when(counts):
            total, added = Variable(load(state + width, span)), Variable(zeros)
            with when(any_lane((peak > earlier) & (earlier > -math.inf))):
                decay = exp_nonpositive(earlier - shift)
                total.value *= decay
                with loop(2, channels + 2) as row:
                    store(state + row * width, load(state + row * width, span) * decay, span)
            with loop(0, keys) as key:
                weights = exp_nonpositive(load(scores + key * width, span) - shift)
                store(scores + key * width, weights, span)
                added.value += weights
            store(state, peak, span)
            store(state + width, total.value + added.value, span)
        return counts

    @lanewise
    def normalize(state: Pointer, channels: Value, keys: Value) -> None:
        total = load(state + width, span)
        inverse = inverse_of(total, keys)
        with loop(2, channels + 2) as row:
            sums = state + row * width
            store(sums, normalized(load(sums, span), total, inverse, zero_nan), span)

    return fill, weigh, normalize


@lanewise
def _copy(out: Pointer, x: Pointer, stride: Value, step: Value, rows: Value, length: Value) -> None:
    with loop(0, rows) as row, loop(0, length) as i:
        store(out + row * length + i, load(x + row * stride + i * step))


def attention(spec: Attention, target: Target) -> Callable[..., int]:
    target, dtype, has_mask = target.with_tile(spec.vectors), spec.dtype, spec.has_mask
    width, tile_rows = target.tile_columns(dtype), target.tile_rows
    head_room, score_room = 2 * MAX_HEAD_SIZE * width, _MAX_KEYS * width
    multiply, transpose = panel_product(target, prefetching=False), transposer(target, dtype)
    fill, weigh, normalize = panel_stages(dtype, width, spec.zero_nan)
    is_hidden, extent = mask_probe(width), extent_finder(spec)

    def kernel(start: int, stop: int, args: Attention) -> int:
        adjust, keys, depth, channels = args.adjust, args.keys, args.depth, args.channels
        panels, states = scratch(args.q, head_room), scratch(args.q, head_room)
        scores, copied = scratch(args.q, score_room), scratch(args.q, _KEY_ROOM)
        key_offsets, channel_offsets = scratch(adjust, _MAX_KEYS), scratch(adjust, MAX_HEAD_SIZE)
        # Keys that lie across memory would crowd into a few cache sets.
        turns_keys = args.k_step != 1
        most_keys = min(_MAX_KEYS, _KEY_ROOM // max(depth, 1) & -8)
        block_keys = ceil_divide(keys + 1, ceil_divide(max(keys, 1), most_keys))
        unit = 8 if turns_keys else tile_rows
        block_keys = min(ceil_divide(block_keys, unit) * unit, most_keys)
        for key in range(block_keys):
            key_offsets[key] = key * (depth if turns_keys else args.k_stride)
        for channel in range(channels):
            channel_offsets[channel] = channel * args.v_step
        one_run = key_offsets

        for item in range(start, stop):
            blocks = ceil_divide(args.queries, args.block_queries)
            batch, block = quotient_and_remainder(item, blocks)
            matrix, shift, begin, query_end, key_end = extent(args, batch)
            first = begin + block * args.block_queries
            count = min(args.block_queries, query_end - first)
            q_matrix = args.q + (
                offset_at(args.q_batches, matrix) + (shift + first) * args.q_stride
            )
            k_matrix = args.k + (offset_at(args.k_batches, matrix) + shift * args.k_stride)
            v_matrix = args.v + (offset_at(args.v_batches, matrix) + shift * args.v_stride)
            for lane in range(0, count, width):
                panel, state = panels + lane * depth, states + lane * (channels + 2)
                fill(panel, depth if count - lane < width else 0, 0.0)
                used = min(width, count - lane)
                transpose(panel, width, q_matrix + lane * args.q_stride, args.q_stride, used, depth)
                fill(state, 1, -math.inf)
                fill(state + width, channels + 1, 0.0)

            for top in range(begin, key_end, block_keys):
                height = min(block_keys, key_end - top)
                block_of_keys = k_matrix + top * args.k_stride
                if turns_keys and args.k_stride == 1:
                    transpose(copied, depth, block_of_keys, args.k_step, depth, height)
                elif turns_keys:
                    _copy(copied, block_of_keys, args.k_stride, args.k_step, height, depth)
                block_of_keys = copied if turns_keys else block_of_keys
                for lane in range(0, count, width):
                    panel, state = panels + lane * depth, states + lane * (channels + 2)
                    left, right = first + lane, first + min(lane + width, count)
                    # The first key alone settles it for most blocks that are in view.
                    if (
                        has_mask
                        and is_hidden(adjust, scores, width, batch, top, top + 1, left, right)
                        and is_hidden(adjust, scores, width, batch, top, top + height, left, right)
                    ):
                        continue
                    multiply(
                        scores, width, False, block_of_keys, key_offsets, height, True, 1,
                        one_run, 1, depth, panel, panel,
                    )  # fmt: skip
                    call_closure(adjust, scores, width, batch, top, top + height, left, right)
                    if weigh(scores, height, state, channels):
                        multiply(
                            state + 2 * width, width, True, v_matrix + top * args.v_stride,
                            channel_offsets, channels, True, args.v_stride,
                            one_run, 1, height, scores, scores,
                        )  # fmt: skip

            for lane in range(0, count, width):
                state, used = states + lane * (channels + 2), min(width, count - lane)
                normalize(state, channels, keys)
                transpose(panels, channels, state + 2 * width, width, channels, used)
                left = shift + first + lane
                error = call_closure(
                    args.finish, panels, channels, matrix, left, left + used, 0, channels
                )
                if error:
                    return error
        return 0

    return kernel
