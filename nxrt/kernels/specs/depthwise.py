"""Depthwise convolution."""

from nxrt.dtypes import DType
from nxrt.kernels.specs import Callback, Function, Hint, In, Size, Spec, Table
from nxrt.shape.dim import Dim, ceil_divide
from nxrt.target import Target

LINE = 16
"""The channels of a pixel that lie together in the ring: one cache line of them."""


class Depthwise(Spec):
    """Convolves an image that exists only a few rows at a time, in a ring buffer.

    An item is a block of one output image's rows, columns and channels.
    """

    dtype = DType.float32
    ring_lines = 8192
    most_ring_rows = 512
    most_taps = 128
    most_channels = 96

    fill: Callback  # computes pixels of the image, or copies them
    convolve: Callback  # slides the windows over the ring, and runs an epilogue that cannot fail
    pixels: Table  # for `offset_at`: where `fill` finds the source of each pixel
    weights: In  # [taps, channels]
    height: Size
    width: Size
    channels: Size
    taps: Size
    reach_down: Size  # the rows that a window covers
    reach_across: Size
    stride_down: Size
    stride_across: Size
    pad_top: Size
    pad_left: Size
    out_height: Size
    out_width: Size
    block_height: Size
    block_width: Size
    block_channels: Size
    band: Size  # the rows of output that one filling of the ring gives
    batch: Hint
    steps: Hint  # the multiply-adds and other instructions behind one result

    def work(self, target: Target) -> tuple[Dim, Dim]:
        items = self.batch * ceil_divide(self.out_height, self.block_height)
        items *= ceil_divide(self.out_width, self.block_width)
        items *= ceil_divide(self.channels, self.block_channels)
        results = self.block_height * self.block_width * self.block_channels
        return items, results * self.steps // (2 * target.lanes(self.dtype))

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.depthwise import depthwise

        return depthwise(self, target)
