"""Softmax and the norms. Each is written as its parts, which fuse into passes over a row."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import dtypes
from nxrt import primitives as p
from nxrt.errors import Decline
from nxrt.graph import Node
from nxrt.ops.reductions import mean
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.rules import normalize_axis


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = p.cast(x, x.dtype.compute)
    powers = p.apply("exp_nonpositive", wide - p.reduce("larger", wide, axes))
    return p.cast(powers * (1 / p.reduce("add", powers, axes)), x.dtype)


def _axes_from(axis: int, x: Tensor) -> range:
    return range(normalize_axis(axis, x.rank), x.rank)


@op()
def Softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    if node.version < 13:
        return softmax(x, _axes_from(1 if axis is None else axis, x))
    return softmax(x, [-1 if axis is None else axis])


@op()
def LayerNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    statistics_type = dtypes.from_code(stash_type)
    if statistics_type is None:
        raise Decline(f"stash_type={stash_type} is not supported")
    axes, wide = _axes_from(axis, x), p.cast(x, x.dtype.compute)
    average = mean(wide, axes)
    centred = wide - average
    inverse = 1 / p.apply("sqrt", mean(centred * centred, axes) + epsilon)
    y = centred * inverse * p.broadcast_to(p.cast(scale, wide.dtype), x.shape)
    if bias is not None:
        y += p.broadcast_to(p.cast(bias, wide.dtype), x.shape)
    return (
        p.cast(y, scale.dtype),
        p.cast(average, statistics_type),
        p.cast(inverse, statistics_type),
    )


@op(since=9)
def BatchNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    average: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise Decline("training_mode is not supported")
    scale, bias, average, variance = (
        p.along(p.cast(p.with_shape(t, x.shape[1:2]), x.dtype.compute), 1, x.rank)
        for t in (scale, bias, average, variance)
    )
    factor = scale / p.apply("sqrt", variance + epsilon)
    return p.cast((p.cast(x, x.dtype.compute) - average) * factor + bias, x.dtype)
