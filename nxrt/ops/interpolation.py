"""The filters that Resize, GridSample and DeformConv weigh their samples with."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume

RADIUS = {"linear": 1, "cubic": 2}
"""The distance at which each filter falls to zero."""


def filter_weight(mode: str, offset: Tensor, cubic_a: float = -0.75) -> Tensor:
    """The weight of a sample that lies `offset` from the wanted point. NaN weighs nothing."""
    x, a = abs(offset), cubic_a
    if mode == "linear":
        return p.apply("larger", 0, 1 - x)
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (x - 1) * (x - 2) * (x - 2)
    return p.where(x < 2, p.where(x > 1, far, near), 0)


def filter_span(mode: str, at: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last input that an antialiasing filter reads, as ORT rounds them."""
    support = p.maximum(1 / scale, 1) * RADIUS[mode]
    first, end = (p.apply("floor", at + 0.5 + side + 0.5) for side in (-support, support))
    return first, end - 1


def clamped_index(position: Tensor, length: Dim) -> Tensor:
    """A whole float as an index, clamped into an axis that is not empty. NaN is in range too."""
    # AVX2 converts vectors of floats to 32-bit integers only.
    integer = DType.int32 if assume(dim.less(length, 2**30)) else DType.int64
    index = p.cast(p.clip(position, 0, length), integer)
    return p.cast(p.clip(index, 0, length - 1), DType.int64)


def weighted_samples(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """The terms that resample `axis`, on a new first axis. Both tables are `[taps, outputs]`."""
    count, outputs = indices.shape
    shape = (count, *(outputs if other == axis else 1 for other in range(x.rank)))
    samples = p.take_along(p.unsqueeze(x, [0]), {axis + 1: p.reshape(indices, shape)})
    return p.cast(samples, weights.dtype) * p.reshape(weights, shape)


def arithmetic_type(dtype: DType) -> DType:
    """The float type in which values of `dtype` are interpolated."""
    return dtype.compute if dtype.is_float else DType.float64


def rounded_to(x: Tensor, dtype: DType) -> Tensor:
    """An interpolated value in the type of its samples. Integers round and saturate."""
    if not dtype.is_integer:
        return p.cast(x, dtype)
    bits = 8 * dtype.itemsize - (dtype.kind == "int")
    low, high = -(2**bits) if dtype.kind == "int" else 0, 2**bits - 1
    x = p.apply("rint", x)
    return p.where(x >= high, high, p.cast(p.maximum(x, low), dtype))
