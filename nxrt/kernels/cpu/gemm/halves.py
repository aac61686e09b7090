"""Products with float32 weights that are stored in 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import panel_product
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.scratch import scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, branch, loop
from nxrt.kernels.math.narrow import widened
from nxrt.kernels.specs.gemm import MatmulHalves
from nxrt.target import Target

_STEP = 32
"""The halves in a cache line."""


def widen_panel(out: Pointer, panel: Pointer, dtype: DType, count: Value, width: int) -> None:
    """Copies `count` halves, in lines of `width`, as float32."""
    step = max(_STEP // width, 1) * width
    whole = count - count % step
    with loop(0, whole, step) as i:
        store(out + i, widened(load(panel + i, Span(step)), dtype), Span(step))
    with loop(whole, count, width) as i:
        store(out + i, widened(load(panel + i, Span(width)), dtype), Span(width))


def half_panel_product(spec: MatmulHalves, target: Target) -> Callable[..., None]:
    """Like `panel_product`. Widening in registers would take the ports that many rows need."""
    short = replace(target, tile_heights=(spec.few_rows,) * len(target.tile_heights))
    in_registers = panel_product(short, True, (spec.left, spec.right))
    from_copy, width = panel_product(target, True), target.tile_columns(spec.dtype)

    @lanewise
    def multiply(*arguments: Any) -> None:
        *rows, runs, length, panel, next_panel, out, addends = arguments
        sums, row_count = rows[0], rows[5]
        with branch(row_count <= spec.few_rows) as (few, many):
            with few:
                in_registers(*rows, runs, length, panel, next_panel)
            with many:
                copy = scratch(sums, target.panel_bytes // spec.dtype.itemsize)
                widen_panel(copy, panel, spec.right, runs * length * width, width)
                from_copy(*rows, runs, length, copy, next_panel, out, addends)

    return multiply
