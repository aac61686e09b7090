"""Stores float32 weights in 16 bits where that loses nothing.

Most decoders are published in bfloat16 or float16, and exported as float32. Decoding reads every
weight for each token, so half the bytes take half the time.
"""

from __future__ import annotations

from typing import cast

import numpy as np

from nxrt.compiler.cpu.gemm.panels import HalfPanels
from nxrt.dtypes import Array, DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor

FEWEST_WEIGHTS = 1 << 16
"""Fewer would save too little to pay for a kernel of their own."""
_SAMPLE, _PIECE = 256, 1 << 18


def _fits_bfloat16(values: Array) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32)) & 0xFFFF


def _fits_float16(values: Array) -> bool:
    with np.errstate(all="ignore"):
        restored = values.astype(np.float16).astype(np.float32)
    return np.array_equal(restored.view(np.uint32), values.view(np.uint32))


def exact_half_type(x: Tensor, fewest: int = FEWEST_WEIGHTS) -> DType | None:
    """The 16-bit type that holds each bit of `x`, if that is a large float32 initializer."""
    if x.dtype is not DType.float32 or cast(int, x.size) < fewest:
        return None
    while isinstance(x, t.View | t.Reshape | t.Buffered | t.Tied):
        x = x.source
    if not isinstance(x, t.Constant):
        return None
    values = x.data.read().reshape(-1)
    sample = values[:: max(values.size // _SAMPLE, 1) | 1]
    # Whole numbers are masks and tables, which no decoder streams.
    if np.array_equal(sample, np.rint(sample)):
        return None
    for dtype, fits in ((DType.bfloat16, _fits_bfloat16), (DType.float16, _fits_float16)):
        pieces = (values[at : at + _PIECE] for at in range(0, values.size, _PIECE))
        if fits(sample) and all(map(fits, pieces)):
            return dtype
    return None


def half_panels(x: Tensor, width: int, fewest: int = FEWEST_WEIGHTS) -> HalfPanels | None:
    dtype = exact_half_type(x, fewest)
    return dtype and HalfPanels(width, dtype)
