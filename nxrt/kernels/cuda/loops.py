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
    run_row, threads, are_columns = generated.run_row, spec.threads, spec.are_columns
    most = threads.bit_length() - 1

    def kernel(args: Rows) -> None:
        thread, halvings = thread_among(threads), args.halvings
        in_block = threads >> halvings
        slots = shared_array(threads, np.uint64)
        if are_columns:
            row, lane, spacing = thread & (in_block - 1), thread >> (most - halvings), in_block
        else:
            row, lane, spacing = thread >> halvings, thread & ((1 << halvings) - 1), 1
        row += cuda.blockIdx.x * in_block
        run_row(args, min(row, args.count - 1), row < args.count, lane, halvings, spacing, slots)

    return kernel
