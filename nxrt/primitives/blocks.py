"""Weights that are packed into a few bits each, with a scale for every block of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nxrt.dtypes import DType
from nxrt.primitives import maps, views
from nxrt.primitives.products import matmul
from nxrt.primitives.tensor import MatMul, Tensor
from nxrt.shape.dim import Dim

Code = Literal["uint2", "uint4", "uint8", "float4e2m1", "float8e4m3fn"]
BITS: dict[Code, int] = {"uint2": 2, "uint4": 4, "uint8": 8, "float4e2m1": 4, "float8e4m3fn": 8}
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def unpack_bits(packed: Tensor, bits: int, count: Dim) -> Tensor:
    """The first `count` fields of each row of bytes, lowest bits first."""
    if bits < 8:
        shifts = maps.cast(maps.iota(8 // bits), DType.uint8) * bits
        fields = maps.apply("right_shift", views.unsqueeze(packed, [-1]), shifts) & (2**bits - 1)
        packed = views.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return views.narrow(packed, -1, 0, count)


def repeat_blocks(x: Tensor, block_size: int, count: Dim) -> Tensor:
    """One element for each block along the last axis, as one for each of `count` places."""
    spread = views.broadcast_to(views.unsqueeze(x, [-1]), (*x.shape, block_size))
    return views.narrow(
        views.reshape(spread, (*x.shape[:-1], x.shape[-1] * block_size)), -1, 0, count
    )


@dataclass(frozen=True)
class BlockWeights:
    """Each of `codes`, `scales` and `zeros` has one row for every column of the product."""

    code: Code
    block_size: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    """Floats, or bytes packed as the codes are. Without them, integers centre on their middle."""
    rounds_input: bool = False
    """Whether the other operand may be rounded to int8, block by block."""

    @property
    def bits(self) -> int:
        return BITS[self.code]

    def values(self, depth: Dim) -> Tensor:
        """As a float32 matrix of `[depth, columns]`."""
        codes = unpack_bits(self.codes, self.bits, depth)
        if self.code == "float4e2m1":
            steps = maps.take(maps.constant(_E2M1, DType.float32), [maps.cast(codes, DType.int64)])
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


@dataclass(eq=False, repr=False)
class BlockMatMul(MatMul):
    """A plain product, which a device may instead run straight from `weights`."""

    weights: BlockWeights


def block_matmul(a: Tensor, weights: BlockWeights) -> Tensor:
    """In float32."""
    if a.rank == 1:
        return views.squeeze(block_matmul(views.unsqueeze(a, [0]), weights), [0])
    plain = matmul(maps.cast(a, DType.float32), weights.values(a.shape[-1]))
    return BlockMatMul(plain.dtype, plain.shape, plain.inputs, 0, 1, weights)
