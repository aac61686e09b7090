"""FlashAttention: tiles of keys and an online softmax, so no score reaches global memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from nxrt.kernels.cuda.operations import corner, exchange, find, thread_among
from nxrt.kernels.cuda.tracing import shared_array
from nxrt.kernels.specs.cuda import Attention

divide, exp, larger, multiply_add = map(find, ("divide", "exp", "larger", "multiply_add"))


def attention(spec: Attention, generated: Any) -> Callable[..., None]:
    threads, lanes, each, zero_nan = spec.threads, spec.lanes, spec.each, spec.zero_nan
    query, key, value = generated.query, generated.key, generated.value
    adjust, finish = generated.adjust, generated.finish
    kind, warps, halvings = spec.dtype.storage.type, threads // lanes, lanes.bit_length() - 1
    tile_shape, own_shape = (lanes, lanes + 1), (warps, lanes, each)
    sums_shape, loads = (warps, each, spec.room), lanes // warps

    def kernel(args: Attention) -> None:
        queries, keys, depth, width = args.queries, args.keys, args.depth, args.width
        batch, top, _ = corner(queries, 1, warps * each, 1)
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

        for first in range(0, keys, lanes):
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
            is_empty = keys == 0 or (zero_nan and not total > 0)
            if top + q < queries:
                for column in range(lane, width, lanes):
                    result = kind(0) if is_empty else divide(sums[warp, q, column], total)
                    finish(args, batch, top + q, column, result)

    return kernel
