"""Matrix products."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import Decline, ShapeError
from nxrt.ops.casts import widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.blocks import Dequantized, block_matmul


@op()
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    if isinstance(b, Dequantized) and b.weights and a.dtype is b.dtype and a.rank:
        a = p.with_shape(a, (*a.shape[:-1], b.shape[0]), "A")
        return p.cast(block_matmul(a, b.weights), a.dtype)
    return p.matmul(a, b)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a bias along the last axis. The result is widened."""
    x = widen(x)
    return x if bias is None else x + widen(p.with_shape(bias, x.shape[-1:], "bias"))


def gemm_operands(a: Tensor, b: Tensor, transA: int, transB: int) -> tuple[Tensor, Tensor]:
    if (a.rank, b.rank) != (2, 2):
        raise ShapeError(f"A and B must be matrices, not of ranks {a.rank} and {b.rank}")
    return p.transpose(a, (1, 0)) if transA else a, p.transpose(b, (1, 0)) if transB else b


@op(since=7)
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = gemm_operands(a, b, transA, transB)
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Decline("a fractional alpha or beta on integers is not supported")
    y = p.matmul(a, b)
    if alpha != 1:
        y *= alpha
    if c is not None and beta != 0:
        y += p.broadcast_to(c if beta == 1 else c * beta, y.shape)
    return y
