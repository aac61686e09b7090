"""The `com.microsoft` ops on codes. Each dequantizes, does a float op and quantizes again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops.activations import LeakyRelu
from nxrt.ops.arguments import require_both, require_rank
from nxrt.ops.casts import widen
from nxrt.ops.contrib_attention import Attention
from nxrt.ops.elementwise import scalar
from nxrt.ops.normalization import softmax
from nxrt.ops.pooling import AveragePool, GlobalAveragePool
from nxrt.ops.quantization import (
    DequantizeLinear,
    DynamicQuantizeLinear,
    MatMulInteger,
    QuantizeLinear,
    product_scale,
)
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.rules import normalize_axis

_MICROSOFT = "com.microsoft"


def _real(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    zero_point = None if zero_point is None else scalar(zero_point, "a zero point")
    return DequantizeLinear(x, scalar(widen(scale), "a scale"), zero_point)


def _codes(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    zero = p.full((), 0, like.dtype) if zero_point is None else scalar(zero_point, "a zero point")
    return QuantizeLinear(y, scalar(scale, "a scale"), zero)


@op("QuantizeLinear", domain=_MICROSOFT, sub_byte=True)
def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return QuantizeLinear(x, scale, zero_point, axis=axis)


@op("DequantizeLinear", domain=_MICROSOFT, sub_byte=True)
def dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return DequantizeLinear(x, scale, zero_point, axis=axis)


def _binary(operation: str) -> Callable[..., Tensor]:
    def lower(
        a: Tensor, a_scale: Tensor, a_zero_point: Tensor | None,
        b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None,
        c_scale: Tensor, c_zero_point: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        c = p.apply(operation, _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _codes(c, c_scale, c_zero_point, a)

    return lower


op("QLinearAdd", domain=_MICROSOFT)(_binary("add"))
op("QLinearMul", domain=_MICROSOFT)(_binary("multiply"))


@op(domain=_MICROSOFT)
def QLinearSigmoid(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _codes(p.apply("sigmoid", _real(x, x_scale, x_zero_point)), y_scale, y_zero_point, x)


@op(domain=_MICROSOFT)
def QLinearLeakyRelu(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None, *, alpha: float = 0.01,
) -> Tensor:  # fmt: skip
    return _codes(LeakyRelu(_real(x, x_scale, x_zero_point), alpha=alpha), y_scale, y_zero_point, x)


@op(domain=_MICROSOFT)
def QLinearSoftmax(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None, *, axis: int = -1, opset: int,
) -> Tensor:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    y = softmax(_real(x, x_scale, x_zero_point), range(axis, x.rank if opset < 13 else axis + 1))
    return _codes(y, y_scale, y_zero_point, x)


@op(domain=_MICROSOFT)
def QLinearWhere(
    condition: Tensor, x: Tensor, x_scale: Tensor, x_zero_point: Tensor,
    y: Tensor, y_scale: Tensor, y_zero_point: Tensor, z_scale: Tensor, z_zero_point: Tensor,
) -> Tensor:  # fmt: skip
    z = p.where(condition, _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point))
    return _codes(z, z_scale, z_zero_point, x)


@op(domain=_MICROSOFT)
def QLinearConcat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ShapeError("each part needs its codes, a scale and a zero point")
    parts = (_real(*inputs[i : i + 3]) for i in range(0, len(inputs), 3))
    return p.concatenate([_codes(x, y_scale, y_zero_point, inputs[0]) for x in parts], axis)


def _pooled(pool: Callable[..., Tensor], x: Tensor, channels_last: int, **geometry: Any) -> Tensor:
    require_rank(x, 3)
    if not channels_last:
        return pool(x, **geometry)
    return p.move_axis(pool(p.move_axis(x, -1, 1), **geometry), 1, -1)


@op(domain=_MICROSOFT)
def QLinearGlobalAveragePool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor,
    *, channels_last: int = 0,
) -> Tensor:  # fmt: skip
    y = _pooled(GlobalAveragePool, _real(x, x_scale, x_zero_point), channels_last)
    return _codes(y, y_scale, y_zero_point, x)


@op(domain=_MICROSOFT)
def QLinearAveragePool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None,
    *, auto_pad: str = "NOTSET", ceil_mode: int = 0, channels_last: int = 0,
    count_include_pad: int = 0, kernel_shape: tuple[int, ...], pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (), node: Node,
) -> Tensor:  # fmt: skip
    attributes = {"channels_last": channels_last} | node.attributes
    y = _pooled(AveragePool, _real(x, x_scale, x_zero_point), **attributes)
    return _codes(y, y_scale, y_zero_point, x)


@op(domain=_MICROSOFT)
def MatMulIntegerToFloat(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sums = p.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), DType.float32)
    y = sums * product_scale(a, a_scale, b, b_scale)
    if bias is not None:
        y += widen(p.with_shape(bias, y.shape[-1:], "bias"))
    return p.cast(y, a_scale.dtype)


@op(domain=_MICROSOFT)
def DynamicQuantizeMatMul(
    a: Tensor, b: Tensor, b_scale: Tensor,
    b_zero_point: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    codes, scale, zero_point = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@op(domain=_MICROSOFT)
def QGemm(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor,
    b: Tensor, b_scale: Tensor, b_zero_point: Tensor,
    c: Tensor | None = None, y_scale: Tensor | None = None, y_zero_point: Tensor | None = None,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    if (a.rank, b.rank) != (2, 2):
        raise ShapeError(f"A and B must be matrices, not of ranks {a.rank} and {b.rank}")
    require_both(y_scale, y_zero_point, "y_scale and y_zero_point")
    a, b = (p.transpose(x, (1, 0)) if flips else x for x, flips in ((a, transA), (b, transB)))
    sums = MatMulInteger(a, b, scalar(a_zero_point, "a_zero_point"), b_zero_point)
    if c is not None:
        sums += p.broadcast_to(c, sums.shape)
    factor = product_scale(a, scalar(a_scale, "a_scale") * alpha, b, b_scale)
    y = p.cast(sums, DType.float32) * factor
    return y if y_scale is None else _codes(y, y_scale, y_zero_point, a)


@op(domain=_MICROSOFT)
def QAttention(
    x: Tensor, weights: Tensor, bias: Tensor, input_scale: Tensor, weight_scale: Tensor,
    mask_index: Tensor | None = None, input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None, past: Tensor | None = None,
    *, num_heads: int, do_rotary: int = 0, mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0, scale: float = 0.0, unidirectional: int = 0, node: Node,
) -> list[Tensor | None]:  # fmt: skip
    x = _real(x, input_scale, input_zero_point)
    weights = DequantizeLinear(weights, widen(weight_scale), weight_zero_point)
    past = None if past is None else widen(past)
    results = Attention(x, weights, widen(bias), mask_index, past, **node.attributes)
    return [None if y is None else p.cast(y, bias.dtype) for y in results]
