"""How products are cut up, and how weights are laid out for it. Kernels share these limits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nxrt.compiler.weights import Arena
from nxrt.dtypes import Array, DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import COPIED_PANEL_BYTES, MAX_BLOCK_BYTES, MAX_BLOCK_ROWS, Target, core_count

_BLOCKS_PER_CORE = 8
_SMALL_BLOCK_BYTES = 16 << 10


@dataclass(frozen=True)
class Panels:
    """`[*batch, depth, n]` as `[*batch, n / width, depth, width]`, padded with zeros."""

    width: int

    def pack(self, values: Array, arena: Arena) -> Array:
        # A batch axis that only repeats is stored once.
        values = values[tuple(slice(1 if s == 0 else None) for s in values.strides[:-2])]
        *batch, depth, columns = values.shape
        whole, rest = divmod(columns, self.width)
        packed = arena.zeros((*batch, whole + bool(rest), depth, self.width), values.dtype)
        even = values[..., : whole * self.width].reshape(*batch, depth, whole, self.width)
        packed[..., :whole, :, :] = even.swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = values[..., -rest:]
        return packed

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        *batch, panels, depth, width = packed.shape
        values = packed.swapaxes(-2, -3).reshape(*batch, depth, panels * width)
        return np.broadcast_to(values[..., : shape[-1]], shape)


@dataclass(frozen=True)
class Blocks:
    rows: Dim
    columns: Dim
    depth: Dim
    segments: Dim


def _even_share(total: Dim, most: Dim, unit: int) -> Dim:
    """The size, a multiple of `unit`, of the fewest equal parts that are no larger than `most`."""
    units = dim.maximum(dim.ceil_divide(total, unit), 1)
    parts = dim.maximum(dim.ceil_divide(units, dim.maximum(most // unit, 1)), 1)
    return dim.ceil_divide(units, parts) * unit


def choose_blocks(
    target: Target,
    dtype: DType,
    batch: Dim,
    rows: Dim,
    columns: Dim,
    segments: int,
    depth: Dim,
    packed: bool,
) -> Blocks:
    """An item is a block of the result. Its sums stay on the stack until the epilogue."""
    width, size = target.tile_columns(dtype), dtype.itemsize
    deepest = (target.panel_bytes if packed else COPIED_PANEL_BYTES) // (width * size)
    block_depth = _even_share(depth, deepest, 1)
    block_segments = (
        _even_share(segments, deepest // dim.maximum(depth, 1), 1) if segments > 1 else 1
    )

    wanted = _BLOCKS_PER_CORE * core_count()
    weight_bytes = segments * depth * columns * size
    widest = MAX_BLOCK_BYTES // (MAX_BLOCK_ROWS * size)
    tallest: Dim = MAX_BLOCK_ROWS
    if packed and isinstance(weight_bytes, int) and weight_bytes <= target.panel_bytes:
        # Small weights stay in cache, so keep the sums in L1 and write whole rows at a time.
        widest = _SMALL_BLOCK_BYTES // (target.tile_rows * size)
        row_bytes = _even_share(columns, widest, width) * size
        tallest = dim.minimum(_SMALL_BLOCK_BYTES // row_bytes, MAX_BLOCK_ROWS)
    block_rows = _even_share(rows, tallest, target.tile_rows)
    row_blocks = dim.maximum(batch * dim.ceil_divide(rows, block_rows), 1)
    for_balance = columns // dim.ceil_divide(wanted, row_blocks)
    block_columns = _even_share(columns, dim.minimum(for_balance + width - 1, widest), width)
    return Blocks(block_rows, block_columns, block_depth, block_segments)
