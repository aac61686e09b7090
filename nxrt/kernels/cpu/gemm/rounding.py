"""Rounds the left operand of a block-quantized product to int8."""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import across_add, across_maximum, rint
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, where
from nxrt.kernels.specs.gemm import RoundRuns

_SMALLEST_PEAK = 1e-30
"""Below this the reciprocal could overflow, so the run counts as zeros."""


def round_runs(spec: RoundRuns) -> Callable[..., int]:
    """The bytes come in the order in which shifts and masks take a word of weights apart."""
    size, per_byte = spec.size, spec.per_byte
    span, per_word = Span(size), 4 * per_byte
    order = [
        word + byte * per_byte + field
        for word in range(0, size, per_word)
        for field in range(per_byte)
        for byte in range(4)
    ]

    @lanewise
    def round_run(out: Pointer, x: Pointer) -> None:
        values = load(x, span)
        peak = across_maximum(abs(values))
        levels = rint(values * where(peak > _SMALLEST_PEAK, 127 / peak, 0))
        store(out, levels.to(DType.int8).shuffle(order), span)
        scale, after = peak / 127, (out + size).reinterpreted(DType.float32)
        store(after, scale)
        store(after + 1, scale * across_add(levels))

    def kernel(start: int, stop: int, args: RoundRuns) -> int:
        for run in range(start, stop):
            round_run(args.out + run * (size + 8), args.x + run * size)
        return 0

    return kernel
