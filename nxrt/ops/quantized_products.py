"""MatMul and Conv on quantized tensors. Their integer sums are exact in int32."""

from __future__ import annotations

from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.arguments import scalar
from nxrt.ops.casts import widen
from nxrt.ops.convolution import Conv, with_bias
from nxrt.ops.quantization import centre, per_axis, to_codes
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.rules import with_size


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point for each row (`axis` -2) or column (-1) of `x`, shaped to broadcast."""
    if x.rank == 1 or parameter.size == 1:
        return scalar(parameter, "a scale or zero point")
    if parameter.rank == 1:
        return per_axis(parameter, x, axis)
    depth_axis = x.rank - (1 if axis == -2 else 2)
    return p.broadcast_to(parameter, with_size(x.shape, depth_axis, 1))


def product_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """The scale of the integer product `a @ b`: both scales multiplied, shaped to broadcast."""
    factor = _per_line(widen(a_scale), a, -2) * _per_line(widen(b_scale), b, -1)
    if factor.rank and 1 in (a.rank, b.rank):
        return p.squeeze(factor, [-2 if a.rank == 1 else -1])
    return factor


@op()
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    a = centre(a, None if a_zero_point is None else _per_line(a_zero_point, a, -2))
    b = centre(b, None if b_zero_point is None else _per_line(b_zero_point, b, -1))
    if a.dtype is not b.dtype:
        a, b = p.cast(a, DType.float32), p.cast(b, DType.float32)
    return p.matmul(a, b)


@op()
def QLinearMatMul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = p.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), DType.float32)
    factor = product_scale(a, a_scale, b, b_scale) / scalar(widen(y_scale), "y_scale")
    return to_codes(sums * factor, scalar(y_zero_point, "y_zero_point"))


@op(wraps=Conv)
def ConvInteger(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    x = centre(x, None if x_zero_point is None else scalar(x_zero_point, "x_zero_point"))
    w = centre(w, None if w_zero_point is None else per_axis(w_zero_point, w, 0))
    return Conv(x, w, **attributes)


@op(wraps=Conv)
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = with_bias(ConvInteger(x, w, x_zero_point, w_zero_point, **attributes), bias)
    factor = scalar(x_scale, "x_scale") * per_axis(w_scale, sums, 1) / scalar(y_scale, "y_scale")
    return to_codes(p.cast(sums, DType.float32) * factor, scalar(y_zero_point, "y_zero_point"))
