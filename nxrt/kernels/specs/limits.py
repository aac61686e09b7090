"""Kernels that measure a machine's limits. They are called through ctypes, with no launch."""

from nxrt.dtypes import DType
from nxrt.kernels.specs import InOut, Size, Spec


class MultiplyAdds(Spec):
    """Advances each of `streams` vectors in `data` by `count` multiply-adds."""

    implementation = "nxrt.kernels.cpu.limits:multiply_adds"
    dtype, framed = DType.float32, False
    streams: int
    data: InOut
    count: Size


class Reads(MultiplyAdds):
    """Reads `streams` runs of `count` elements side by side, and leaves their sum in front."""

    implementation = "nxrt.kernels.cpu.limits:reads"
