"""The mean and the variance of groups of channels, from one pass over a channels-last image."""

from typing import Annotated

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, Hint, In, Out, Size, Spec
from nxrt.shape.dim import Dim
from nxrt.target import Target


class Moments(Spec):
    """Both stages take `x` as `[images, pixels, channels]`, with its pixels cut into `parts`."""

    dtype = DType.float32

    x: In
    images: Hint
    pixels: Size
    channels: Size
    parts: Size


class ChannelSums(Moments):
    """An item is one part of one image."""

    sums: Annotated[Out, DType.float64]  # `[images, parts, 2, channels]`

    def work(self, target: Target) -> tuple[Dim, Dim]:
        terms = self.pixels * self.channels // self.parts
        return self.images * self.parts, 2 * terms // target.lanes(DType.float64)

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.moments import channel_sums

        return channel_sums


class GroupMoments(Moments):
    """An item is one group of one image."""

    mean: Out
    variance: Out
    means: Out  # these two repeat them for each channel of the group
    variances: Out
    sums: Annotated[In, DType.float64]
    groups: Size

    def work(self, target: Target) -> tuple[Dim, Dim]:
        return self.images * self.groups, (2 * self.parts + 20) * self.channels // self.groups

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.moments import group_moments

        return group_moments
