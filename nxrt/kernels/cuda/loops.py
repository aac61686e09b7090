"""Kernels for fused maps, gathers and reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from nxrt.kernels.cuda.operations import thread_among
from nxrt.kernels.cuda.tracing import shared_array
from nxrt.kernels.specs.cuda import Elements, Rows


def elements(spec: Elements, generated: Any) -> Callable[..., None]:
    """A thread stores nothing until it has all its values, so that their loads overlap."""
    compute, put, kind = generated.compute, generated.put, spec.dtype.storage.type
    threads, each = spec.threads, spec.each

    def kernel(args: Elements) -> None:
        first = cuda.blockIdx.x * (threads * each) + thread_among(threads)
        values = cuda.local.array(each, kind)
        for i in range(each):
            values[i] = compute(args, min(first + i * threads, args.count - 1))
        for i in range(each):
            if first + i * threads < args.count:
                put(args, first + i * threads, values[i])

    return kernel


def rows(spec: Rows, generated: Any) -> Callable[..., None]:
    """Spare threads repeat the last row and write nothing, since all must meet each barrier."""
    run_row, threads, lanes = generated.run_row, spec.threads, spec.lanes

    def kernel(args: Rows) -> None:
        thread = thread_among(threads)
        slots = shared_array(threads, np.uint64)
        row = cuda.blockIdx.x * (threads // lanes) + thread // lanes
        run_row(args, min(row, args.count - 1), thread % lanes, row < args.count, slots)

    return kernel
