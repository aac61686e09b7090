"""FlashAttention: tiles of keys and an online softmax, so no score reaches global memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from nxrt.kernels.cuda.operations import corner, exchange, find, thread_among
from nxrt.kernels.cuda.tracing import inlined, shared_array
from nxrt.kernels.specs.cuda import Attention, MergeParts

divide, exp, larger, multiply_add = map(find, ("divide", "exp", "larger", "multiply_add"))
quotient = find("quotient")


def _finisher(spec: Attention, generated: Any) -> Any:
    """Its `row` counts the queries of the whole batch."""
    finish, kind, zero_nan = generated.finish, spec.dtype.storage.type, spec.zero_nan

    @inlined
    def divide_and_finish(args: Attention, row: int, column: int, weighed: Any, total: Any) -> None:
        is_empty = args.keys == 0 or (zero_nan and not total > 0)
        finish(args, 0, row, column, kind(0) if is_empty else divide(weighed, total))

    return divide_and_finish


def attention(spec: Attention, generated: Any) -> Callable[..., None]:
    threads, lanes, each = spec.threads, spec.lanes, spec.each
    query, key, value = generated.query, generated.key, generated.value
    adjust, finish = generated.adjust, _finisher(spec, generated)
    kind, warps, halvings = spec.dtype.storage.type, threads // lanes, lanes.bit_length() - 1
    tile_shape, own_shape = (lanes, lanes + 1), (warps, lanes, each)
    sums_shape, loads = (warps, each, spec.room), lanes // warps

    def kernel(args: Attention) -> None:
        queries, keys, depth, width = args.queries, args.keys, args.depth, args.width
        batch, top, part = corner(queries, args.parts, warps * each, 1)
        share = quotient(keys + args.parts * lanes - 1, args.parts * lanes) * lanes
        warp, lane = thread_among(threads) // lanes, thread_among(lanes)
        top += warp * each
        tile = shared_array(tile_shape, kind)
        own = shared_array(own_shape, kind)
        sums = shared_array(sums_shape, kind)
        slots = shared_array(threads, np.uint64)
        peaks, totals = cuda.local.array(each, kind), cuda.local.array(each, kind)
        rescales, running = cuda.local.array(each, kind), cuda.local.array(each, kind)
        for q in range(each):
            peaks[q], totals[q] = kind(-math.inf), kind(0)
            for start in range(0, width, lanes):
                sums[warp, q, start + lane] = kind(0)

        for first in range(part * share, min(part * share + share, keys), lanes):
            for q in range(each):
                running[q] = kind(0)
            for start in range(0, depth, lanes):
                d, is_inside = min(start + lane, depth - 1), start + lane < depth
                for q in range(each):
                    x = query(args, batch, min(top + q, queries - 1), d)
                    own[warp, lane, q] = x if is_inside else kind(0)
                for i in range(loads):
                    x = key(args, batch, min(first + warp * loads + i, keys - 1), d)
                    tile[warp * loads + i, lane] = x if is_inside else kind(0)
                cuda.syncthreads()
                for i in range(lanes):
                    for q in range(each):
                        running[q] = multiply_add(own[warp, i, q], tile[lane, i], running[q])
                cuda.syncthreads()

            for q in range(each):
                row, column = min(top + q, queries - 1), min(first + lane, keys - 1)
                logit = adjust(args, batch, row, column, running[q])
                if first + lane >= keys:
                    logit = kind(-math.inf)
                highest = larger(peaks[q], logit)
                for i in range(halvings):
                    highest = larger(highest, exchange(slots, highest, 1 << i))
                # While every key so far is masked, there is no finite peak to subtract.
                shift = highest if highest > -math.inf else kind(0)
                weight, rescales[q] = exp(logit - shift), exp(peaks[q] - shift)
                peaks[q], totals[q] = highest, multiply_add(totals[q], rescales[q], weight)
                own[warp, lane, q] = weight

            for start in range(0, width, lanes):
                for i in range(loads):
                    row = first + warp * loads + i
                    x = value(args, batch, min(row, keys - 1), min(start + lane, width - 1))
                    tile[warp * loads + i, lane] = x if row < keys else kind(0)
                cuda.syncthreads()
                for q in range(each):
                    running[q] = sums[warp, q, start + lane] * rescales[q]
                for i in range(lanes):
                    for q in range(each):
                        running[q] = multiply_add(own[warp, i, q], tile[i, lane], running[q])
                for q in range(each):
                    sums[warp, q, start + lane] = running[q]
                cuda.syncthreads()

        for q in range(each):
            total = totals[q]
            for i in range(halvings):
                total += exchange(slots, total, 1 << i)
            if top + q < queries:
                row = batch * queries + top + q
                record = (row * args.parts + part) * (width + 2)
                if args.parts > 1 and lane == 0:
                    args.partial[record], args.partial[record + 1] = peaks[q], total
                for column in range(lane, width, lanes):
                    if args.parts > 1:
                        args.partial[record + 2 + column] = sums[warp, q, column]
                    else:
                        finish(args, row, column, sums[warp, q, column], total)

    return kernel


def merge_parts(spec: MergeParts, generated: Any) -> Callable[..., None]:
    """Flash-Decoding's second pass: it rescales each part's sums to the highest peak of all."""
    threads, kind, finish = spec.threads, spec.dtype.storage.type, _finisher(spec, generated)

    def kernel(args: MergeParts) -> None:
        i, width, parts = cuda.blockIdx.x * threads + thread_among(threads), args.width, args.parts
        if i < args.batch * args.queries * width:
            row = quotient(i, width)
            column, highest = i - row * width, kind(-math.inf)
            for part in range(row * parts, row * parts + parts):
                highest = larger(highest, args.partial[part * (width + 2)])
            shift = highest if highest > -math.inf else kind(0)
            total = weighed = kind(0)
            for part in range(row * parts, row * parts + parts):
                record = part * (width + 2)
                rescale = exp(args.partial[record] - shift)
                total = multiply_add(args.partial[record + 1], rescale, total)
                weighed = multiply_add(args.partial[record + 2 + column], rescale, weighed)
            finish(args, row, column, weighed, total)

    return kernel
