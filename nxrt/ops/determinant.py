"""Det."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape.rules import same_size


@op(since=11)
def Det(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise ShapeError(f"a determinant needs a matrix, not rank {x.rank}")
    *batch, rows, columns = x.shape
    same_size(rows, columns, "the matrices of shape {} are not square", x.shape)
    wide = p.cast(x, x.dtype.compute)
    results = (wide.dtype, x.shape), (DType.float64, tuple(batch))
    _, y = p.call(calls.Determinant(), [wide], results, updates=1)
    return p.cast(y, x.dtype)
