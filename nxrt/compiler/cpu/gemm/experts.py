"""Packs the weights of a mixture of experts, and describes the kernel that multiplies by them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blockwise import ROUNDED_RUN, multiplies_bytes, rounded_runs
from nxrt.compiler.cpu.gemm.exact_halves import half_panels
from nxrt.compiler.cpu.gemm.panels import Panels, UnpackedZeros
from nxrt.compiler.weights import Prepacked
from nxrt.dtypes import DType
from nxrt.kernels.specs.experts import BlockwiseExperts, Experts
from nxrt.primitives import Tensor, calls
from nxrt.primitives.tensor import Call
from nxrt.shape.dim import product
from nxrt.target import Target

_WHOLE_COLUMN = 1 << 40
"""The size of a block that no depth reaches."""


class PackedExperts(NamedTuple):
    """`a, choices, panels[, scales, zeros] -> y`, where the rows of `y` are whole panels."""

    bits: int
    block_size: int
    vectors: int


def in_panels(x: Tensor, width: int, group: int = 1) -> Prepacked:
    """A constant of `[*batch, depth, columns]`, packed as a product would pack it."""
    *batch, depth, columns = cast(tuple[int, ...], x.shape)
    shape = (*batch, -(-columns // width), -(-depth // group), width, group)
    if halves := half_panels(x, width):
        return Prepacked(halves.dtype, shape, (x,), halves)
    return Prepacked(x.dtype, shape, (x,), Panels(width, group))


def expand_experts(call: Call, operation: calls.ExpertProduct, target: Target) -> Tensor:
    a, choices, *tables = (x.source for x in call.inputs)
    weights, *rest = (p.transpose(x, (0, 2, 1)) for x in tables)
    bits, block_size = operation.bits, operation.block_size or _WHOLE_COLUMN
    rounds = operation.rounds_input and multiplies_bytes(bits, target)
    vectors = 2 if rounds else target.tile_vectors
    width = vectors * target.lanes(DType.float32)
    packed = [in_panels(weights, width, 4 if bits else 1), *(in_panels(x, width) for x in rest[:1])]
    for zeros in rest[1:]:
        packing = UnpackedZeros(width, bits, cast(int, rest[0].shape[1]))
        packed.append(Prepacked(zeros.dtype, packed[1].shape, (zeros,), packing))
    if bits:
        a = p.pad(a, [(0, 0), (0, packed[0].shape[2] * (32 // bits) - a.shape[1])])
        a = rounded_runs(a, min(block_size, ROUNDED_RUN), bits, len(rest) > 1) if rounds else a
    [(dtype, (routes, columns))] = call.results
    result = dtype, (routes, packed[0].shape[1] * width)
    [y] = p.call(PackedExperts(bits, block_size, vectors), [a, choices, *packed], [result])
    return p.narrow(y, 1, 0, columns)


def experts_spec(operation: PackedExperts, operands: Sequence[Any]) -> Experts:
    (bits, block_size, vectors), (out, a, choices, b, *tables) = operation, operands
    shared: dict[str, Any] = dict(  # noqa: C408
        left=a.dtype, right=b.dtype, vectors=vectors, out=out, a=a, choices=choices, b=b,
        routes=product(choices.shape), share=choices.shape[1], row_length=a.shape[1],
        experts=b.shape[0], panels=b.shape[1], lines=b.shape[2],
    )  # fmt: skip
    if not bits:
        return Experts(**shared)
    run = min(block_size, ROUNDED_RUN) if a.dtype is DType.int8 else block_size
    scales, zeros = tables[0], tables[-1]
    return BlockwiseExperts(
        code=f"uint{bits}", bits=bits, block_words=block_size * bits // 32,
        run_words=run * bits // 32, scale_type=scales.dtype, zero_type=zeros.dtype,
        has_zeros=len(tables) > 1, scales=scales, zeros=zeros, **shared,
    )  # fmt: skip
