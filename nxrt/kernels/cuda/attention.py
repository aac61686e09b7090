"""Attention over tiles of keys with a running softmax, so that no score reaches global memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from nxrt.dtypes import DType
from nxrt.kernels.cuda.matmul import corner
from nxrt.kernels.cuda.operations import exchange, find
from nxrt.kernels.cuda.tracing import shared_array

divide, exp, larger, multiply_add = map(find, ("divide", "exp", "larger", "multiply_add"))


def attention(
    generated: Any, *, threads: int, lanes: int, room: int, dtype: DType, zero_nan: bool
) -> Callable[..., None]:
    """Each warp takes a query, and each lane a key of the tile, which the block's warps share.

    `room` bounds the width of the values, and is a multiple of `lanes`.
    """
    query, key, value = generated.query, generated.key, generated.value
    adjust, finish = generated.adjust, generated.finish
    kind, warps, halvings = dtype.storage.type, threads // lanes, lanes.bit_length() - 1
    tile_shape, own_shape, sums_shape = (lanes, lanes + 1), (warps, lanes), (warps, room)

    def kernel(arguments: Any) -> None:
        queries, keys, depth, width = arguments[0], arguments[1], arguments[2], arguments[3]
        batch, top, _ = corner(queries, 1, warps, 1)
        warp, lane = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes
        row = min(top + warp, queries - 1)
        tile = shared_array(tile_shape, kind)
        own = shared_array(own_shape, kind)
        sums = shared_array(sums_shape, kind)
        slots = shared_array(threads, np.uint64)
        for start in range(0, width, lanes):
            sums[warp, start + lane] = kind(0)
        peak, total = kind(-math.inf), kind(0)

        for first in range(0, keys, lanes):
            score = kind(0)
            for start in range(0, depth, lanes):
                d = min(start + lane, depth - 1)
                own[warp, lane] = query(arguments, batch, row, d)
                for i in range(warp, lanes, warps):
                    tile[i, lane] = key(arguments, batch, min(first + i, keys - 1), d)
                cuda.syncthreads()
                for i in range(min(lanes, depth - start)):
                    score = multiply_add(own[warp, i], tile[lane, i], score)
                cuda.syncthreads()

            logit = adjust(arguments, batch, row, min(first + lane, keys - 1), score)
            if first + lane >= keys:
                logit = kind(-math.inf)
            highest = larger(peak, logit)
            for i in range(halvings):
                highest = larger(highest, exchange(slots, highest, 1 << i))
            # While every key so far is masked, there is no finite peak to subtract.
            shift = highest if highest > -math.inf else kind(0)
            weight, rescale = exp(logit - shift), exp(peak - shift)
            peak, total = highest, multiply_add(total, rescale, weight)
            own[warp, lane] = weight

            for start in range(0, width, lanes):
                column = min(start + lane, width - 1)
                for i in range(warp, lanes, warps):
                    tile[i, lane] = value(arguments, batch, min(first + i, keys - 1), column)
                cuda.syncthreads()
                weighted = sums[warp, start + lane] * rescale
                for i in range(min(lanes, keys - first)):
                    weighted = multiply_add(own[warp, i], tile[i, lane], weighted)
                sums[warp, start + lane] = weighted
                cuda.syncthreads()

        for i in range(halvings):
            total += exchange(slots, total, 1 << i)
        is_empty = keys == 0 or (zero_nan and not total > 0)
        if top + warp < queries:
            for column in range(lane, width, lanes):
                result = kind(0) if is_empty else divide(sums[warp, column], total)
                finish(arguments, batch, row, column, result)

    return kernel
