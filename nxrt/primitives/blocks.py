"""Block-quantized weights: codes of a few bits, with a scale for each block of them."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Literal

from nxrt.dtypes import DType, SubByte
from nxrt.primitives import maps, views
from nxrt.primitives.products import matmul
from nxrt.primitives.sub_byte import SubByteValue, decode, field, interleave
from nxrt.primitives.tensor import Constant, Map, MatMul, Tensor
from nxrt.shape.dim import Dim
from nxrt.shape.rules import with_size

Code = Literal["uint2", "uint4", "uint8", "float4e2m1", "float8e4m3fn"]
BITS: dict[Code, int] = {"uint2": 2, "uint4": 4, "uint8": 8, "float4e2m1": 4, "float8e4m3fn": 8}
_CODES: dict[tuple[int, bool], Code] = {
    (bits, code.startswith("float")): code for code, bits in BITS.items()
}


def unpack_bits(packed: Tensor, bits: int, count: Dim) -> Tensor:
    """The first `count` fields of each row of bytes, lowest bits first."""
    if bits < 8:
        shifts = maps.cast(maps.iota(8 // bits), DType.uint8) * bits
        fields = maps.apply("right_shift", views.unsqueeze(packed, [-1]), shifts) & (2**bits - 1)
        packed = views.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return views.narrow(packed, -1, 0, count)


def repeat_blocks(x: Tensor, block_size: int, count: Dim, axis: int = -1) -> Tensor:
    """Repeats each element along `axis` `block_size` times, and keeps the first `count`."""
    axis %= x.rank
    spread = views.unsqueeze(x, [axis + 1])
    spread = views.broadcast_to(spread, with_size(spread.shape, axis + 1, block_size))
    spread = views.reshape(spread, with_size(x.shape, axis, x.shape[axis] * block_size))
    return views.narrow(spread, axis, 0, count)


@dataclass(frozen=True)
class BlockWeights:
    """A matrix whose element `[k, n]` is `(codes[n, k] - zeros[n, b]) * scales[n, b]`.

    `b` is `k // block_size`. The codes of each `n` are packed into a row of bytes.
    """

    code: Code
    block_size: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    """Zero points: floats, or packed as the codes are. Integers default to `2 ** (bits - 1)`."""
    rounds_input: bool = False
    """Whether the other operand may be rounded to int8, block by block."""

    @property
    def bits(self) -> int:
        return BITS[self.code]

    def values(self, depth: Dim) -> Tensor:
        """The dequantized matrix, as float32 `[depth, columns]`."""
        codes = unpack_bits(self.codes, self.bits, depth)
        if self.code == "float4e2m1":
            steps = decode(codes, SubByte.float4e2m1)
        else:
            steps = maps.cast(codes, DType.float32)
        if (zeros := self.zeros) is not None:
            if zeros.dtype is DType.uint8:
                zeros = unpack_bits(zeros, self.bits, self.scales.shape[-1])
            steps -= repeat_blocks(maps.cast(zeros, DType.float32), self.block_size, depth)
        elif self.code.startswith("uint"):
            steps -= 2 ** (self.bits - 1)
        scales = repeat_blocks(maps.cast(self.scales, DType.float32), self.block_size, depth)
        return views.transpose(steps * scales, (1, 0))


class BlockMatMul(MatMul):
    """A `MatMul` by dequantized weights. A device may read the packed `weights` instead."""

    weights: BlockWeights


def block_matmul(a: Tensor, weights: BlockWeights) -> Tensor:
    """`a @ weights`, in float32."""
    if a.rank == 1:
        return views.squeeze(block_matmul(views.unsqueeze(a, [0]), weights), [0])
    plain = matmul(maps.cast(a, DType.float32), weights.values(a.shape[-1]))
    return BlockMatMul(plain.dtype, plain.shape, plain.inputs, 0, 1, weights)


class Dequantized(Map):
    """The result of a DequantizeLinear. A MatMul that reads it may use the packed `weights`."""

    weights: BlockWeights | None = None


def _packed_by_column(rows: Tensor, bits: int) -> Tensor:
    """Transposes a matrix of `bits`-wide codes. Both it and the result have their rows packed."""
    count = 8 // bits
    lines = [views.narrow(rows, 0, i, rows.shape[0] // count, count) for i in range(count)]

    def column(position: int) -> Tensor:
        parts = (field(line, position, bits) * (1 << i * bits) for i, line in enumerate(lines))
        return functools.reduce(operator.or_, parts)

    return views.transpose(interleave([column(i) for i in range(count)]), (1, 0))


def with_block_weights(
    y: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, block_size: int
) -> Tensor:
    """`y`, the dequantized `codes`, as a `Dequantized` if `BlockWeights` can hold them."""
    kind, packed = (codes.kind, codes.packed) if isinstance(codes, SubByteValue) else (None, codes)
    bits = kind.bits if kind else 8 * codes.dtype.itemsize
    code = _CODES.get((bits, codes.dtype.is_float))
    if not (isinstance(y, Map) and isinstance(packed, Constant) and y.rank == scales.rank == 2):
        return y
    (depth, columns), count = y.shape, max(8 // bits, 1)
    is_simple = not codes.dtype.is_float or (kind is not None and zeros is None)
    if not (code and is_simple) or depth % block_size or block_size % 16 or columns % count:
        return y
    if any(x is not None and x.shape != (depth // block_size, columns) for x in (scales, zeros)):
        return y
    rows = maps.cast(views.reshape(packed, (depth, columns // count)), DType.uint8)
    is_signed, middle = codes.dtype.kind == "int", 2 ** (bits - 1)
    if is_signed:
        rows ^= sum(middle << (i * bits) for i in range(count))
    if zeros is not None:
        zeros = maps.cast(zeros, DType.float16) + middle * is_signed
    elif codes.dtype is DType.uint8:
        zeros = maps.full(scales.shape, 0, DType.float16)
    scales = views.transpose(scales, (1, 0))
    zeros = None if zeros is None else views.transpose(zeros, (1, 0))
    weights = BlockWeights(code, block_size, _packed_by_column(rows, bits), scales, zeros)
    return Dequantized(y.dtype, y.shape, y.inputs, y.op, y.detail, weights)
