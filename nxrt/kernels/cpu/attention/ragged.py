"""Attention within sequences of different lengths, whose keys may lie in scattered pages.

A row is one query head of one token, and an item is a tile of one sequence's rows that share
a key head. It widens each block of keys and values once, for all of them. Many rows go through
the stages of `tiled.py`, and a few through those of `decoding.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels import math as vector_math
from nxrt.kernels.cpu.attention.decoding import row_stages
from nxrt.kernels.cpu.attention.tiled import panel_stages
from nxrt.kernels.cpu.gemm.tile import panel_product
from nxrt.kernels.cpu.transpose import transposer
from nxrt.kernels.dsl.arithmetic import minimum, quotient_and_remainder
from nxrt.kernels.dsl.iteration import vectors
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, prefetch, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, repeat_while, when, where
from nxrt.kernels.math.narrow import widened
from nxrt.kernels.specs.attention import RaggedAttention
from nxrt.target import MAX_HEAD_SIZE, Target

_FLOAT = DType.float32
_MAX_KEYS = 48
_KEY_ROOM = 8192
"""Elements for one block of keys, and again for its values."""
_FETCH_AHEAD = 4


@lanewise
def _sequence_of(tile: Value, offsets: Pointer, batch: Value, group: Value, rows: Value) -> Any:
    """A tile's sequence, and its number within that.

    Sequence `s` starts at tile `s + offsets[s] * group // rows`, which leaves each one enough.
    """

    def first_tile(sequence: Value) -> Value:
        return sequence + load(offsets + sequence) * group // rows

    low, high = Variable(tile.constant(0)), Variable(batch)
    with repeat_while(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) >> 1
        is_reached = first_tile(middle) <= tile
        low.value = where(is_reached, middle, low.value)
        high.value = where(is_reached, high.value, middle)
    return low.value, tile - first_tile(low.value)


def _gathering(dtype: DType, lanes: int, paged: bool) -> tuple[Callable[..., Any], ...]:
    @lanewise
    def locate(
        slots: Pointer, places: Pointer, table: Pointer, page_size: Value, top: Value, end: Value
    ) -> Value:
        """Lists the slot and the position of each key that is mapped, and gives their count.

        Without pages, `table` points at the slot of the sequence's first key.
        """
        count = Variable(top.constant(0))
        page, offset = map(Variable, quotient_and_remainder(top, page_size))
        with loop(top, end) as place:
            if paged:
                slot = load(table + page.value) * page_size + offset.value
                turns = offset.value + 1 == page_size
                page.value += turns.to(DType.int64)
                offset.value = where(turns, 0, offset.value + 1)
            else:
                slot = load(table) + place
            with when(slot >= 0):
                store(slots + count.value, slot)
                store(places + count.value, place)
                count.value += 1
        return count.value

    @lanewise
    def gather(
        out: Pointer, x: Pointer, stride: Value, slots: Pointer, count: Value, width: Value
    ) -> None:
        with loop(0, count) as key:
            row = x + load(slots + key) * stride
            upcoming = x + load(slots + minimum(key + _FETCH_AHEAD, count - 1)) * stride
            with loop(0, width, 64 // dtype.itemsize) as i:
                prefetch(upcoming + i)
            for i, span in vectors(0, width, lanes, 2):
                store(out + (key * width + i), widened(load(row + i, span), dtype), span)

    return locate, gather


def _masking(
    lanes: int, width: int, softcap: float, biased: bool
) -> tuple[Callable[..., Any], ...]:
    """A query sees the keys from `before` positions ahead of its own to `after` behind it."""

    def logits(scores: Value, query: Value, key: Value, before: Value, after: Value) -> Value:
        if softcap:
            scores = vector_math.tanh(scores * (1 / softcap)) * softcap
        ahead = query.to(DType.int32) - key.to(DType.int32)
        is_visible = (ahead <= before.to(DType.int32)) & (ahead >= -after.to(DType.int32))
        return where(is_visible, scores, -math.inf)

    @lanewise
    def mask_panel(
        scores: Pointer, queries: Pointer, places: Pointer, count: Value,
        before: Value, after: Value, bias: Pointer, bias_stride: Value, used: Value,
    ) -> None:  # fmt: skip
        span = Span(width)
        own = load(queries, span)
        with loop(0, count) as key:
            row, place = load(scores + key * width, span), load(places + key)
            if biased:
                row += load(bias + place * bias_stride, Span(width, used))
            store(scores + key * width, logits(row, own, place, before, after), span)

    @lanewise
    def mask_row(
        scores: Pointer, query: Value, places: Pointer, count: Value, before: Value, after: Value
    ) -> None:
        span = Span(lanes)
        with loop(0, count, lanes) as key:
            row, keys = load(scores + key, span), load(places + key, span)
            store(scores + key, logits(row, query, keys, before, after), span)

    return mask_panel, mask_row


def ragged_attention(spec: RaggedAttention, target: Target) -> Callable[..., int]:
    lanes, tile_rows = target.lanes(_FLOAT), spec.tile_rows
    target = target.with_tile(min(target.tile_vectors, 32 // lanes))
    width = target.tile_columns(_FLOAT)
    head_room, score_room = tile_rows * (MAX_HEAD_SIZE + 2), _MAX_KEYS * width
    few_rows = width // 2 if spec.paged and not spec.biased else 0
    multiply, transpose = panel_product(target, prefetching=False), transposer(target, _FLOAT)
    fill, weigh_panel, normalize_panel = panel_stages(_FLOAT, width, zero_nan=False)
    score, weigh_row, mix, clear, normalize_row = row_stages(_FLOAT, lanes, zero_nan=False)
    locate, gather = _gathering(spec.cache_type, lanes, spec.paged)
    mask_panel, mask_row = _masking(lanes, width, spec.softcap, spec.biased)

    def kernel(start: int, stop: int, args: RaggedAttention) -> int:
        q, table, offsets = args.q, args.table, args.offsets
        heads, group, depth, channels = args.heads, args.group, args.depth, args.channels
        panels, states = scratch(q, head_room), scratch(q, head_room)
        keys, values, scores = scratch(q, _KEY_ROOM), scratch(q, _KEY_ROOM), scratch(q, score_room)
        peaks, totals, queries = scratch(q, width), scratch(q, width), scratch(table, tile_rows)
        slots, places = scratch(table, _MAX_KEYS), scratch(table, _MAX_KEYS)
        key_offsets, channel_offsets = scratch(table, _MAX_KEYS), scratch(table, MAX_HEAD_SIZE)
        block_keys = min(_MAX_KEYS, _KEY_ROOM // max(depth, channels))
        for key in range(block_keys):
            key_offsets[key], places[key] = key * depth, 0
        for channel in range(channels):
            channel_offsets[channel] = channel
        one_run = key_offsets

        for item in range(start, stop):
            head, tile = quotient_and_remainder(item, args.tiles)
            sequence, tile = _sequence_of(tile, offsets, args.batch, group, tile_rows)
            length, first = offsets[sequence + 1] - offsets[sequence], tile * tile_rows
            count, past = min(tile_rows, length * group - first), args.pasts[sequence]
            if count <= 0:
                continue
            corner = (head * offsets[args.batch] + offsets[sequence]) * group + first
            own_bias = sequence * args.bias_batch_stride + head * args.bias_head_stride + first
            by_row = count <= few_rows
            for row in range(count if by_row else (count + width - 1) & -width):
                token, member = quotient_and_remainder(first + min(row, count - 1), group)
                sink, lane = args.sinks[head * group + member], row % width
                queries[row] = past + token
                peaks[lane], totals[lane] = sink, sink != -math.inf
                state = states + (row - lane) * (channels + 2)
                if by_row:
                    clear(states + row * MAX_HEAD_SIZE, channels)
                else:
                    state[lane], state[width + lane] = peaks[lane], totals[lane]
            for lane in range(0, 0 if by_row else count, width):
                panel, used = panels + lane * depth, min(width, count - lane)
                fill(panel, depth if used < width else 0, 0.0)
                transpose(panel, width, q + (corner + lane) * depth, depth, used, depth)
                fill(states + (lane * (channels + 2) + 2 * width), channels, 0.0)

            end = min(queries[count - 1] + args.after + 1, past + length)
            for top in range(max(queries[0] - args.before, 0), end, block_keys):
                bottom = min(top + block_keys, end)
                own_pages = table + sequence * args.pages
                height = locate(slots, places, own_pages, args.page_size, top, bottom)
                gather(keys, args.k + head * depth, heads * depth, slots, height, depth)
                gather(values, args.v + head * channels, heads * channels, slots, height, channels)
                for row in range(count if by_row and height else 0):
                    score(scores, q + (corner + row) * depth, keys, depth, height, depth)
                    mask_row(scores, queries[row], places, height, args.before, args.after)
                    peaks[row], decay, added = weigh_row(scores, height, peaks[row])
                    totals[row] = totals[row] * decay + added
                    sums = states + row * MAX_HEAD_SIZE
                    mix(sums, decay, scores, values, channels, height, channels)
                for lane in range(0, count if height and not by_row else 0, width):
                    panel, state = panels + lane * depth, states + lane * (channels + 2)
                    multiply(
                        scores, width, False, keys, key_offsets, height, True, 1,
                        one_run, 1, depth, panel, panel,
                    )  # fmt: skip
                    mask_panel(
                        scores, queries + lane, places, height, args.before, args.after,
                        args.bias + (own_bias + lane), args.bias_key_stride, count - lane,
                    )  # fmt: skip
                    if weigh_panel(scores, height, state, channels):
                        multiply(
                            state + 2 * width, width, True, values, channel_offsets, channels,
                            True, channels, one_run, 1, height, scores, scores,
                        )  # fmt: skip

            for row in range(count if by_row else 0):
                sums, out = states + row * MAX_HEAD_SIZE, args.y + (corner + row) * channels
                normalize_row(sums, totals[row], channels, length)
                for channel in range(channels):
                    out[channel] = sums[channel]
            for lane in range(0, 0 if by_row else count, width):
                state, out = states + lane * (channels + 2), args.y + (corner + lane) * channels
                normalize_panel(state, channels, length)
                used = min(width, count - lane)
                transpose(out, channels, state + 2 * width, width, channels, used)
        return 0

    return kernel
