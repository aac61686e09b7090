"""Activations that take more than one elementwise operation, and Dropout."""

from __future__ import annotations

import math

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.graph import Node
from nxrt.ops.casts import as_float, widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor

_MISH_IS_LINEAR_FROM = 20


@op(since=6)
def Relu(x: Tensor) -> Tensor:
    return p.maximum(x, 0)


@op(since=6)
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return p.where(x < 0, x * alpha, x)


@op(since=7)
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return p.where(x < 0, x * slope, x)


@op()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x > alpha, x, 0)


@op(since=6)
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x < 0, p.apply("expm1", x) * alpha, x)


@op(since=6)
def Selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return Elu(x, alpha=alpha) * gamma


@op()
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x < 0, p.apply("expm1", x / alpha) * alpha, x)


@op(since=6)
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return p.clip(x * alpha + beta, 0, 1)


@op()
def HardSwish(x: Tensor) -> Tensor:
    return x * HardSigmoid(x, alpha=1 / 6, beta=0.5)


@op()
def Softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@op()
def Mish(x: Tensor) -> Tensor:
    """`tanh(softplus(x))` is a ratio of two polynomials in `exp(x)`."""
    wide = widen(x)
    power = p.apply("exp", p.minimum(wide, _MISH_IS_LINEAR_FROM))
    numerator = power * (power + 2)
    return p.cast(wide * (numerator / (numerator + 2)), x.dtype)


@op()
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * p.apply("sigmoid", x if alpha == 1 else x * alpha)


@op()
def SwiGLU(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Swish(gate, alpha=alpha) * p.with_shape(value, gate.shape, "B")


@op(domain="com.microsoft")
def QuickGelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return Swish(x, alpha=alpha)


@op()
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Decline(f"approximate must be none or tanh, not {approximate!r}")
    return p.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@op()
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = as_float(x)

    def plus(shift: float) -> Tensor:
        if x.dtype.is_float:
            return x + shift
        # The sum is cut toward zero, and no digit of a 64-bit integer is lost.
        up, down = (
            p.cast(p.full((), whole(shift), DType.int64), x.dtype)
            for whole in (math.ceil, math.floor)
        )
        return x + p.where(wide < -shift, up, down)

    if x.dtype.is_integer and not abs(bias) < 2**63:
        raise Decline(f"a bias of {bias} does not fit an integer")
    return p.where(wide < -lambd, plus(bias), p.where(wide > lambd, plus(-bias), 0))


@op(since=7)
def Dropout(
    x: Tensor,
    share: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    node: Node,
) -> tuple[Tensor, Tensor]:
    may_train = training_mode is not None and p.known_scalar(training_mode) != 0
    if may_train and (share is None or p.known_scalar(share) != 0):
        raise Decline("it is random unless training_mode is a constant false: export for inference")
    # Before version 12 the specification leaves the mask open, and ORT fills it with zeros.
    return x, p.full(x.shape, node.version >= 12, x.dtype if node.version < 10 else DType.bool_)
