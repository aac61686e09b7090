"""Linear quantization: a real value is `(code - zero_point) * scale`."""

from __future__ import annotations

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import SUB_BYTE_CODES, DType, SubByte
from nxrt.errors import Decline
from nxrt.ops.arguments import scalar
from nxrt.ops.casts import convert, named_type, to_float4, widen, with_precision
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.blocks import repeat_blocks, with_block_weights
from nxrt.primitives.sub_byte import SubByteValue, unwrap, wrap
from nxrt.shape import dim
from nxrt.shape.rules import normalize_axis, with_size


def per_axis(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point, for the whole of `x` or along one axis, shaped to broadcast."""
    if parameter.size == 1 or not x.rank:
        return scalar(parameter, "a scale or zero point")
    axis = normalize_axis(axis, x.rank)
    vector = p.with_shape(parameter, [parameter.size], "a scale or zero point")
    return p.along(p.broadcast_to(vector, [x.shape[axis]]), axis, x.rank)


def _per_block(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """`per_axis`, or with a `block_size`, one value for each block along the axis."""
    if block_size < 0:
        raise Decline(f"block_size cannot be {block_size}")
    if not block_size or parameter.size == 1:
        return per_axis(parameter, x, axis)
    axis = normalize_axis(axis, x.rank)
    count = dim.ceil_divide(x.shape[axis], block_size)
    parameter = p.with_shape(parameter, with_size(x.shape, axis, count), "a scale or zero point")
    return parameter if count == 1 else repeat_blocks(parameter, block_size, x.shape[axis], axis)


def centre(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """`x - zero_point`, in int32, or in float32 for a float8 type."""
    wide = p.cast(x, DType.float32 if x.dtype.is_float else DType.int32)
    if zero_point is None:
        return wide
    return wide - p.broadcast_to(p.cast(zero_point, wide.dtype), x.shape)


def to_codes(
    steps: Tensor, zero_point: Tensor, saturate: int = 1, kind: SubByte | None = None
) -> Tensor:
    """Quantizes `steps`, which is `x / scale`: rounds it, adds the zero point and saturates.

    The result has the type `kind`, or else the zero point's.
    """
    dtype, offset = zero_point.dtype, p.cast(zero_point, steps.dtype)
    if dtype.is_float:
        # ORT ignores the zero point of a float8 type.
        return to_float4(steps + offset) if kind else convert(steps, dtype, saturate)
    limits = np.iinfo(dtype.storage)
    lowest, highest = (kind.lowest, kind.highest) if kind else (limits.min, limits.max)
    # NaN gives the lowest level, as it does in ORT.
    steps, top = p.apply("larger", lowest - offset, steps), highest - offset
    whole = p.cast(p.apply("rint", p.where(top < steps, top, steps)), DType.int32)
    codes = p.cast(whole + p.cast(zero_point, DType.int32), dtype)
    return wrap(codes, kind) if kind else codes


@op(since=23, sub_byte=True)
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    kind = zero_point.kind if isinstance(zero_point, SubByteValue) else None
    if zero_point is None:
        kind, code = SUB_BYTE_CODES.get(output_dtype), output_dtype or DType.uint8.value
        zero_point = p.full((), 0, kind.holder if kind else named_type(code, "output_dtype"))
    exact = {DType.int32: DType.float64, DType.float8e8m0: DType.float32}
    dtype = named_type(precision, "precision") if precision else scale.dtype
    dtype = exact.get(dtype, dtype)
    scale, zero_point = (
        _per_block(unwrap(each), x, axis, block_size) for each in (scale, zero_point)
    )
    quotient = with_precision(with_precision(x, x.dtype), dtype) / with_precision(scale, dtype)
    return to_codes(with_precision(quotient, dtype), zero_point, saturate, kind)


@op("QuantizeLinear", domain="com.microsoft", sub_byte=True, wraps=QuantizeLinear)
@op("QuantizeLinear", sub_byte=True, wraps=QuantizeLinear)
def quantize_in_float32(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, **attributes: int
) -> Tensor:
    """Before opset 23, which adds `precision`, ORT divides narrow floats in float32."""
    return QuantizeLinear(x, widen(scale), zero_point, **attributes)


@op(domain="com.microsoft", sub_byte=True)
@op(sub_byte=True)
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = named_type(output_dtype, "output_dtype") if output_dtype else scale.dtype
    zero_point = None if zero_point is None else unwrap(zero_point)
    spread = None if zero_point is None else _per_block(zero_point, x, axis, block_size)
    factor = _per_block(widen(scale), x, axis, block_size)
    y = p.cast(p.cast(centre(unwrap(x), spread), factor.dtype) * factor, dtype)
    if block_size and normalize_axis(axis, x.rank) == 0:
        return with_block_weights(y, x, scale, zero_point, block_size)
    return y


@op()
def DynamicQuantizeLinear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # One reduction finds both extremes, so `x` comes from memory once.
    signed = p.unsqueeze(x, [0]) * p.cast(1 - 2 * p.iota(2, 0, x.rank + 1), x.dtype)
    extremes = p.apply("larger", 0, p.reduce("larger", signed, range(1, x.rank + 1), keep=False))
    high, depth = (p.select(extremes, 0, i) for i in (0, 1))
    scale = p.where(high + depth > 0, (high + depth) / 255, 1)
    # The scale may be infinite, or round to 0. ORT then clamps the NaN to the top.
    steps = depth / scale
    zero_point = to_codes(p.where(steps < 255, steps, 255), p.full((), 0, DType.uint8))
    return to_codes(x / scale, zero_point), scale, zero_point
