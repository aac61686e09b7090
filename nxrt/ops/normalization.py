"""Softmax and the norms. Each is written as its parts, which fuse into passes over a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nxrt import primitives
from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.graph import Node
from nxrt.ops.casts import named_type, widen
from nxrt.ops.reductions import mean, position_of
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import normalize_axes, normalize_axis


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = widen(x)
    powers = p.apply("exp_nonpositive", wide - p.reduce("larger", wide, axes))
    return p.cast(powers * (1 / p.reduce("add", powers, axes)), x.dtype)


def log_softmax_terms(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`max(x)` and `log(sum(exp(x - max(x))))`. Subtracting them in turn keeps the most digits."""
    peak = p.reduce("larger", x, axes)
    # The peak's own 1 stays out of the sum, where it would swallow the small terms.
    is_peak = p.equal(x, peak)
    terms = p.where(is_peak, 0, p.apply("exp_nonpositive", x - peak))
    fits = dim.less(dim.product(x.shape[axis] for axis in axes), 2**31)
    # Counting in integers of the same width takes one instruction.
    is_narrow = x.dtype.itemsize == 4 and not dim.varies(fits) and assume(fits)
    ties = p.reduce("add", p.cast(is_peak, DType.int32 if is_narrow else DType.int64), axes) - 1
    others = p.reduce("add", terms, axes) + p.cast(ties, x.dtype)
    return peak, p.apply("log1p", others) + (peak - peak)  # An infinite peak gives NaN.


def _axes_from(axis: int, x: Tensor) -> range:
    return range(normalize_axis(axis, x.rank), x.rank)


def _row_axes(x: Tensor, axis: int | None, node: Node) -> Sequence[int]:
    """Before opset 13, a row spans every axis from `axis` on."""
    if node.version < 13:
        return _axes_from(1 if axis is None else axis, x)
    return normalize_axes([-1 if axis is None else axis], x.rank)


@op()
def Softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    return softmax(x, _row_axes(x, axis, node))


@op()
def LogSoftmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    wide = widen(x)
    peak, log_total = log_softmax_terms(wide, _row_axes(x, axis, node))
    return p.cast(wide - peak - log_total, x.dtype)


@op()
def Hardmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    axes = _row_axes(x, axis, node)
    first, length = axes[0], dim.product(x.shape[d] for d in axes)
    rows = p.reshape(x, (*x.shape[:first], length, *x.shape[axes[-1] + 1 :]))
    chosen = p.equal(p.iota(length, first, rows.rank), position_of("maximum", rows, first))
    return p.reshape(p.cast(chosen & p.equal(rows, rows), x.dtype), x.shape)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the distances from it, and the variance."""
    average = mean(x, axes)
    centred = x - average
    return average, centred, mean(centred * centred, axes)


def _inverse_root(x: Tensor) -> Tensor:
    return 1 / p.apply("sqrt", x)


def _spread(parameter: Tensor, x: Tensor) -> Tensor:
    return p.broadcast_to(p.cast(parameter, x.dtype), x.shape)


def _per_channel(parameter: Tensor, x: Tensor, what: str) -> Tensor:
    if x.rank < 2:
        raise ShapeError(f"an input of rank {x.rank} has no channel axis")
    return p.along(p.cast(p.with_shape(parameter, x.shape[1:2], what), x.dtype), 1, x.rank)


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
    stash, wide = named_type(stash_type, "stash_type"), widen(x)
    average, centred, variance = _moments(wide, _axes_from(axis, x))
    inverse = _inverse_root(variance + epsilon)
    y = centred * inverse * _spread(scale, wide)
    if bias is not None:
        y += _spread(bias, wide)
    return p.cast(y, scale.dtype), p.cast(average, stash), p.cast(inverse, stash)


def normalize_rms(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x / rms(x) * scale` over the axes from `axis` on, and `1 / rms(x)`."""
    inverse = _inverse_root(mean(x * x, _axes_from(axis, x)) + epsilon)
    return p.cast(x * inverse * _spread(scale, x), scale.dtype), inverse


@op()
def RMSNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    types = x.dtype.compute, scale.dtype.compute, named_type(stash_type, "stash_type")
    wide = p.cast(x, max(types, key=lambda dtype: dtype.itemsize))
    return normalize_rms(wide, scale, axis, epsilon)[0]


@op(since=6)
def InstanceNormalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    wide = widen(x)
    _, centred, variance = _moments(wide, range(2, x.rank))
    factor = _inverse_root(variance + epsilon) * _per_channel(scale, wide, "scale")
    return p.cast(centred * factor + _per_channel(bias, wide, "B"), x.dtype)


@op()
def GroupNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    return normalize_groups(x, scale, bias, num_groups, epsilon, per_group=node.version < 21)


def normalize_groups(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float, per_group: bool = False
) -> Tensor:
    """`scale` and `bias` have an element for each channel, or with `per_group` for each group."""
    require(int(x.rank >= 2 and num_groups > 0), "{} has no {} groups", x.shape, num_groups)
    members = dim.floor_divide(x.shape[1], num_groups)
    divides = dim.equal(members * num_groups, x.shape[1])
    require(divides, "{} channels do not divide into {} groups", x.shape[1], num_groups)
    groups = p.reshape(widen(x), (x.shape[0], num_groups, members, *x.shape[2:]))
    shape = (num_groups, 1 if per_group else members, *(1,) * (x.rank - 2))
    scale, bias = (
        p.reshape(p.with_shape(widen(parameter), [dim.product(shape)], what), shape)
        for parameter, what in ((scale, "scale"), (bias, "bias"))
    )
    _, centred, variance = _moments(groups, range(2, groups.rank))
    y = centred * (_inverse_root(variance + epsilon) * scale) + bias
    return p.reshape(p.cast(y, x.dtype), x.shape)


@op(since=7)
def BatchNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    average: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    wide = widen(x if x.rank > 1 else p.reshape(x, (x.size, 1)))
    statistics_type, channels = average.dtype, wide.shape[1:2]
    scale, bias, average, variance = (
        _per_channel(parameter, wide, what)
        if spatial
        else p.cast(p.with_shape(parameter, wide.shape[1:], what), wide.dtype)
        for parameter, what in ((scale, "scale"), (bias, "B"), (average, "mean"), (variance, "var"))
    )
    running = []
    if training_mode:
        new_average, _, new_variance = _moments(wide, [0, *range(2, wide.rank)])
        for old, new in ((average, new_average), (variance, new_variance)):
            blend = old * momentum + new * (1 - momentum)
            running.append(p.cast(p.reshape(blend, channels), statistics_type))
        average, variance = new_average, new_variance
    y = (wide - average) * (scale / p.apply("sqrt", variance + epsilon)) + bias
    return [p.reshape(p.cast(y, x.dtype), x.shape), *running]


@op()
def MeanVarianceNormalization(x: Tensor, *, axes: tuple[int, ...] = (0, 2, 3)) -> Tensor:
    """As on ORT, axes past the rank are left out, and only float64 has the epsilon."""
    kept = sorted({normalize_axis(axis, x.rank) for axis in axes if axis < x.rank})
    _, centred, variance = _moments(widen(x), kept if axes else range(x.rank))
    deviation = p.apply("sqrt", variance)
    if x.dtype is DType.float64:
        return centred / (deviation + 1e-9)
    return p.cast(centred / p.where(p.equal(deviation, 0), 1, deviation), x.dtype)


def to_unit_length(x: Tensor, order: int, axis: int) -> Tensor:
    """Divides by the L1 or L2 norm, unless that is 0. Scaling first keeps the sum in range."""
    peak = p.reduce("larger", abs(x), [axis])
    least = float(np.finfo(x.dtype.storage).tiny)
    x *= 1 / p.minimum(p.maximum(peak, least), 1 / least)
    total = p.reduce("add", abs(x) if order == 1 else x * x, [axis])
    norm = total if order == 1 else p.apply("sqrt", total)
    return x * (1 / p.where(p.equal(norm, 0), 1, norm))


@op()
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Decline(f"p must be 1 or 2, not {p}")
    return primitives.cast(to_unit_length(widen(x), p, axis), x.dtype)


@op()
def LRN(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    require(int(x.rank >= 2 and size > 0), "{} has no windows of {} channels", x.shape, size)
    wide = widen(x)
    widths = [((size - 1) // 2, size // 2) if d == 1 else (0, 0) for d in range(x.rank)]
    steps = [{1: 1, x.rank: 1} if d == 1 else {d: 1} for d in range(x.rank)]
    windows = p.view(p.pad(wide * wide, widths), (*x.shape, size), steps)
    base = bias + alpha / size * p.reduce("add", windows, [-1], keep=False)
    if beta == 0.75:
        root = p.apply("sqrt", base)
        return p.cast(wide / (root * p.apply("sqrt", root)), x.dtype)
    return p.cast(wide * p.apply("power", base, -beta), x.dtype)
