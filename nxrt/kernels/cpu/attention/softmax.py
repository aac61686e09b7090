"""Pieces of the online softmax that the attention kernels share."""

from __future__ import annotations

import math
from collections.abc import Callable

from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import active_or, call_closure, load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, any_lane, loop, where


@lanewise
def shift_for(peak: Value) -> Value:
    """While every score so far is masked out, the weights must come to 0, not NaN."""
    return where(peak > -math.inf, peak, 0)


def normalized(sums: Value, total: Value, inverse: Value, zero_nan: bool) -> Value:
    return where(total > 0, sums * inverse, 0) if zero_nan else sums * inverse


def inverse_of(total: Value, keys: Value) -> Value:
    """With no keys at all the result is an empty sum, 0."""
    return where(keys > 0, 1 / total, 0)


def mask_probe(lanes: int) -> Callable[..., Value]:
    @lanewise
    def is_hidden(
        adjust: Pointer, scores: Pointer, stride: Value, batch: Value,
        top: Value, bottom: Value, left: Value, right: Value,
    ) -> Value:  # fmt: skip
        """Whether a mask hides a whole block, found by adjusting scores of zero."""
        zero, count = top.constant(0, scores.dtype), right - left
        with loop(0, bottom - top) as row, loop(0, count, lanes) as column:
            store(scores + (row * stride + column), zero, Span(lanes))
        call_closure(adjust, scores, stride, batch, top, bottom, left, right)
        shown = Variable((zero != 0).spread(lanes))
        with loop(0, bottom - top) as row, loop(0, count, lanes) as column:
            logits = load(scores + (row * stride + column), Span(lanes))
            shown.value |= (
                active_or(logits, zero - math.inf, Span(lanes, count - column)) != -math.inf
            )
        return ~any_lane(shown.value)

    return is_hidden
