"""Decides where Winograd's method pays, and prepares its weights and its launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.blocking import Panels, balanced_rows, even_share
from nxrt.compiler.cpu.operands import address_of, finishing, weight_address
from nxrt.compiler.fused import MatMulStep
from nxrt.compiler.scalars import Load
from nxrt.compiler.steps import Launch, bind
from nxrt.compiler.weights import Arena
from nxrt.dtypes import Array, DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape import dim
from nxrt.shape.window import Window
from nxrt.target import WINOGRAD_POINTS, Target

_BYTES_PER_CYCLE = 10
"""How fast weights stream, counting only the wait that arithmetic does not hide."""
_TRANSFORM_CYCLES = 3
"""For one vector at one point, in either direction."""
_LEAST_GAIN = 1.15
_MAX_TILES = 24
_BLOCK_OVERHEAD = 6
"""What reading the weights for one more block costs, in tiles."""
_SUMS_PER_POINT = 2304
_BLOCKS_PER_CORE = 2


@dataclass(eq=False, repr=False)
class Winograd(t.MatMul):
    """An unpadded channels-last image, convolved with constant `[3 * 3 * channels, filters]`."""

    windows: tuple[Window, ...]
    outputs: int
    """The side of the square of results that one tile gives."""


@dataclass(frozen=True)
class Transformed:
    """Each filter's polynomial at every pair of points, in panels."""

    outputs: int
    width: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        finite = np.array([0, *(s * x for x in WINOGRAD_POINTS[self.outputs] for s in (1, -1))])
        gaps = finite[:, None] - finite + np.eye(finite.size)
        line = np.vstack([finite[:, None] ** np.arange(3) / gaps.prod(1)[:, None], [0, 0, 1]])
        square = np.kron(line, line).astype(np.float32)
        taps = Panels(self.width).pack(values.reshape(9, -1, values.shape[-1]), Arena())
        packed = arena.zeros((len(square), *taps.shape[1:]), taps.dtype)
        with np.errstate(all="ignore"):
            np.matmul(square, taps.reshape(9, -1), out=packed.reshape(len(square), -1))
        return packed


def choose_outputs(x: t.Conv, target: Target, direct_speed: int) -> int | None:
    """The best tile for a convolution with constant float32 weights, or None for no Winograd.

    `direct_speed` is how many times faster than float32 the direct method would multiply.
    """
    filters, channels = cast(tuple[int, ...], x.inputs[1].shape[:2])
    lanes = target.lanes(DType.float32)
    plain = [(w.size, w.stride, w.dilation) for w in x.windows] == [(3, 1, 1)] * 2
    if not plain or x.groups != 1 or min(channels, filters) < max(lanes, 16):
        return None
    batch, _, rows, length = map(dim.typical, x.shape)

    def cycles(tiles: int, points: int, transformed: bool) -> float:
        pairs = channels * filters * points
        transforms = transformed * tiles * points * (channels + filters) * _TRANSFORM_CYCLES / lanes
        return pairs * (tiles / (2 * lanes) + 4 / _BYTES_PER_CYCLE) + transforms

    costs = {
        side: cycles(batch * -(-rows // side) * -(-length // side), (side + 2) ** 2, True)
        for side in WINOGRAD_POINTS
    }
    best = min(costs, key=costs.__getitem__)
    direct = cycles(batch * rows * length, 9, False) / direct_speed
    return best if costs[best] * _LEAST_GAIN < direct else None


def expand_winograd(x: t.Conv, outputs: int) -> Tensor:
    image, weights = (p.move_axis(source, 1, -1) for source in x.inputs)
    batch, filters, *space = x.shape
    matrix = p.transpose(p.reshape(weights, (filters, 9 * image.shape[-1])), (1, 0))
    operands = buffered(image, whole_axes=4, dense_axes=1), matrix
    y = Winograd(x.dtype, (batch, *space, filters), operands, 0, 1, x.windows, outputs)
    return p.move_axis(y, -1, 1)


def winograd_launch(step: MatMulStep, target: Target) -> Launch:
    product, pack = cast(Winograd, step.product), step.b
    assert not isinstance(pack, Load)
    outputs, width = product.outputs, target.tile_columns(DType.float32)
    (batch, rows, length, columns), (*image, channels) = product.shape, product.source.shape
    steps = (step.a.position.step(axis) for axis in step.rows)
    strides = [0 if size == 1 else next(steps) for size in image]

    tiles = batch * dim.ceil_divide(rows, outputs) * dim.ceil_divide(length, outputs)
    block_tiles = even_share(tiles, _MAX_TILES, 1)
    # Each block of columns transforms the image again, so there are few of them.
    tile_blocks = dim.ceil_divide(tiles, block_tiles)
    parts = dim.select(dim.less(tile_blocks, _BLOCKS_PER_CORE * target.cores), target.cores, 1)
    widest = dim.minimum(
        _SUMS_PER_POINT // block_tiles, dim.ceil_divide(columns, parts) + width - 1
    )
    block_columns = even_share(columns, widest, width)
    column_blocks = dim.ceil_divide(columns, block_columns)
    block_tiles = balanced_rows(tiles, block_tiles, 1, column_blocks, _BLOCK_OVERHEAD, target.cores)

    finish = finishing(step.epilogue, DType.float32, target)
    arguments = (
        finish.closure,
        *(
            weight_address(pack(form), DType.float32)
            for form in (Transformed(outputs, width), Panels(width))
        ),
        *(address_of(step.a), *strides, *image[1:], *(w.before for w in product.windows)),
        *(rows, length, tiles, columns, channels, block_tiles, block_columns),
    )
    errors = (*finish.errors, f"{finish.nodes[0].label if finish.nodes else 'Conv'}: out of memory")
    closure = bind("cpu.winograd:winograd", arguments, outputs=outputs, out_of_memory=len(errors))
    items = dim.ceil_divide(tiles, block_tiles) * column_blocks
    work = (outputs + 2) ** 2 * block_tiles * block_columns * channels
    return Launch(closure, items, work // (2 * target.lanes(DType.float32)), errors, finish.nodes)
