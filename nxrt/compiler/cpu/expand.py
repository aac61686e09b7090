"""Rewrites products and convolutions into the forms that the CPU's kernels take."""

from __future__ import annotations

from typing import cast

from nxrt import primitives as p
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape.dim import product
from nxrt.target import Target

_NARROW_COLUMNS = 3
"""With no more columns than this, a tile would be nearly empty: sum along the rows instead."""


def _matmul(x: t.MatMul) -> Tensor:
    a, b = (p.cast(source, x.dtype.compute) for source in x.inputs)
    if isinstance(columns := x.shape[-1], int) and columns <= _NARROW_COLUMNS:
        b = buffered(p.move_axis(b, -1, -2), dense_axes=1)
        b = p.unsqueeze(b, range(x.batch_rank, x.rank - 1))
        return p.cast(p.reduce("add", p.unsqueeze(a, [-2]) * b, [-1], keep=False), x.dtype)
    operands = buffered(a, dense_axes=1), buffered(b, whole_axes=2)
    return p.cast(t.MatMul(a.dtype, x.shape, operands, x.batch_rank, 1), x.dtype)


def _convolution(x: t.Conv) -> Tensor:
    """With channels last and the padding in place, each patch is a few runs of memory."""
    image, weights = (p.move_axis(p.cast(s, x.dtype.compute), 1, -1) for s in x.inputs)
    patches = p.sliding_windows(image, 1, x.windows, dense=True)
    groups, rank = x.groups, len(x.windows)
    filters, *window, channels = weights.shape
    filters = cast(int, filters) // groups
    space = patches.shape[: rank + 1]
    patches = p.reshape(patches, (*patches.shape[:-1], groups, channels))
    if channels == 1 and groups > 1:
        weights = p.reshape(weights, (groups, filters, *window))
        weights = buffered(p.transpose(weights, (*range(2, rank + 2), 0, 1)), dense_axes=rank + 2)
        y = p.reduce("add", patches * weights, range(rank + 1, 2 * rank + 1))
    else:
        weights = p.move_axis(
            p.reshape(weights, (groups, filters, product(window) * channels)), 1, 2
        )
        operands = p.move_axis(patches, -2, 0), buffered(weights, whole_axes=2)
        y = p.move_axis(
            t.MatMul(image.dtype, (groups, *space, filters), operands, 1, rank + 1), 0, -2
        )
    return p.cast(p.move_axis(p.reshape(y, (*space, groups * filters)), -1, 1), x.dtype)


def expand_for_cpu(target: Target, x: Tensor) -> Tensor | None:
    if isinstance(x, t.MatMul):
        return _matmul(x)
    return _convolution(x) if isinstance(x, t.Conv) else None
