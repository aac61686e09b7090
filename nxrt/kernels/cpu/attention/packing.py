"""Bookkeeping for sequences that lie end to end. The ops have checked every index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.kernels.dsl.iteration import vectors
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value
from nxrt.target import Target


def owners(target: Target) -> Callable[..., int]:
    def kernel(start: int, stop: int, out: Any, offsets: Any) -> int:
        for sequence in range(start, stop):
            for token in range(offsets[sequence], offsets[sequence + 1]):
                out[token] = sequence
        return 0

    return kernel


def fill_slots(target: Target) -> Callable[..., int]:
    """Writes each token to its slot, unless that is -1. An item is a head, so the last one wins."""

    @lanewise
    def copy(out: Pointer, x: Pointer, width: Value) -> None:
        for i, span in vectors(0, width, 16 // x.dtype.itemsize):
            store(out + i, load(x + i, span), span)

    def kernel(
        start: int, stop: int, cache: Any, new: Any, slots: Any, tokens: int, heads: int, width: int
    ) -> int:
        for token in range(tokens):
            if slots[token] >= 0:
                out = cache + (slots[token] * heads + start) * width
                copy(out, new + (token * heads + start) * width, (stop - start) * width)
        return 0

    return kernel
