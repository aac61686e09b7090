"""Ops that write by index. Updates to one element apply in order, on any number of threads."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.arguments import choice, counts_of, require_rank
from nxrt.ops.gather import element_indices
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.primitives.views import unrepeated
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import pin, require
from nxrt.shape.rules import normalize_axis
from nxrt.shape.window import unslide

_COMBINE = {"none": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_COMBINE_BOOLS = {"add": "maximum", "multiply": "minimum"}


def scatter(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: str = "", separate: int = 0,
    distinct: bool = False,
) -> Tensor:  # fmt: skip
    """`x` with `x[indices] = updates`, or with both combined by an elementwise operation.

    The indices, one for each leading axis of `x`, broadcast to the leading axes of `updates`. Only
    the place that they give together is checked. Updates that differ along their first
    `separate` axes must never meet, and if they are `distinct`, no two may.
    """
    dtype, places = x.dtype, updates.shape[: updates.rank - x.rank + len(indices)]
    rows = indices[0] if indices else p.full((), 0, DType.int64)
    for index, length in zip(indices[1:], x.shape[1:], strict=False):
        rows = rows * length + index
    if combine:
        x, updates = p.cast(x, dtype.compute), p.cast(updates, dtype.compute)
    combine = _COMBINE_BOOLS.get(combine, combine) if dtype is DType.bool_ else combine
    inputs = [x, p.broadcast_to(rows, places), updates]
    operation = calls.Scatter(len(indices), separate, combine, distinct)
    [y] = p.call(operation, inputs, [(x.dtype, x.shape)], updates=1)
    return p.cast(y, dtype)


def _combination(reduction: str) -> str:
    return _COMBINE[choice("reduction", reduction, *_COMBINE)]


@op("Scatter", since=9)
@op()
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    updates = p.with_shape(updates, indices.shape, "updates")
    places = element_indices(x, indices, axis)
    # Indices that were expanded along the last axes move whole rows.
    own, rank = unrepeated(indices), x.rank
    while (
        rank > axis + 1
        and own.shape[rank - 1] == 1
        and indices.shape[rank - 1] == x.shape[rank - 1]
    ):
        rank -= 1
    places[axis] = p.checked_index(own, x.shape[axis])
    places = [p.reshape(place, place.shape[:rank]) for place in places[:rank]]
    return scatter(x, places, updates, _combination(reduction), separate=axis)


@op()
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if not indices.rank or (count := pin(indices.shape[-1])) > x.rank:
        raise ShapeError(f"the last axis of the indices must exist and be at most {x.rank} long")
    updates = p.with_shape(updates, (*indices.shape[:-1], *x.shape[count:]), "updates")
    places = [
        p.checked_index(p.squeeze(p.narrow(indices, -1, axis, 1), [-1]), x.shape[axis])
        for axis in range(count)
    ]
    return scatter(x, places, updates, _combination(reduction))


@op()
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.rank)
    if axis == 0 or update.rank != cache.rank:
        raise ShapeError("the update must have the cache's rank, and the axis cannot be the batch")
    room, length = cache.shape[axis], update.shape[axis]
    update = p.with_shape(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), "update")
    require(dim.at_most(length, room), "an update of {} does not fit a cache of {}", length, room)
    places = [p.iota(size, d, axis + 1) for d, size in enumerate(update.shape[: axis + 1])]
    is_circular = choice("mode", mode, "linear", "circular") == "circular"
    if starts is not None:
        starts = p.along(p.with_shape(starts, cache.shape[:1], "write_indices"), 0, axis + 1)
        fits = starts >= 0 if is_circular else (starts >= 0) & (starts <= room - length)
        starts = p.check(starts, fits, "a write index is out of range")
        starts = p.apply("fmod", starts, dim.maximum(room, 1)) if is_circular else starts
        moved = places[axis] + starts
        places[axis] = p.where(moved < room, moved, moved - room)
    return scatter(cache, places, update, separate=axis, distinct=True)


@op()
def MaxUnpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    require_rank(x, 3)
    shape: tuple[Dim, ...]
    if output_shape is None:
        shape = (*x.shape[:2], *unslide(x.shape[2:], kernel_shape, strides, pads=pads)[1])
    else:
        shape = counts_of(output_shape, "output_shape", x.rank)
    return p.call(calls.Unpool(), [p.with_shape(indices, x.shape, "I"), x], [(x.dtype, shape)])[0]
