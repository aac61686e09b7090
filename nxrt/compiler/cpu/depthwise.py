"""Depthwise convolution and pooling, as reductions that slide over their input."""

from __future__ import annotations

from typing import cast

from nxrt import primitives as p
from nxrt.compiler.rewrite.windows import windowed
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered


def depthwise(x: t.Conv) -> Tensor:
    image, weights = x.inputs
    rank, filters = len(x.windows), cast(int, weights.shape[0]) // x.groups
    # Channels go last in the weights, whatever the layout of the image.
    weights = p.reshape(p.cast(weights, x.dtype.compute), (x.groups, filters, *weights.shape[2:]))
    weights = buffered(p.transpose(weights, (*range(2, rank + 2), 1, 0)), dense_axes=rank + 2)
    weights = p.transpose(weights, (rank + 1, rank, *range(rank)))
    weights = p.unsqueeze(weights, range(2, rank + 2))
    patches = p.unsqueeze(p.sliding_windows(image, 2, x.windows), [2])
    shape = (*patches.shape[:2], filters, *patches.shape[3:])
    patches, weights = p.broadcast_to(patches, shape), p.broadcast_to(weights, shape)
    axes = [axis for axis in range(rank + 3, len(shape)) if shape[axis] != 1]
    y = windowed("add", patches, axes, weights)
    if y is None:
        y = p.reduce("add", p.cast(patches, weights.dtype) * weights, axes)
    return p.cast(p.reshape(y, x.shape), x.dtype)


def pooling(x: t.Reduce) -> Tensor | None:
    patches = x.source
    if isinstance(patches, t.Map) and patches.op == "convert" and not patches.detail:
        patches = patches.source if patches.source.dtype.compute is x.dtype else patches
    y = windowed(x.op, patches, x.axes)
    return None if y is None else p.cast(y, x.dtype)
