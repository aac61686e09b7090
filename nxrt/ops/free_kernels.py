"""Convolutions whose weights are fed with free sizes, as a tracker's template is.

The usual forms are planned around the numbers of filters, channels and taps. These take them as
run-time sizes, so one variant serves all weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered, fixed_shape
from nxrt.shape import dim
from nxrt.shape.dim import Shape, product
from nxrt.shape.guards import assume, pin, require
from nxrt.shape.rules import dense_strides
from nxrt.shape.window import Window

_FEW_FILTERS = 3
"""Up to this many in a group, each number gets a variant: dot products then beat a wide tile."""


def convolve(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """`p.convolve`, for weights of any shape.

    With channels last, the taps of the last axis are one run of memory, which is a row of a
    matrix. Each tap of the other axes is a product of its own, and those are then added up.
    """
    if fixed_shape(weights) is not None:
        return p.convolve(x, weights, windows, groups)
    if groups < 1:
        raise ShapeError(f"it cannot have {groups} groups")
    (filters, channels, *sizes), batch, space = weights.shape, x.shape[0], x.shape[2:]
    problem = "{} filters do not divide into {} groups"
    require(dim.equal(filters % groups, 0), problem, filters, groups)
    if not (dim.varies(filters) or assume(dim.less(_FEW_FILTERS * groups, filters))):
        filters = pin(filters)
        weights = p.with_shape(weights, (filters, channels, *sizes))
    x = p.with_shape(x, (batch, channels * groups, *space), "the input")
    rank, counts = len(windows), [w.count for w in windows]
    margins = [
        (w.before, (w.count - 1) * w.stride + (size - 1) * w.dilation + 1 - w.before - length)
        for w, size, length in zip(windows, sizes, space, strict=True)
    ]
    image = p.reshape(p.cast(x, x.dtype.compute), (batch, groups, channels, *space))
    image = p.transpose(image, (1, 0, *range(3, 3 + rank), 2))
    margins = [(before, dim.maximum(after, 0)) for before, after in margins]
    image = p.pad_or_crop(image, [(0, 0), (0, 0), *margins, (0, 0)])
    image = buffered(image, dense_axes=image.rank)

    apart = rank - (windows[-1].dilation == 1)
    depth, strides = product(sizes[apart:]) * channels, dense_strides(image.shape)
    steps = {0: strides[0], 1 + apart: strides[1], 2 + apart + rank: 1}
    steps |= {1 + d: w.dilation * strides[2 + d] for d, w in enumerate(windows[:apart])}
    steps |= {2 + apart + d: w.stride * strides[2 + d] for d, w in enumerate(windows)}
    shape = (groups, *sizes[:apart], batch, *counts, depth)
    rows = p.view(p.reshape(image, [image.size]), shape, [steps])

    columns = p.reshape(p.cast(weights, rows.dtype), (groups, filters // groups, channels, *sizes))
    columns = p.transpose(columns, (0, *range(3, 3 + rank), 2, 1))
    columns = p.reshape(columns, (groups, *sizes[:apart], *(1,) * rank, depth, filters // groups))
    y = p.reduce("add", p.matmul(rows, columns), range(1, 1 + apart), keep=False)
    y = p.transpose(y, (1, 0, -1, *range(2, 2 + rank)))
    return p.cast(p.reshape(y, (batch, filters, *counts)), x.dtype)


def add_patches(patches: Tensor, windows: Sequence[Window], lengths: Shape) -> Tensor:
    """Col2Im, from `[batch, channels, *kernel, *positions]` to `[batch, channels, *lengths]`.

    One axis at a time, each output looks through the taps for the positions that reach it.
    """
    if not assume(dim.less(0, product(w.count for w in windows))):
        return p.full((*patches.shape[:2], *lengths), 0, patches.dtype)
    fold = "maximum" if patches.dtype is DType.bool_ else "add"
    for d, window in reversed(list(enumerate(windows))):
        taps, positions, rank = 2 + d, 3 + 2 * d, patches.rank
        offsets = p.iota(patches.shape[taps], taps, rank) * window.dilation - window.before
        start = p.iota(lengths[d], positions, rank) - offsets
        position = start / window.stride
        inside = p.equal(position * window.stride, start) & (start >= 0) & (position < window.count)
        terms = p.take_along(patches, {positions: buffered(p.where(inside, position, 0))})
        patches = p.reduce(fold, p.where(buffered(inside), terms, 0), [taps], keep=False)
    return patches
