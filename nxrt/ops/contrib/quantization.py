"""The quantized ops of `com.microsoft`. Each amounts to dequantize, a float op, and quantize.

Equal scales put many results on a rounding tie, so the arithmetic is in the order of ORT's kernels.
"""

from __future__ import annotations

import math
from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops.activations import LeakyRelu
from nxrt.ops.arguments import require_both, require_rank, scalar
from nxrt.ops.casts import widen
from nxrt.ops.contrib.attention import Attention
from nxrt.ops.linear import gemm_operands
from nxrt.ops.normalization import softmax
from nxrt.ops.pooling import divisors, sums_in_order
from nxrt.ops.quantization import DequantizeLinear, DynamicQuantizeLinear, QuantizeLinear, to_codes
from nxrt.ops.quantized_products import MatMulInteger, product_scale
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume, require
from nxrt.shape.rules import normalize_axis
from nxrt.shape.window import slide_loosely

_PRODUCTS = "QLinearConv", "QLinearMatMul", "QGemm"


def _scale(scale: Tensor) -> Tensor:
    return scalar(widen(scale), "a scale")


def _zero(zero_point: Tensor | None, like: Tensor) -> Tensor:
    """The zero point as a scalar. If it is omitted, 0 in the type of `like`."""
    return p.full((), 0, like.dtype) if zero_point is None else scalar(zero_point, "a zero point")


def _float_zero(zero_point: Tensor | None, like: Tensor) -> Tensor:
    return p.cast(_zero(zero_point, like), DType.float32)


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    return p.cast(x, DType.int32) - p.cast(_zero(zero_point, x), DType.int32)


def _round_to(levels: Tensor, like: Tensor) -> Tensor:
    """Rounds and saturates `levels`, which include the zero point, to the type of `like`."""
    return to_codes(levels, _zero(None, like))


def _dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    zero_point = None if zero_point is None else scalar(zero_point, "a zero point")
    return DequantizeLinear(x, _scale(scale), zero_point)


def _quantize(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return QuantizeLinear(y, scalar(scale, "a scale"), _zero(zero_point, like))


def _requantize(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor
) -> Tensor:
    """As in ORT, `x` is copied if the scale and the zero point stay the same."""
    y = _quantize(_dequantize(x, x_scale, x_zero_point), y_scale, y_zero_point, x)
    same_zero = p.equal(_zero(x_zero_point, x), _zero(y_zero_point, x))
    return p.where(p.equal(_scale(x_scale), _scale(y_scale)) & same_zero, x, y)


@op(domain="com.microsoft")
def QLinearAdd(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor | None,
    b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None,
    c_scale: Tensor, c_zero_point: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if any(x.origin is not None and x.origin.op_type in _PRODUCTS for x in (a, b)):
        # In this form the compiler folds the addition into the product's own scaling.
        c = _dequantize(a, a_scale, a_zero_point) + _dequantize(b, b_scale, b_zero_point)
        return _quantize(c, c_scale, c_zero_point, a)
    a_ratio, b_ratio = (_scale(scale) / _scale(c_scale) for scale in (a_scale, b_scale))
    offset = p.apply(
        "multiply_add",
        a_ratio,
        _float_zero(a_zero_point, a),
        b_ratio * _float_zero(b_zero_point, b),
    )
    levels = _float_zero(c_zero_point, a) - offset
    for x, ratio in (b, b_ratio), (a, a_ratio):
        levels = p.apply("multiply_add", p.cast(x, DType.float32), ratio, levels)
    return _round_to(levels, a)


@op(domain="com.microsoft")
def QLinearMul(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor | None,
    b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None,
    c_scale: Tensor, c_zero_point: Tensor | None = None,
) -> Tensor:  # fmt: skip
    steps = p.cast(_centred(a, a_zero_point) * _centred(b, b_zero_point), DType.float32)
    ratio = _scale(a_scale) * _scale(b_scale) / _scale(c_scale)
    return _round_to(steps * ratio + _float_zero(c_zero_point, a), a)


@op(domain="com.microsoft")
def QLinearSigmoid(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = p.apply("sigmoid", _dequantize(x, x_scale, x_zero_point))
    return _quantize(y, y_scale, y_zero_point, x)


@op(domain="com.microsoft")
def QLinearLeakyRelu(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None, *, alpha: float = 0.01,
) -> Tensor:  # fmt: skip
    y = LeakyRelu(_dequantize(x, x_scale, x_zero_point), alpha=alpha)
    return _quantize(y, y_scale, y_zero_point, x)


@op(domain="com.microsoft")
def QLinearSoftmax(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None, *, axis: int = -1, opset: int,
) -> Tensor:  # fmt: skip
    axis = normalize_axis(axis, x.rank)
    axes = range(axis, x.rank if opset < 13 else axis + 1)
    y = softmax(_dequantize(x, x_scale, x_zero_point), axes)
    # ORT rounds `1 / y_scale` down to a whole number.
    return to_codes(y * p.apply("floor", 1 / _scale(y_scale)), _zero(y_zero_point, x))


@op(domain="com.microsoft")
def QLinearWhere(
    condition: Tensor, x: Tensor, x_scale: Tensor, x_zero_point: Tensor,
    y: Tensor, y_scale: Tensor, y_zero_point: Tensor, z_scale: Tensor, z_zero_point: Tensor,
) -> Tensor:  # fmt: skip
    x = _requantize(x, x_scale, x_zero_point, z_scale, z_zero_point)
    y = _requantize(y, y_scale, y_zero_point, z_scale, z_zero_point)
    return p.where(condition, x, y)


@op(domain="com.microsoft")
def QLinearConcat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ShapeError("each part needs its codes, a scale and a zero point")
    parts = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return p.concatenate([_requantize(*part, y_scale, y_zero_point) for part in parts], axis)


@op(domain="com.microsoft")
def QLinearGlobalAveragePool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None, *, channels_last: int = 0,
) -> Tensor:  # fmt: skip
    require_rank(x, 3)
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    area = p.full((), dim.product(x.shape[d] for d in space), DType.float32)
    sums = p.cast(p.reduce("add", _centred(x, x_zero_point), space), DType.float32)
    return to_codes(sums * (_scale(x_scale) / (_scale(y_scale) * area)), _zero(y_zero_point, x))


@op(domain="com.microsoft")
def QLinearAveragePool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None,
    y_scale: Tensor, y_zero_point: Tensor | None = None,
    *, auto_pad: str = "NOTSET", ceil_mode: int = 0, channels_last: int = 0,
    count_include_pad: int = 0, kernel_shape: tuple[int, ...], pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:  # fmt: skip
    require_rank(x, 3)
    image = p.move_axis(x, -1, 1) if channels_last else x
    space = image.shape[2:]
    windows = slide_loosely(space, kernel_shape, strides, (), pads, auto_pad, ceil_mode)
    is_global = dim.both(
        *(dim.equal(n, w.size) for n, w in zip(space, windows, strict=True)),
        *(dim.equal(margin, 0) for w in windows for margin in (w.before, w.after)),
    )
    if not dim.varies(is_global) and not assume(1 - is_global):
        parameters = x_scale, x_zero_point, y_scale, y_zero_point
        return QLinearGlobalAveragePool(x, *parameters, channels_last=channels_last)
    real = _dequantize(image, x_scale, x_zero_point)
    count = math.prod(kernel_shape) if count_include_pad else divisors(real, windows, False)
    mean = sums_in_order(real, windows) / count
    y = _round_to(mean / _scale(y_scale) + _float_zero(y_zero_point, x), x)
    return p.move_axis(y, 1, -1) if channels_last else y


def _is_per_tensor(scale: Tensor) -> bool:
    return scale.rank < 2 and assume(dim.equal(scale.size, 1))


def _suits_columns(scale: Tensor, b: Tensor) -> bool:
    """Whether `scale` has one number for all of `b`, or one for each column of each matrix."""
    if b.rank >= 2 and scale.rank == (1 if b.rank == 2 and scale.rank == 1 else b.rank):
        wanted = (*b.shape[:-2], 1, b.shape[-1])[-scale.rank :]
        fits = dim.both(*map(dim.equal, scale.shape, wanted))
        if assume(dim.either(fits, dim.equal(scale.size, 1)) if scale.rank == 1 else fits):
            return True
    return _is_per_tensor(scale)


@op(domain="com.microsoft")
def MatMulIntegerToFloat(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    y = p.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), DType.float32)
    # As in ORT, the scales change places if A's is neither one number nor one for each row.
    if not _is_per_tensor(a_scale) and (
        a_scale.rank == 1 or not assume(dim.equal(a_scale.shape[-1], 1))
    ):
        a_scale, b_scale = b_scale, a_scale
    # ORT broadcasts a scale of any other shape over the result, after it has added the bias.
    scales = (a_scale, _is_per_tensor(a_scale)), (b_scale, _suits_columns(b_scale, b))
    early = (scale if is_early else p.full((), 1, y.dtype) for scale, is_early in scales)
    y *= product_scale(a, next(early), b, next(early))
    if bias is not None:
        columns = y.shape[-1:] if b.rank > 1 else ()
        problem = "bias has shape {} but the result has {}", bias.shape, y.shape
        require(dim.equal(bias.size, dim.product(columns)), *problem)
        y += widen(p.reshape(bias, columns))
    for scale, is_early in scales:
        if not is_early:
            extra = range(max(scale.rank - y.rank, 0))
            y *= p.broadcast_to(p.squeeze(widen(scale), extra), y.shape)
    return p.cast(y, a_scale.dtype)


@op(domain="com.microsoft")
def DynamicQuantizeMatMul(
    a: Tensor, b: Tensor, b_scale: Tensor,
    b_zero_point: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    codes, scale, zero_point = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@op(domain="com.microsoft")
def QGemm(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor,
    b: Tensor, b_scale: Tensor, b_zero_point: Tensor,
    c: Tensor | None = None, y_scale: Tensor | None = None, y_zero_point: Tensor | None = None,
    *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    a, b = gemm_operands(a, b, transA, transB)
    require_both(y_scale, y_zero_point, "y_scale and y_zero_point")
    sums = MatMulInteger(a, b, scalar(a_zero_point, "a_zero_point"), b_zero_point)
    if c is not None:
        sums += p.broadcast_to(c, sums.shape)
    factor = product_scale(a, scalar(a_scale, "a_scale") * alpha, b, b_scale)
    y = p.cast(sums, DType.float32)
    if y_scale is None:
        return y * factor
    return to_codes(y * (factor / _scale(y_scale)), _zero(y_zero_point, a))


@op(domain="com.microsoft", wraps=Attention)
def QAttention(
    x: Tensor, weights: Tensor, bias: Tensor, input_scale: Tensor, weight_scale: Tensor,
    mask_index: Tensor | None = None, input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None, past: Tensor | None = None, **attributes: Any,
) -> list[Tensor | None]:  # fmt: skip
    x = _dequantize(x, input_scale, input_zero_point)
    weights = DequantizeLinear(weights, widen(weight_scale), weight_zero_point)
    past = None if past is None else widen(past)
    results = Attention(x, weights, widen(bias), mask_index, past, **attributes)
    return [None if y is None else p.cast(y, bias.dtype) for y in results]
