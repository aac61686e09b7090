"""The `convolve_in_planes` pass: convolutions that run faster with pixels in the lanes.

A product has filters in its lanes, and writes the channels last. That wastes lanes on few filters,
and where the result must be planar (NCHW), transposing it can cost more than computing it.
Such a convolution becomes a plain sum over a planar image, and so a generated loop nest:

    y[n, g, f, *position] = sum(x[n, g, c, *(position + tap)] * w[g, c, *tap, f] for c, tap)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from nxrt import primitives as p
from nxrt.compiler.cpu.dead_taps import without_dead_taps
from nxrt.compiler.cpu.gemm.int16 import int16_speedup
from nxrt.compiler.cpu.image_layouts import has_channels_last
from nxrt.compiler.rewrite.quantized import as_quantized
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.compiler.rewrite.windows import PlanarSum
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.target import Target

_FEW_FILTERS = 7
_SMALL_DEPTH = 96
_SHORT_RUN = 7
"""With no more contiguous terms than this, a product spends its time between the runs."""
_MOST_STRIDED = 4
"""Longer strides would gather, and with longer windows the loops would vectorise the taps."""


def _planar(x: Tensor) -> Tensor:
    assert isinstance(x, t.Conv)
    x = without_dead_taps(x)
    (image, weights), rank = x.inputs, len(x.windows)
    filters, channels, *window = cast(tuple[int, ...], weights.shape)
    weights = p.reshape(weights, (x.groups, filters // x.groups, channels, *window))
    weights = p.move_axis(buffered(p.move_axis(weights, 1, -1), dense_axes=rank + 3), -1, 1)
    weights = p.unsqueeze(weights, range(2, rank + 2))
    shape = (x.shape[0], x.groups, filters // x.groups, *x.shape[2:], channels, *window)
    positions, taps = range(3, rank + 3), range(rank + 4, 2 * rank + 4)
    steps = [{0: 1}, {1: channels, rank + 3: 1}, *({axis: 1} for axis in (*positions, *taps))]
    is_pointwise = math.prod(window) == 1
    patches = p.sliding_windows(image, 2, x.windows, dense=not is_pointwise)
    if is_pointwise:
        # Without gaps between them, all the pixels make one loop.
        patches = buffered(patches, dense_axes=2 * rank)
    terms = p.view(patches, shape, steps) * weights
    axes = tuple(axis for axis in range(rank + 3, len(shape)) if shape[axis] != 1)
    kept = (*shape[: rank + 3], *(1,) * (rank + 1))
    return p.reshape(PlanarSum(x.dtype, kept, (terms,), "add", axes) if axes else terms, x.shape)


def _pays(x: t.Conv, is_channels_last: bool, is_alone: bool, target: Target) -> bool:
    """`is_alone` says that no other product gives the image or wants the result channels last."""
    image, weights = x.inputs
    filters, channels = cast(tuple[int, ...], weights.shape[:2])
    if x.dtype is not DType.float32 or (channels == 1 and x.groups > 1) or 0 in (filters, channels):
        return False
    along, taps = x.windows[-1], math.prod(window.size for window in x.windows)
    if taps > 1 and along.stride > 1 and max(along.stride, along.size) > _MOST_STRIDED:
        return False
    length = dim.product(x.shape[2:]) if taps == 1 else along.count
    if dim.bounds(length)[1] < 2 * target.lanes(x.dtype) or as_quantized(image) is not None:
        return False
    if filters // x.groups <= _FEW_FILTERS:
        # An image that needs no padding would be copied only to change its layout.
        return not (is_channels_last and taps == 1 and x.groups == 1)
    run = channels * (along.size if along.dilation == x.groups == 1 else 1)
    is_thin = channels * taps <= _SMALL_DEPTH or run <= _SHORT_RUN
    keeps_floats = int16_speedup(target, filters // x.groups, channels * taps // run, run) == 1
    return is_thin and is_alone and keeps_floats and not is_channels_last


def convolve_in_planes(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    order = walk(outputs)
    if not any(isinstance(x, t.Conv) for x in order):
        return list(outputs)
    upstream = set(walk(x.source for x in order if isinstance(x, t.Conv | t.MatMul)))
    downstream: set[Tensor] = set()
    channels_last: set[Tensor] = set()
    chosen: set[Tensor] = set()
    for x in order:
        if any(isinstance(y, t.Conv) or y in downstream for y in x.inputs):
            downstream.add(x)
        is_alone = x not in upstream and x not in downstream
        if isinstance(x, t.Conv) and _pays(x, x.source in channels_last, is_alone, target):
            chosen.add(x)
        elif has_channels_last(x, channels_last):
            channels_last.add(x)
    return rewrite(outputs, _planar, only=chosen) if chosen else list(outputs)
