"""Kernels that measure a machine's limits. They are called through ctypes, with no launch."""

from nxrt.dtypes import DType
from nxrt.kernels.specs import Function, InOut, Size, Spec
from nxrt.target import Target


class MultiplyAdds(Spec):
    """Advances each of `streams` vectors in `data` by `count` multiply-adds."""

    dtype, framed = DType.float32, False
    streams: int
    data: InOut
    count: Size

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.limits import multiply_adds

        return multiply_adds(self, target)


class Reads(MultiplyAdds):
    """Reads `streams` runs of `count` elements side by side, and leaves their sum in front."""

    def build(self, target: Target) -> Function:
        from nxrt.kernels.cpu.limits import reads

        return reads(self, target)
