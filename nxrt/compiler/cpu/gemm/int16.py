"""`precision=i16`: decides which float products run on int16, and rounds their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import Blocks, balanced_rows, even_share
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.compiler.weights import Arena
from nxrt.dtypes import Array, DType
from nxrt.kernels.specs.gemm import MatmulI16
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target

_LARGEST_WEIGHT = 2.0**100
"""Below this, an integer sum times the scale of its weights is finite."""
_CHUNK_PANELS = 16
"""So many panels are rounded at a time, which keeps NumPy's temporaries in cache."""

# What rounding one row of a block costs, and applying the scales to one vector of its sums.
# The unit is a float32 multiply-add of one vector.
_ROW_COST, _RUN_COST, _VECTOR_COST, _SCALING_COST = 60, 8, 5, 4
_LEAST_SPEEDUP = 1.1

_ROUNDING_COLUMNS, _READING_ROWS = 10, 4
"""An item rounds its rows, and reads its weights. That costs as much as so many more of each."""
_SMALL_BLOCK_BYTES = 16 << 10


@dataclass(frozen=True)
class ScaledPanels:
    """Floats as panels of int16 pairs. Each block of the depth ends in a line of float32 scales."""

    width: int
    depths: tuple[int, ...]
    """Of each block. An odd one is padded."""
    unpack = None

    @property
    def stored_depth(self) -> int:
        return sum(depth + depth % 2 + 2 for depth in self.depths)

    def pack(self, values: Array, arena: Arena) -> Array:
        # A batch axis that only repeats is stored once.
        values = values[tuple(slice(1 if s == 0 else None) for s in values.strides[:-2])]
        (*batch, _, columns), width = values.shape, self.width
        panels = -(-columns // width)
        packed = arena.zeros((*batch, panels, self.stored_depth // 2, width, 2), np.dtype(np.int16))
        for first in range(0, panels, _CHUNK_PANELS):
            chunk, k, line = packed[..., first : first + _CHUNK_PANELS, :, :, :], 0, 0
            room = chunk.shape[-4] * width
            for depth in self.depths:
                block = values[..., k : k + depth, first * width : first * width + room]
                if block.shape[-1] < room or depth % 2:
                    ends = (0, depth % 2), (0, room - block.shape[-1])
                    block = np.pad(block, [*[(0, 0)] * len(batch), *ends])
                (codes, scales), end = round_columns(block), line + block.shape[-2] // 2
                pairs = np.empty((*batch, end - line, room, 2), np.int16)
                pairs[..., 0], pairs[..., 1] = codes[..., 0::2, :], codes[..., 1::2, :]
                lines = pairs.reshape(*batch, end - line, -1, width, 2)
                chunk[..., line:end, :, :] = lines.swapaxes(-3, -4)
                chunk.view(np.float32)[..., end, :, 0] = scales.reshape(*batch, -1, width)
                k, line = k + depth, end + 1
        return packed


def round_columns(block: Array) -> tuple[Array, Array]:
    """The int16 codes of `[..., depth, columns]`, and a row of float32 scales.

    No weight becomes zero unless it was, so that an infinite activation gives what it should.
    """
    block = block.astype(np.float32, copy=False)
    peaks = np.maximum(block.max(-2, keepdims=True), -block.min(-2, keepdims=True))
    # Dividing by the peak keeps the squares in range.
    ratios = block / np.where(peaks > 0, peaks, 1)
    norms = np.sqrt(np.einsum("...kn,...kn->...n", ratios, ratios))[..., None, :]
    exact = peaks.astype(np.float64) * np.maximum(norms / MatmulI16.right_norm, 1 / 32767)
    scales = np.nextafter(exact.astype(np.float32), np.float32(np.inf))
    codes = np.rint(np.multiply(ratios, peaks / scales, out=ratios), out=ratios).astype(np.int16)
    lost = (codes == 0) & (block != 0)
    np.sign(block, out=codes, where=lost, casting="unsafe")
    return codes, np.where(peaks > 0, scales, 0)


def _depth_blocks(segments: int, depth: int) -> tuple[int, int]:
    """How many runs make a block, and how much of each. Neither depends on the rows or cores."""
    runs = even_share(segments, MatmulI16.most_depth // depth, 1)
    return cast(int, runs), min(cast(int, even_share(depth, MatmulI16.most_depth, 32)), depth)


def int16_speedup(target: Target, columns: int, segments: int, depth: int) -> float:
    """Over float32, for rows of `segments` runs of `depth`. 1 if the product stays in float32."""
    if target.int16_speed == 1 or 0 in (columns, segments, depth):
        return 1
    (runs, length), lanes = _depth_blocks(segments, depth), target.lanes(DType.float32)
    vectors = -(-min(columns, MatmulI16.most_columns) // lanes)
    rounding = _ROW_COST + runs * (_RUN_COST + _VECTOR_COST * 4 * -(-length // (4 * lanes)))
    cost = rounding + vectors * (runs * length / target.int16_speed + _SCALING_COST)
    speedup = vectors * runs * length / cost
    return speedup if speedup >= _LEAST_SPEEDUP else 1


def runs_in_int16(step: MatMulStep, target: Target, segments: int, depth: Dim) -> bool:
    """Whether the option asks for it, the product gains by it, and its weights can be scaled."""
    left, right = step.product.inputs
    if isinstance(step.b, Load) or not isinstance(depth, int) or right.size == 0:
        return False
    if left.dtype is not DType.float32 or right.dtype not in (DType.float32, DType.float16):
        return False
    if int16_speedup(target, cast(int, right.shape[-1]), segments, depth) == 1:
        return False
    values = p.value_of(right)
    return float(values.min()) > -_LARGEST_WEIGHT and float(values.max()) < _LARGEST_WEIGHT


def scaled_panels(target: Target, segments: int, depth: int) -> ScaledPanels:
    """The blocks come in the order in which the kernel walks the depth."""
    runs, length = _depth_blocks(segments, depth)
    depths = (
        min(runs, segments - first) * min(length, depth - k)
        for first in range(0, segments, runs)
        for k in range(0, depth, length)
    )
    return ScaledPanels(target.tile_columns(DType.float32), tuple(depths))


def int16_blocks(
    target: Target, batch: Dim, rows: Dim, columns: int, segments: int, depth: int
) -> Blocks:
    """Each item rounds its own rows, so items are as wide as they can be with every core busy."""
    width, unit, cores = target.tile_columns(DType.float32), target.tile_rows, target.cores
    fewest = -(-columns // MatmulI16.most_columns)

    def divided(parts: int) -> list[Dim]:
        """The duration, and an item's rows and columns, with the columns in so many parts."""
        wide = cast(int, even_share(columns, -(-columns // parts) + width - 1, width))
        tallest = MatmulI16.most_rows
        if 2 * segments * depth * columns <= target.panel_bytes:
            # Small weights stay in cache, so keep the sums in L1.
            tallest = min(tallest, max(_SMALL_BLOCK_BYTES // (4 * wide), 2 * unit))
        across = batch * -(-columns // wide)
        tall = balanced_rows(rows, even_share(rows, tallest, unit), unit, across, unit, cores)
        turns = dim.ceil_divide(across * dim.ceil_divide(rows, tall), cores)
        # One more quarter of a turn stands for cores that run at different speeds.
        return [(4 * turns + 1) * (tall + _READING_ROWS) * (wide + _ROUNDING_COLUMNS), tall, wide]

    best = divided(fewest)
    for parts in sorted({-(-fewest // cores) * cores, fewest * min(cores, 4)} - {fewest}):
        other = divided(parts)
        is_faster = dim.less(other[0], best[0])
        best = [dim.select(is_faster, x, y) for x, y in zip(other, best, strict=True)]
    runs, length = _depth_blocks(segments, depth)
    return Blocks(best[1], best[2], length, runs)
