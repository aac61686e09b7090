"""Products that do not repay tiles. Each row of the result is a weighted sum of the rows of `b`."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.formats import Format, is_constant
from nxrt.dtypes import DType
from nxrt.primitives.tensor import MatMul, Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim

_MOST_DEPTH, _MANY_ROWS = 24, 256
_CACHED_BYTES = 32 << 10
_FEW_ROWS = 4
_TILE = 16
"""So few columns gain only with thousands of rows, which a free size seldom has."""


def as_summed_rows(x: MatMul, form: Format) -> Tensor | None:
    """`x` as a reduction, in two cases.

    With a small depth, the tiled kernel spends its time on storing the sums and reading them back.
    With few rows, it copies each panel of a run-time `b` to use it just once.
    """
    (a, b), rows = x.inputs, dim.product(x.shape[x.batch_rank : -1])
    is_plain = {a.dtype, b.dtype, form.a.dtype, form.b.dtype} == {x.dtype}
    if not is_plain or x.dtype not in (DType.float32, DType.float64):
        return None
    depth = a.shape[-1]
    matrix_bytes = depth * x.shape[-1] * x.dtype.itemsize
    if dim.known_at_most(matrix_bytes, _CACHED_BYTES):
        is_narrow = not isinstance(rows, int) and dim.known_at_most(x.shape[-1], _TILE)
        is_small = is_narrow or dim.known_at_most(rows, _MANY_ROWS - 1)
        if is_small or not dim.known_at_most(depth, _MOST_DEPTH):
            return None
        b = buffered(b, dense_axes=1)
    elif not is_constant(b) and dim.known_at_most(rows, _FEW_ROWS):
        b = buffered(b)
    else:
        return None
    b = p.unsqueeze(b, range(x.batch_rank, x.rank - 1))
    return p.reduce("add", p.unsqueeze(buffered(a), [-1]) * b, [-2], keep=False)
