"""Chooses a GEMM's cache blocks and register tile."""

from __future__ import annotations

from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.kernels.specs.gemm import Gemm
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target

_BLOCKS_PER_CORE = 8
_MOST_TURNS = 3
_SMALL_BLOCK_BYTES = 16 << 10


def fitting_tile(target: Target, dtype: DType, columns: Dim, left: DType) -> Target:
    """The target with the tile that wastes least on this many columns."""
    if not isinstance(columns, int):
        return target
    # Integer dot products may need a spare register, which only narrower tiles leave.
    widest = len(target.tile_heights) if left is dtype else target.tile_vectors

    def cost(vectors: int) -> float:
        slowdown = 1 if vectors == target.tile_vectors else 1.3 if vectors == 1 else 1.08
        return -(-columns // (vectors * target.lanes(dtype))) * vectors * slowdown

    return target.with_tile(min(range(widest, 0, -1), key=cost))


@dataclass(frozen=True)
class Blocks:
    rows: Dim
    columns: Dim
    depth: Dim
    segments: Dim


def even_share(total: Dim, most: Dim, unit: int) -> Dim:
    """The size, a multiple of `unit`, of the fewest equal parts that are no larger than `most`."""
    units = dim.maximum(dim.ceil_divide(total, unit), 1)
    parts = dim.maximum(dim.ceil_divide(units, dim.maximum(most // unit, 1)), 1)
    return dim.ceil_divide(units, parts) * unit


def balanced_rows(
    rows: Dim, block_rows: Dim, unit: int, column_blocks: Dim, overhead: int, cores: int
) -> Dim:
    """Load balancing: `block_rows`, or fewer if the slowest core then finishes sooner.

    Each block reads its weights anew, which costs as much as `overhead` rows.
    """

    def duration(height: Dim) -> Dim:
        blocks = column_blocks * dim.ceil_divide(rows, height)
        return dim.ceil_divide(blocks, cores) * (height + overhead)

    best = block_rows
    for turns in range(1, _MOST_TURNS + 1):
        parts = dim.maximum(turns * cores // dim.maximum(column_blocks, 1), 1)
        height = dim.clamp(dim.ceil_divide(rows, parts * unit) * unit, unit, block_rows)
        best = dim.select(dim.less(duration(height), duration(best)), height, best)
    return best


def choose_blocks(
    target: Target,
    dtype: DType,
    group: int,
    batch: Dim,
    rows: Dim,
    columns: Dim,
    segments: int,
    depth: Dim,
    packed: bool,
) -> Blocks:
    """An item is a block of the result. Its sums stay in scratch memory until the epilogue."""
    width, size = target.tile_columns(dtype), dtype.itemsize
    deepest = (target.panel_bytes if packed else Gemm.copied_bytes) // (width * size) * group
    block_depth = even_share(depth, deepest, group)
    block_segments = (
        even_share(segments, deepest // dim.maximum(depth, 1), 1) if segments > 1 else 1
    )

    wanted = _BLOCKS_PER_CORE * target.cores
    weight_bytes = segments * depth * columns * size // group
    widest = Gemm.block_bytes // (Gemm.most_rows * size)
    tallest: Dim = Gemm.most_rows
    if packed and isinstance(weight_bytes, int) and weight_bytes <= target.panel_bytes:
        # Small weights stay in cache, so keep the sums in L1 and write whole rows at a time.
        widest = _SMALL_BLOCK_BYTES // (target.tile_rows * size)
        row_bytes = even_share(columns, widest, width) * size
        tallest = dim.minimum(_SMALL_BLOCK_BYTES // row_bytes, Gemm.most_rows)
    block_rows = even_share(rows, tallest, target.tile_rows)
    row_blocks = dim.maximum(batch * dim.ceil_divide(rows, block_rows), 1)
    for_balance = columns // dim.ceil_divide(wanted, row_blocks)
    block_columns = even_share(columns, dim.minimum(for_balance + width - 1, widest), width)
    unit, column_blocks = target.tile_rows, batch * dim.ceil_divide(columns, block_columns)
    overhead = unit * (1 if packed else 4)
    block_rows = balanced_rows(rows, block_rows, unit, column_blocks, overhead, target.cores)
    return Blocks(block_rows, block_columns, block_depth, block_segments)
