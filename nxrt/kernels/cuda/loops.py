"""Kernels for fused maps, gathers and reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from nxrt.dtypes import DType
from nxrt.kernels.cuda.places import thread_among
from nxrt.kernels.cuda.tracing import shared_array


def elements(generated: Any, *, threads: int, each: int, dtype: DType) -> Callable[..., None]:
    """Neighbouring threads take neighbouring elements, `each` of them in turn.

    A thread stores nothing until it has all its values, so that their loads overlap.
    """
    compute, put, kind = generated.compute, generated.put, dtype.storage.type

    def kernel(arguments: Any) -> None:
        count = arguments[0]
        first = cuda.blockIdx.x * (threads * each) + thread_among(threads)
        values = cuda.local.array(each, kind)
        for i in range(each):
            values[i] = compute(arguments, min(first + i * threads, count - 1))
        for i in range(each):
            if first + i * threads < count:
                put(arguments, first + i * threads, values[i])

    return kernel


def rows(generated: Any, *, threads: int, lanes: int) -> Callable[..., None]:
    """`lanes` threads share each row: they fold it together, and then write it.

    Spare threads repeat the last row and write nothing, since every thread must meet each barrier.
    """
    run_row = generated.run_row

    def kernel(arguments: Any) -> None:
        count, thread = arguments[0], thread_among(threads)
        slots = shared_array(threads, np.uint64)
        row = cuda.blockIdx.x * (threads // lanes) + thread // lanes
        run_row(arguments, min(row, count - 1), thread % lanes, row < count, slots)

    return kernel
