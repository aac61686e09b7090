"""Ops that read by index."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import require, static
from nxrt.shape.rules import normalize_axis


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
    rank = x.rank - 1 + indices.rank
    chosen = p.reshape(p.checked_index(indices, length), (*indices.shape, *(1,) * len(after)))
    return p.take(
        x,
        [
            *(p.iota(size, d, rank) for d, size in enumerate(before)),
            chosen,
            *(p.iota(size, d, len(after)) for d, size in enumerate(after)),
        ],
    )


@op()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    count = static(indices.shape[-1], "the last axis of the indices") if indices.rank else 0
    if not 0 <= batch_dims < indices.rank or not 1 <= count <= x.rank - batch_dims:
        raise ShapeError(f"indices of rank {indices.rank} do not suit data of rank {x.rank}")
    indices = p.with_shape(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]), "indices")
    after = x.shape[batch_dims + count :]
    shape = (*indices.shape[:-1], *(1,) * len(after))
    return p.take(
        x,
        [
            *(p.iota(size, d, len(shape)) for d, size in enumerate(x.shape[:batch_dims])),
            *(
                p.checked_index(p.reshape(p.narrow(indices, -1, i, 1), shape), length)
                for i, length in enumerate(x.shape[batch_dims : batch_dims + count])
            ),
            *(p.iota(size, d, len(after)) for d, size in enumerate(after)),
        ],
    )
