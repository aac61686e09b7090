"""The `com.microsoft` products and activations that ORT's optimiser fuses from ordinary ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nxrt import primitives as p
from nxrt.errors import Decline, ShapeError
from nxrt.ops import activations
from nxrt.ops.casts import widen
from nxrt.ops.convolution import Conv
from nxrt.ops.linear import Gemm, add_bias
from nxrt.ops.registry import op
from nxrt.primitives import Tensor

_ACTIVATIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "": (0, lambda x: x),
    "Relu": (0, activations.Relu),
    "Tanh": (0, lambda x: p.apply("tanh", x)),
    "Sigmoid": (0, lambda x: p.apply("sigmoid", x)),
    "LeakyRelu": (1, lambda x, alpha: activations.LeakyRelu(x, alpha=alpha)),
    "HardSigmoid": (2, lambda x, alpha, beta: activations.HardSigmoid(x, alpha=alpha, beta=beta)),
    "Clip": (2, p.clip),
}
"""For each fused activation: its number of parameters, and its function."""


def _activate(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name not in _ACTIVATIONS:
        raise Decline(f"its activation {name!r} is not supported")
    count, function = _ACTIVATIONS[name]
    if len(parameters) < count:
        raise ShapeError(f"its activation {name} needs {count} parameters")
    return function(x, *parameters[:count])


@op(domain="com.microsoft")
def Gelu(x: Tensor) -> Tensor:
    return p.apply("gelu", x)


@op(domain="com.microsoft")
def BiasGelu(x: Tensor, bias: Tensor) -> Tensor:
    return p.cast(p.apply("gelu", add_bias(x, bias)), x.dtype)


@op(domain="com.microsoft")
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return p.cast(p.apply("gelu_tanh", add_bias(x, bias)), x.dtype)


def _transposed(x: Tensor, batch: int, matrix: int) -> Tensor:
    if batch and x.rank < 3:
        raise ShapeError(f"an input of rank {x.rank} has no batch to transpose")
    x = p.move_axis(x, 0, -2) if batch else x
    return p.move_axis(x, -1, -2) if matrix and x.rank > 1 else x


@op(domain="com.microsoft")
def FusedMatMul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    operands = _transposed(a, transBatchA, transA), _transposed(b, transBatchB, transB)
    if alpha == 1:
        return p.matmul(*operands)
    # The product may overflow a half that the scaled product fits.
    return p.cast(p.matmul(*map(widen, operands)) * alpha, a.dtype)


@op(domain="com.microsoft", wraps=Gemm)
def FusedGemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activate(Gemm(a, b, c, **attributes), activation, parameters)


@op(domain="com.microsoft", wraps=Conv)
def FusedConv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Tensor:
    y = Conv(x, weights, bias, **attributes)
    if residual is not None:
        y += p.with_shape(residual, y.shape, "Z")
    return _activate(y, activation, activation_params)
