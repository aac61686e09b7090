"""The running softmax that both attention kernels keep while blocks of keys go by."""

from __future__ import annotations

import math

from nxrt.kernels.lanewise import lanewise
from nxrt.kernels.values import Value, where


@lanewise
def shift_for(peak: Value) -> Value:
    """While every score so far is masked out, the weights must come to 0, not NaN."""
    return where(peak > -math.inf, peak, 0)


def normalized(sums: Value, total: Value, inverse: Value, zero_nan: bool) -> Value:
    return where(total > 0, sums * inverse, 0) if zero_nan else sums * inverse


def inverse_of(total: Value, keys: Value) -> Value:
    """With no keys at all the result is an empty sum, 0."""
    return where(keys > 0, 1 / total, 0)
