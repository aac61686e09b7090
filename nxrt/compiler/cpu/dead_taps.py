"""Drops the taps of a convolution that only ever meet the padding.

DeepLab's atrous convolution of rate 36 keeps one tap of nine on a map of 33 x 33.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.formats import is_constant
from nxrt.compiler.rewrite.quantized import as_quantized
from nxrt.dtypes import DType
from nxrt.primitives.tensor import Conv
from nxrt.shape.dim import Dim
from nxrt.shape.window import Window


def _dead_taps(window: Window, length: Dim) -> tuple[int, int]:
    """How many taps at each end never leave the padding. Zero, if the sizes are free."""
    before, after, count = window.before, window.overhang(length), window.count
    if not (isinstance(before, int) and isinstance(after, int) and isinstance(count, int)):
        return 0, 0
    # Over all positions, a tap moves by `travel`. It is dead if it starts further out than that.
    travel, step = (count - 1) * window.stride, window.dilation
    first, last = (max(min(n // step, -((travel - n) // step)), 0) for n in (before, after))
    return (first, last) if count and first + last < window.size else (0, 0)


def without_dead_taps(x: Conv) -> Conv:
    """A weight that is not finite makes a NaN of the padding, so then all taps stay."""
    (image, weights), windows = x.inputs, []
    dead = list(map(_dead_taps, x.windows, image.shape[2:]))
    if not any(map(any, dead)) or x.dtype is not DType.float32 or not is_constant(weights):
        return x
    if as_quantized(weights) is not None or not np.isfinite(p.value_of(weights)).all():
        return x
    for axis, (window, (first, last)) in enumerate(zip(x.windows, dead, strict=True), 2):
        size, step = window.size - first - last, window.dilation
        weights = p.narrow(weights, axis, first, size)
        before, after = window.before - first * step, window.after - last * step
        windows.append(replace(window, size=size, before=before, after=after))
    return replace(x, inputs=(image, weights), windows=tuple(windows))
