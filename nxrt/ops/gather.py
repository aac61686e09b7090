"""Ops that read by index."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.arguments import require_rank
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.guards import assume, pin, require
from nxrt.shape.rules import dense_strides, normalize_axis


def _take_slices(x: Tensor, indices: list[Tensor]) -> Tensor:
    """`x[*indices, ...]`: indices for the leading axes, with the other axes taken whole."""
    after = x.shape[len(indices) :]
    leading = [p.reshape(index, (*index.shape, *(1,) * len(after))) for index in indices]
    return p.take(x, leading + [p.iota(size, d, len(after)) for d, size in enumerate(after)])


@op()
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    length, single = x.shape[axis], p.known_scalar(indices)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if single is not None and indices.size == 1:
        position = int(single) + (length if single < 0 else 0)
        inside = dim.both(dim.at_most(0, position), dim.less(position, length))
        require(inside, "index {} is out of range for a size of {}", single, length)
        return p.reshape(p.narrow(x, axis, position, 1), (*before, *indices.shape, *after))
    leading = [p.iota(size, d, axis + indices.rank) for d, size in enumerate(before)]
    return _take_slices(x, [*leading, p.checked_index(indices, length)])


@op()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return p.take(x, element_indices(x, indices, axis))


def element_indices(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """An index for each axis of `x`: `indices` for `axis`, and their own place for the others."""
    axis = normalize_axis(axis, x.rank)
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    fits = dim.both(int(indices.rank == x.rank), *(dim.at_most(*n) for d, n in sizes if d != axis))
    require(fits, "indices of shape {} do not suit data of shape {}", indices.shape, x.shape)
    return [
        p.checked_index(indices, x.shape[d]) if d == axis else p.iota(size, d, x.rank)
        for d, size in enumerate(indices.shape)
    ]


@op()
def ReverseSequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(x, 2)
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError("batch_axis and time_axis must be 0 and 1, in either order")
    lengths = p.with_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    fits = (lengths >= 0) & (lengths <= x.shape[time_axis])
    lengths = p.along(p.check(lengths, fits, "a length is out of range"), batch_axis, x.rank)
    time = p.iota(x.shape[time_axis], time_axis, x.rank)
    return p.take_along(x, {time_axis: p.where(time < lengths, lengths - 1 - time, time)})


def _batch_indices(batch: Shape, places: Shape, width: Dim) -> list[Tensor]:
    """GatherND's index on each batch axis, for index tuples that are laid out as `places`."""
    problem = "index tuples in the shape {} do not suit a batch of shape {}"
    matches = dim.both(int(len(batch) <= len(places)), *map(dim.equal, batch, places))
    if dim.varies(matches) or assume(matches):
        require(matches, problem, places, batch)
        return [p.iota(size, d, len(places)) for d, size in enumerate(places[: len(batch)])]
    # ORT shares the places out in order, an equal number to each entry of the batch.
    total, entries = dim.product(places), dim.product(batch)
    share = total // dim.maximum(entries, 1)
    require(dim.equal(share * entries * width, total * width), problem, places, batch)
    entry = p.reshape(p.iota(total), places) / dim.maximum(share, 1)
    return [
        p.apply("fmod", entry / dim.maximum(stride, 1), dim.maximum(size, 1))
        for size, stride in zip(batch, dense_strides(batch), strict=True)
    ]


@op()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    count = pin(indices.shape[-1]) if indices.rank else 0
    if not (x.rank and indices.rank) or not 0 <= batch_dims <= x.rank - count:
        raise ShapeError(f"indices of rank {indices.rank} do not suit data of rank {x.rank}")
    places, after = indices.shape[:-1], x.shape[batch_dims + count :]
    chosen = _batch_indices(x.shape[:batch_dims], places, dim.product(after)) + [
        p.checked_index(p.select(indices, -1, i), length)
        for i, length in enumerate(x.shape[batch_dims : batch_dims + count])
    ]
    return p.broadcast_to(_take_slices(x, chosen), (*places, *after))
