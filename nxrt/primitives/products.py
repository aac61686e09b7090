"""Builders for matrix products, convolution and calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.primitives import views
from nxrt.primitives.tensor import Call, Conv, MatMul, Tensor
from nxrt.shape.dim import Shape
from nxrt.shape.guards import static
from nxrt.shape.rules import broadcast_shapes, same_size
from nxrt.shape.window import Window


def _check_types(a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype or a.dtype is DType.bool_:
        raise Decline(f"cannot multiply {a.dtype} by {b.dtype}")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's."""
    _check_types(a, b)
    if not a.rank or not b.rank:
        raise ShapeError("a matrix product cannot take a scalar")
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(a, [0]), b), [-2])
    problem = "cannot multiply {} by {}: the inner sizes differ"
    depth = same_size(a.shape[-1], b.shape[-2], problem, a.shape, b.shape)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    a = views.broadcast_to(views.with_shape(a, (*a.shape[:-1], depth)), (*batch, rows, depth))
    b = views.with_shape(b, (*b.shape[:-2], depth, columns))
    # Trailing batch axes along which `b` repeats are just more rows.
    own = (1,) * (len(batch) + 2 - b.rank) + b.shape[:-2]
    batch_rank = max((axis + 1 for axis, size in enumerate(own) if size != 1), default=0)
    b = views.reshape(b, (*own[:batch_rank], depth, columns))
    b = views.broadcast_to(b, (*batch[:batch_rank], depth, columns))
    return MatMul(a.dtype, (*batch, rows, columns), (a, b), batch_rank, 1)


def convolve(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    _check_types(x, weights)
    filters, channels = (static(size, "the number of channels") for size in weights.shape[:2])
    if groups < 1 or filters % groups:
        raise ShapeError(f"{filters} filters do not divide into {groups} groups")
    x = views.with_shape(x, (x.shape[0], channels * groups, *x.shape[2:]), "the input")
    weights = views.with_shape(weights, (filters, channels, *(w.size for w in windows)), "W")
    shape = (x.shape[0], filters, *(window.count for window in windows))
    return Conv(x.dtype, shape, (x, weights), tuple(windows), groups)


def call(
    operation: tuple[Any, ...],
    inputs: Sequence[Tensor],
    results: Sequence[tuple[DType, Shape]],
    updates: int = 0,
) -> list[Tensor]:
    """An operation of `calls`. The first `updates` results start as copies of the first inputs."""
    held = (*inputs[:updates], *(views.buffered(x, dense_axes=x.rank) for x in inputs[updates:]))
    return Call(DType.uint8, (), held, operation, tuple(results), updates).outputs()
