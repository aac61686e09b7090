"""ORT's products with weights of a few bits each."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import decline_given, scalar
from nxrt.ops.casts import BitCast, convert, widen
from nxrt.ops.linear import add_bias
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.blocks import BlockWeights, Code, block_matmul
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import assume, require, static

_INTEGER_CODES: dict[int, Code] = {2: "uint2", 4: "uint4", 8: "uint8"}
_INT8_ACCURACY = 4


def _as_matrix(x: Tensor, rows: Dim, columns: Dim, what: str) -> Tensor:
    """Reshapes to a matrix, since older models store these inputs flat."""
    problem = what + " has shape {} but must hold {} rows of {}"
    require(dim.equal(x.size, rows * columns), problem, x.shape, rows, columns)
    return p.reshape(x, (rows, columns))


def _with_depth(a: Tensor, depth: Dim) -> Tensor:
    if not a.rank:
        raise ShapeError("A cannot be a scalar")
    return p.with_shape(a, (*a.shape[:-1], depth), "A")


@op(domain="com.microsoft")
def MatMulNBits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    decline_given(g_idx=g_idx)
    if weight_prepacked:
        raise Decline("weight_prepacked is a layout for ORT's CUDA provider")
    if bits not in _INTEGER_CODES:
        raise Decline(f"bits must be 2, 4 or 8, not {bits}")
    if block_size < 16 or block_size & (block_size - 1) or min(K, N) < 0:
        raise ShapeError("block_size must be a power of two from 16 up, and K and N not negative")
    a, blocks = _with_depth(a, K), -(-K // block_size)
    if not assume(dim.less(0, b.size)):
        return p.cast(add_bias(p.full((*a.shape[:-1], N), 0, DType.float32), bias), a.dtype)
    if zero_points is not None:
        length = -(-blocks * bits // 8) if zero_points.dtype is DType.uint8 else blocks
        zero_points = _as_matrix(zero_points, N, length, "zero_points")
    weights = BlockWeights(
        _INTEGER_CODES[bits],
        block_size,
        _as_matrix(b, N, blocks * block_size * bits // 8, "B"),
        _as_matrix(scales, N, blocks, "scales"),
        zero_points,
        rounds_input=accuracy_level == _INT8_ACCURACY,
    )
    return p.cast(add_bias(block_matmul(a, weights), bias), a.dtype)


def _small_floats(a: Tensor, code: Code, b: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """`a @ b.T`, where `b` holds float8 or float4 codes with a scale for each block."""
    if b.rank != 2 or block_size < 1:
        raise ShapeError("B must be a matrix, and block_size positive")
    columns = static(b.shape[0], "the number of columns")
    depth = static(b.shape[1], "the depth") * (2 if code == "float4e2m1" else 1)
    scales = p.with_shape(scales, (columns, -(-depth // block_size)), "the scale")
    return block_matmul(_with_depth(a, depth), BlockWeights(code, block_size, b, scales))


@op(domain="com.microsoft")
def MatMulBlockQuantizedFp8Weight(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    a_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 128,
) -> Tensor:
    left = widen(a)
    if a_scale is not None:
        a_scale = scalar(a_scale, "a_scale")
        left = widen(convert(left / a_scale, DType.float8e4m3fn)) * a_scale
    y = _small_floats(left, "float8e4m3fn", b, b_scale, block_size)
    return p.cast(add_bias(y, bias), a.dtype)


@op(domain="com.microsoft")
def MatMulBlockQuantizedFp4Weight(
    a: Tensor,
    b: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 16,
) -> Tensor:
    """The schema leaves `input_scale` unused where only the weights are quantized."""
    scales = BitCast(weight_scale, to=DType.float8e4m3fn.value)
    y = _small_floats(a, "float4e2m1", b, scales, block_size)
    return p.cast(add_bias(y * scalar(weight_scale_2, "weight_scale_2"), bias), a.dtype)
