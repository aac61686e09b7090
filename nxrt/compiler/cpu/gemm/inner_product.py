"""Decides where Winograd's inner product replaces the plain one, and prepares its launch."""

from __future__ import annotations

from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import even_share, fitting_tile
from nxrt.compiler.cpu.gemm.operands import segments_of, weight_address
from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.compiler.cpu.gemm.winograd import are_whole
from nxrt.compiler.cpu.gemm.winograd_weights import PairSums
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.dtypes import Array, DType
from nxrt.kernels.specs.gemm import Matmul, MatmulHalves
from nxrt.kernels.specs.inner_product import InnerProduct
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target

_LEAST_ROWS = 96
"""With fewer, the time goes to reading the weights, which the plain kernel does better."""
_MOST_COLUMNS = 512
_SCALING_COLUMNS, _READING_ROWS = 12, 4
"""Each item scales its rows and reads its weights anew. That costs as many columns and rows."""
_WEAKEST = 2.0**-10
"""The least mean square of a row or a column, as a share of the whole matrix's."""
_SQUARES_RANGE = 1e-12, 1e8
_SAMPLED_ROWS = 64
_MOST_NEGLIGIBLE = 0.25
"""The share of a column that may be zero, or nearly so beside the rest."""


def _is_well_mixed(panels: Array, columns: int) -> bool:
    """Whether all parts of `[panels, depth, width]` are of a size, as learned weights are.

    The rounding error follows the size of the whole matrix, and would swamp a weak row or column.
    Weights that are sparse, integral or of one sign promise exact results, which it would spoil.
    """
    depth = panels.shape[1]
    with np.errstate(all="ignore"):
        by_column = np.einsum("pkw,pkw->pw", panels, panels).ravel()[:columns] / depth
        by_row = np.einsum("pkw,pkw->pk", panels, panels).sum(0) / columns
        level = by_row.mean()
    if not _SQUARES_RANGE[0] < level < _SQUARES_RANGE[1]:
        return False
    if min(by_column.min(), by_row.min()) < _WEAKEST * level:
        return False
    sample = panels[:, :: depth // _SAMPLED_ROWS].swapaxes(0, 1)
    sample = sample.reshape(len(sample), -1)[:, :columns]
    negligible = (sample * sample < 2.0**-14 * by_column).mean(0).max()
    is_whole = are_whole(sample, np.frexp(abs(sample).max())[1]).all()
    return bool(negligible < _MOST_NEGLIGIBLE and sample.min() < 0 < sample.max() and not is_whole)


def _blocks(rows: Dim, columns: int, target: Target) -> tuple[Dim, Dim]:
    """The rows and columns of an item: as large as the caches and the number of cores allow."""
    unit, width, cores = InnerProduct.tile_rows, target.tile_columns(DType.float32), target.cores
    fewest_parts, strip = -(-columns // _MOST_COLUMNS), InnerProduct.strip

    def divided(sharing: int) -> tuple[Dim, Dim, Dim]:
        """The duration and the block, if `sharing` cores divide the columns of each row."""
        wide = -(-columns // (-(-fewest_parts // sharing) * sharing * width)) * width
        fitting = InnerProduct.block_bytes // (4 * strip * -(-wide // strip)) // unit * unit
        groups, tallest = cores // sharing, min(fitting, InnerProduct.most_rows)
        some = dim.maximum(rows, 1)
        tall = dim.ceil_divide(some, dim.ceil_divide(some, tallest * groups) * groups * unit) * unit
        turns = dim.ceil_divide(-(-columns // wide) * dim.ceil_divide(some, tall), cores)
        return turns * (tall + _READING_ROWS) * (wide + _SCALING_COLUMNS), tall, wide

    best, *others = (divided(n) for n in range(cores, 0, -1) if cores % n == 0)
    for other in others:
        is_faster = dim.less(other[0], best[0])
        duration, tall, wide = (dim.select(is_faster, *x) for x in zip(other, best, strict=True))
        best = duration, tall, wide
    return best[1:]


def suits_inner_product(segments: int, length: Dim, columns: Dim, target: Target) -> bool:
    """Whether it pays on this CPU, for constant weights of `segments * length` rows."""
    if not (target.has_spare_adders and isinstance(length, int) and isinstance(columns, int)):
        return False
    is_large = min(segments * length, columns) >= InnerProduct.least_size
    return is_large and length % InnerProduct.chunk == 0


def has_enough_rows(rows: Dim) -> Dim:
    return dim.at_most(_LEAST_ROWS, rows)


def takes_inner_product(step: MatMulStep, target: Target) -> bool:
    """For constant float32 weights: whether `as_inner_product` will accept them."""
    (starts, length), columns = segments_of(step), step.product.shape[-1]
    if not (callable(step.b) and suits_inner_product(len(starts), length, columns, target)):
        return False
    width = target.tile_columns(DType.float32)
    if fitting_tile(target, DType.float32, columns, DType.float32) != target:
        return False
    weights = step.b(Panels(width)).reshape(-1, len(starts) * cast(int, length), width)
    return _is_well_mixed(weights, cast(int, columns))


def as_inner_product(plain: Matmul, step: MatMulStep, target: Target) -> InnerProduct | None:
    """The same product by the faster kernel, if that is as accurate and may have enough rows."""
    is_float32 = plain.left is plain.right is DType.float32 or isinstance(plain, MatmulHalves)
    if not (is_float32 and callable(step.b) and plain.batch == 1):
        return None
    columns, depth, chunk = plain.columns, plain.segment_count * plain.depth, InnerProduct.chunk
    if not suits_inner_product(plain.segment_count, plain.depth, columns, target):
        return None
    width = target.tile_columns(DType.float32)
    if plain.vectors != target.tile_vectors or has_enough_rows(plain.rows) == 0:
        return None
    if isinstance(plain, MatmulHalves):
        weights = p.value_of(step.product.inputs[1]).reshape(1, depth, columns)
    else:
        weights = step.b(Panels(width)).reshape(-1, depth, width)
    if not _is_well_mixed(weights, columns):
        return None
    length = even_share(depth, InnerProduct.block_depth, chunk)
    assert isinstance(length, int)
    block_rows, block_columns = _blocks(plain.rows, columns, target)
    return InnerProduct(
        a=plain.a, a_rows=plain.a_rows, segments=plain.segments, segment_length=plain.depth,
        right=plain.right, b=plain.b,
        terms=weight_address(step.b(PairSums(length, width)), DType.float32),
        out=plain.out, out_rows=plain.out_rows, out_itemsize=plain.out_itemsize,
        residual=plain.residual, residual_rows=plain.residual_rows,
        finish=plain.finish, finish_instructions=plain.finish_instructions,
        rows=plain.rows, columns=columns, depth=depth,
        block_rows=block_rows, block_columns=block_columns, block_length=length,
    )  # fmt: skip
