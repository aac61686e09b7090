"""Decides where Winograd's method pays, and prepares its weights and its launch."""

from __future__ import annotations

from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import balanced_rows, even_share, fitting_tile
from nxrt.compiler.cpu.gemm.operands import address_of, finishing, stream, weight_address
from nxrt.compiler.cpu.gemm.winograd_weights import ChannelGains, Taps, Transformed
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import MatMulStep
from nxrt.compiler.launch import Launch, launch_of
from nxrt.dtypes import Array, DType
from nxrt.kernels.specs import gemm
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.window import Window
from nxrt.target import WINOGRAD_POINTS, Target

_BYTES_PER_CYCLE = 10
"""How fast weights stream, counting only the wait that arithmetic does not hide."""
_TRANSFORM_CYCLES = 3
"""For one vector at one point, in either direction."""
_LEAST_SPEEDUP = 1.15
_MAX_TILES = 24
_MAX_UNPREPARED_TILES = 48
_WEIGHT_TRANSFORM_COST = 256
"""For one block of large tiles, in products of one tile at one point."""
_FREE_SCALE = 4
"""A free side of an image is taken to be this many times a typical size."""
_BLOCK_OVERHEAD = 6
"""What reading the weights for one more block costs, in tiles."""
_SUMS_PER_POINT = 2304
_BLOCKS_PER_CORE = 2
_LEAST_MEAN_DENSITY, _LEAST_DENSITY = 0.75, 0.5
"""The share of weights that are not zero, among all filters and in any one."""
_WHOLE_BITS = 10
"""A filter is integral if a power of two makes all its weights integers of this many bits."""


class Winograd(t.MatMul):
    """An unpadded channels-last image, convolved with constant `[3 * 3 * channels, filters]`."""

    windows: tuple[Window, ...]
    outputs: int
    """The side of the square of results that one tile gives, with the weights that are held."""


def is_ordinary(weights: Array) -> bool:
    """Whether `[filters, channels, *window]` looks learned, so that only rounding is at stake.

    With weights that are sparse, whole multiples of a unit, or of one sign, the direct method
    gives exact zeros, counts or signs. Models rely on those, and the transforms would lose them.
    """
    rows, taps = weights.reshape(len(weights), -1), weights[0, 0].size
    highest, lowest = rows.max(1), rows.min(1)
    peak, is_live = max(highest.max(), -lowest.min()), (highest != 0) | (lowest != 0)
    if not 0 < peak < np.inf or (is_live & ((lowest >= 0) | (highest <= 0))).any():
        return False
    is_used = rows != 0
    live_taps = taps * np.count_nonzero(is_used.any(0).reshape(-1, taps).any(1))
    density = np.count_nonzero(is_used, 1)[is_live] / live_taps
    if density.mean() < _LEAST_MEAN_DENSITY or density.min() < _LEAST_DENSITY:
        return False
    # A few weights of each filter rule out nearly all of them.
    exponents = np.frexp(np.maximum(highest, -lowest))[1][:, None]
    suspects = is_live & are_whole(rows[:, :16], exponents)
    return not are_whole(rows[suspects], exponents[suspects]).any()


def are_whole(rows: Array, exponents: Array) -> Array:
    units = np.ldexp(rows, _WHOLE_BITS - exponents)
    return np.asarray((units == np.rint(units)).all(1))


def choose_outputs(x: t.Conv, target: Target, direct_speed: float) -> int | None:
    """The best tile for a convolution with constant float32 weights, or None for no Winograd.

    `direct_speed` is how many times faster than float32 the direct method would multiply.
    """
    filters, channels = cast(tuple[int, ...], x.inputs[1].shape[:2])
    lanes = target.lanes(DType.float32)
    plain = [(w.size, w.stride, w.dilation) for w in x.windows] == [(3, 1, 1)] * 2
    if not plain or x.groups != 1 or min(channels, filters) < max(lanes, 16):
        return None
    batch, _, *space = x.shape
    rows, length = (n if isinstance(n, int) else _FREE_SCALE * dim.typical(n) for n in space)

    def cycles(tiles: int, points: int, transformed: bool) -> float:
        pairs = channels * filters * points
        transforms = transformed * tiles * points * (channels + filters) * _TRANSFORM_CYCLES / lanes
        return pairs * (tiles / (2 * lanes) + 4 / _BYTES_PER_CYCLE) + transforms

    def choice(images: int) -> int | None:
        costs = {
            side: cycles(images * -(-rows // side) * -(-length // side), (side + 2) ** 2, True)
            for side in WINOGRAD_POINTS
        }
        best = min(costs, key=costs.__getitem__)
        direct = cycles(images * rows * length, 9, False) / direct_speed
        return best if costs[best] * _LEAST_SPEEDUP < direct else None

    best = choice(dim.typical(batch))
    if best is not None and not isinstance(batch, int):
        # Hold the weights that suit one image. A larger batch can afford to derive its own.
        best = choice(1) or min(WINOGRAD_POINTS)
    return best if best is not None and is_ordinary(p.value_of(x.inputs[1])) else None


def expand_winograd(x: t.Conv, outputs: int) -> Tensor:
    image, weights = (p.move_axis(source, 1, -1) for source in x.inputs)
    batch, filters, *space = x.shape
    matrix = p.transpose(p.reshape(weights, (filters, 9 * image.shape[-1])), (1, 0))
    operands = buffered(image, whole_axes=4, dense_axes=1), matrix
    y = Winograd(x.dtype, (batch, *space, filters), operands, 0, 1, x.windows, outputs)
    return p.move_axis(y, -1, 1)


def _tiles(product: Winograd, outputs: int) -> Dim:
    batch, rows, length, _ = product.shape
    return batch * dim.ceil_divide(rows, outputs) * dim.ceil_divide(length, outputs)


def _outgrows_small_tiles(product: Winograd) -> Dim:
    """Whether a run has so many pixels that large tiles pay for transforming their weights."""
    if product.outputs == 4 or all(isinstance(size, int) for size in product.shape):
        return 0
    small, large = _tiles(product, 2), _tiles(product, 4)
    transforms = _WEIGHT_TRANSFORM_COST * dim.ceil_divide(large, _MAX_UNPREPARED_TILES)
    return dim.less(36 * large + transforms, 16 * small)


def _blocks(tiles: Dim, most_tiles: Dim, columns: Dim, width: int, cores: int) -> tuple[Dim, Dim]:
    """How many tiles and how many filters make an item."""
    block_tiles = even_share(tiles, most_tiles, 1)
    # Each block of columns transforms the image again, so there are few of them.
    tile_blocks = dim.ceil_divide(tiles, block_tiles)
    parts = dim.select(dim.less(tile_blocks, _BLOCKS_PER_CORE * cores), cores, 1)
    widest = dim.minimum(
        _SUMS_PER_POINT // block_tiles, dim.ceil_divide(columns, parts) + width - 1
    )
    block_columns = even_share(columns, widest, width)
    column_blocks = dim.ceil_divide(columns, block_columns)
    block_tiles = balanced_rows(tiles, block_tiles, 1, column_blocks, _BLOCK_OVERHEAD, cores)
    return block_tiles, block_columns


def winograd_launch(step: MatMulStep, target: Target) -> Launch:
    product, pack, store = cast(Winograd, step.product), step.b, step.epilogue.store
    assert not isinstance(pack, Load)
    (_, rows, length, columns), (*image, channels) = product.shape, product.source.shape
    steps = (step.a.position.step(axis) for axis in step.rows)
    strides = [0 if size == 1 else next(steps) for size in image]
    finish = finishing(step.epilogue, DType.float32, target)
    target = fitting_tile(target, DType.float32, columns, DType.float32)
    width = target.tile_columns(DType.float32)

    outgrows = _outgrows_small_tiles(product)
    tiles = dim.select(outgrows, _tiles(product, 4), _tiles(product, product.outputs))
    most_tiles = dim.select(outgrows, _MAX_UNPREPARED_TILES, _MAX_TILES)
    block_tiles, block_columns = _blocks(tiles, most_tiles, columns, width, target.cores)

    errors = (*finish.errors, f"{finish.nodes[0].label if finish.nodes else 'Conv'}: out of memory")
    forms = [
        pack(form) for form in (Transformed(product.outputs, width), Taps(width), ChannelGains())
    ]
    transformed, weights, gains = (weight_address(form, DType.float32) for form in forms)
    out, out_rows = stream(step.epilogue, store.buffer, store.position)
    spec = gemm.Winograd(
        out_of_memory=len(errors), vectors=target.tile_vectors, finish=finish.closure,
        outputs=dim.select(outgrows, 4, product.outputs), is_transformed=1 - outgrows,
        transformed=transformed, weights=weights, gains=gains, image=address_of(step.a),
        image_stride=strides[0], row_stride=strides[1], pixel_stride=strides[2],
        height=image[1], width=image[2], channels=channels, out_height=rows, out_width=length,
        pad_top=product.windows[0].before, pad_left=product.windows[1].before,
        out=out, out_rows=out_rows, out_itemsize=store.buffer.dtype.itemsize,
        rows=tiles, columns=columns, block_rows=block_tiles, block_columns=block_columns,
    )  # fmt: skip
    return launch_of(spec, target, errors, finish.nodes)
