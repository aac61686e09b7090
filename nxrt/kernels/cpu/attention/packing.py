"""Bookkeeping for sequences that lie end to end. The ops have checked every index."""

from __future__ import annotations

from nxrt.kernels.dsl.iteration import vectors
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value
from nxrt.kernels.specs.attention import FillSlots, Owners


def owners(start: int, stop: int, args: Owners) -> int:
    for sequence in range(start, stop):
        for token in range(args.offsets[sequence], args.offsets[sequence + 1]):
            args.out[token] = sequence
    return 0


@lanewise
def _copy(out: Pointer, x: Pointer, width: Value) -> None:
    for i, span in vectors(0, width, 16 // x.dtype.itemsize):
        store(out + i, load(x + i, span), span)


def fill_slots(start: int, stop: int, args: FillSlots) -> int:
    for token in range(args.tokens):
        if args.slots[token] >= 0:
            out = args.cache + (args.slots[token] * args.heads + start) * args.width
            new = args.new + (token * args.heads + start) * args.width
            _copy(out, new, (stop - start) * args.width)
    return 0
