"""Convolutions along one axis, by Winograd's minimal filtering."""

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Size, Table
from nxrt.kernels.specs.gemm import Gemm
from nxrt.shape.dim import Dim
from nxrt.target import Target


class WinogradLine(Gemm):
    """F(4, 5) on lines of channels-last pixels. A column is a filter.

    A tile is 4 outputs that lie `dilation` apart. A row is the tiles that interleave.
    """

    dtype, outputs, points = DType.float32, 4, (0.5, 1.0, 2.0)
    most_tiles, most_extra_tiles, most_channels = 48, 48, 2048
    inputs_room = 160 << 10
    """The elements of an item's transformed pixels."""
    vectors: int

    transformed: In  # [point, panel, group, channel, width]
    weights: In  # the plain panels
    gains: In
    image: In
    line_offsets: Table
    pixel_stride: Size
    length: Size
    channels: Size
    taps: Size
    groups: Size  # the first has 5 taps, and each other has 4
    dilation: Size
    before: Size  # padding
    out_length: Size
    lines: Hint

    def work(self, target: Target) -> tuple[Dim, Dim]:
        results = 8 * self.block_rows * self.dilation * self.block_columns
        cycles = results * (self.groups * self.channels + 8) // (2 * target.lanes(self.dtype))
        return self.lines * self.blocks(), cycles

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.gemm.winograd_line import winograd_line

        return winograd_line(self, target)
