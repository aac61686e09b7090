"""One thread's scratch memory for a Winograd convolution, and its view of the image.

Point `(i, j)` of a tile lies at `[j, tile, i]` in `inputs` and `sums`. A transform along `j` is
then one flat loop, over `i` and the channels, however few those are.
"""

from __future__ import annotations

from collections.abc import Iterator

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.iteration import runs
from nxrt.kernels.dsl.memory import store
from nxrt.kernels.dsl.native import address_of, pointer_to
from nxrt.kernels.dsl.scratch import allocate, scratch
from nxrt.kernels.dsl.values import Pointer, Span, Value, loop, where
from nxrt.kernels.specs.gemm import Winograd
from nxrt.target import WINOGRAD_POINTS, Target

LINE = 16
"""The floats in a cache line."""
RING = 8
"""How many columns of pixels are kept, so that neighbouring tiles share two."""
_FINISHED_TOGETHER = 128
"""Tiles times filters. With few filters, one call of the epilogue takes several tiles."""


def _staggered(length: Value) -> Value:
    """An odd number of whole cache lines, so that rows of this length spread over all sets."""
    return (length + LINE - 1) & -LINE | LINE


def either(condition: Value, a: Pointer, b: Pointer) -> Pointer:
    return pointer_to(where(condition, address_of(a), address_of(b)), a.dtype)


class Memory:
    def __init__(self, args: Winograd, target: Target) -> None:
        """Check `handle` before any use, and release it after."""
        self.args, self.target = args, target
        self.span, self.width = (
            Span(target.lanes(DType.float32)),
            target.tile_columns(DType.float32),
        )
        self.depth = max(1024 // self.width, 32)
        """For how many channels an item transforms weights at a time."""
        self.panel_size = self.depth * self.width + 5 * LINE
        self.side = side = args.outputs + 2
        self.inputs_stride = _staggered(side * args.channels)
        self.sums_stride = _staggered(side * args.block_columns)
        self.inputs_plane = _staggered(args.block_rows * self.inputs_stride)
        self.sums_plane = _staggered(args.block_rows * self.sums_stride)
        self.together = ceil_divide(side.constant(_FINISHED_TOGETHER), args.block_columns)
        self.out_stride = _staggered(self.together * args.outputs * args.block_columns)
        sizes = (
            side * self.inputs_plane, side * self.sums_plane, RING * self.inputs_stride,
            args.outputs * self.sums_stride, args.outputs * self.out_stride,
            side * self.panel_size, args.channels,
        )  # fmt: skip
        start, self.handle = allocate(args.image, sum(sizes))
        parts = (start + sum(sizes[:i]) for i in range(len(sizes)))
        self.inputs, self.sums, self.ring, self.half, self.out, self.panels, self.zeros = parts
        self.offsets, self.uneven = (scratch(args.finish, Winograd.most_rows) for _ in range(2))
        self.factors = scratch(args.image, 3 * (max(WINOGRAD_POINTS) + 2))

    def fill(self) -> None:
        with loop(0, self.args.channels) as channel:
            store(self.zeros + channel, channel.constant(0, DType.float32))
        with loop(0, self.args.block_rows) as tile:
            store(self.offsets + tile, tile * self.inputs_stride)
        for i, factor in enumerate(x for row in Winograd.factors(4) for x in row):
            store(self.factors + i, self.side.constant(factor, DType.float32))

    def runs(self, first: Value, count: Value) -> Iterator[tuple[Value, ...]]:
        """Tiles side by side: their image, top row, range across, and the first one's number."""
        args = self.args
        down, across = (ceil_divide(n, args.outputs) for n in (args.out_height, args.out_width))
        for image, y, start, stop, passed in runs(first, first + count, count, down, across):
            yield image, y * args.outputs, start, stop, passed

    def has_row(self, y: Value) -> Value:
        """Here and below, places count from the corner of the padded image."""
        return (y >= self.args.pad_top) & (y - self.args.pad_top < self.args.height)

    def has_column(self, x: Value) -> Value:
        return (x >= self.args.pad_left) & (x - self.args.pad_left < self.args.width)

    def address(self, image: Value, y: Value, x: Value) -> Pointer:
        args = self.args
        down, across = (y - args.pad_top) * args.row_stride, (x - args.pad_left) * args.pixel_stride
        return args.image + (image * args.image_stride + down + across)

    def pixel(self, image: Value, y: Value, x: Value) -> Pointer:
        """The padding is all one pixel of zeros."""
        return either(self.has_row(y) & self.has_column(x), self.address(image, y, x), self.zeros)
