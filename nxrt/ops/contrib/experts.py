"""Mixtures of experts: each token goes through the `k` perceptrons that its router scores best."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.activations import Gelu, Relu, Swish
from nxrt.ops.arguments import decline_given, expect_rank
from nxrt.ops.casts import widen
from nxrt.ops.normalization import softmax
from nxrt.ops.registry import op
from nxrt.ops.topk import top_indices
from nxrt.primitives import Tensor, calls
from nxrt.primitives.tensor import Constant
from nxrt.shape.dim import product

Layer = Callable[[Tensor, Tensor], Tensor]
"""From rows, and the expert of each route, to a row for each route."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": Relu,
    "gelu": partial(Gelu, approximate="tanh"),
    "silu": Swish,
    "identity": lambda x: x,
}
_INT8_ACCURACY = 4
_LEAST_SHARE = 1e-8
"""QMoE skips an expert whose share of a token is no more than this."""


def _activation(
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Callable[[Tensor], Tensor]:
    """It takes the attributes that both ops share, and declines what ORT's CPU provider lacks."""
    decline_given(
        use_sparse_mixer=use_sparse_mixer,
        swiglu_limit_after_activation=swiglu_limit_after_activation,
    )
    if activation_type in _ACTIVATIONS:
        return _ACTIVATIONS[activation_type]
    if (activation_type, swiglu_fusion) != ("swiglu", 1):
        raise Decline(f"{activation_type} with swiglu_fusion={swiglu_fusion} is not supported")

    def swiglu(x: Tensor) -> Tensor:
        if x.shape[1] % 2:
            raise ShapeError("swiglu needs an even number of rows in fc1_experts_weights")
        gate, linear = (p.narrow(x, 1, first, x.shape[1] // 2, 2) for first in (0, 1))
        if swiglu_limit < math.inf:
            gate = p.minimum(gate, swiglu_limit)
            linear = p.maximum(p.minimum(linear, swiglu_limit), -swiglu_limit)
        return Swish(gate, alpha=activation_alpha) * (linear + activation_beta)

    return swiglu


def _layer(
    name: str, operation: calls.ExpertProduct, bias: Tensor | None, *tables: Tensor | None
) -> Layer:
    """`tables` are the weights, then any scales and zero points."""
    weights, *rest = (x for x in tables if x is not None)
    if not all(isinstance(x, Constant) and x.size != 0 for x in (weights, *rest)):
        raise Decline(f"the weights of {name} must be initializers, and not empty")
    expect_rank(weights, f"{name}_experts_weights", 3)
    experts, columns, length = cast(tuple[int, ...], weights.shape)
    depth, block_size = length * 8 // (operation.bits or 8), operation.block_size
    if block_size and (block_size < 16 or block_size & (block_size - 1) or depth % block_size):
        raise Decline(f"block_size must be a power of two from 16 up that divides {depth}")
    blocks = depth // block_size if block_size else 1
    if rest:
        scales = rest[0] if rest[0].rank == 3 else p.unsqueeze(rest[0], [-1])
        rest[0] = p.with_shape(scales, (experts, columns, blocks), f"{name}_scales")
    if rest[1:]:
        if not block_size:
            raise Decline("zero points need a block_size")
        shape = experts, columns, -(-blocks * operation.bits // 8)
        rest[1] = p.with_shape(rest[1], shape, f"{name}_zero_points")

    def multiply(x: Tensor, choices: Tensor) -> Tensor:
        x = p.with_shape(x, (x.shape[0], depth), f"the input of {name}")
        result = DType.float32, (product(choices.shape), columns)
        [y] = p.call(operation, [x, choices, weights, *rest], [result])
        if bias is None:
            return y
        biases = p.with_shape(bias, (experts, columns), f"{name}_experts_bias")
        return y + widen(p.take(biases, [p.reshape(choices, (y.shape[0], 1)), p.iota(columns)]))

    return multiply


def _by_token(table: Tensor, x: Tensor, fc1: Tensor, fc2: Tensor, name: str) -> Tensor:
    """A number for each token and expert."""
    expect_rank(x, "input", 2, 3)
    if fc1.shape[0] != fc2.shape[0]:
        raise ShapeError("fc1 and fc2 must have the same number of experts")
    return widen(p.with_shape(table, (product(x.shape[:-1]), fc1.shape[0]), name))


def _choices(logits: Tensor, k: int) -> Tensor:
    """Of experts with equal scores, ORT takes the later."""
    if k < 1:
        raise ShapeError(f"k must be at least 1, not {k}")
    last = logits.shape[1] - 1
    return last - top_indices(p.narrow(logits, 1, last, last + 1, -1), k, 1)


def _mixed(
    x: Tensor, choices: Tensor, shares: Tensor, least: float, fc1: Layer,
    activation: Callable[[Tensor], Tensor], fc2: Layer,
) -> Tensor:  # fmt: skip
    (tokens, k), hidden = choices.shape, x.shape[-1]
    inner = activation(fc1(p.reshape(widen(x), (tokens, hidden)), choices))
    y = fc2(inner, p.reshape(choices, (tokens * k, 1)))
    y = p.reshape(p.with_shape(y, (tokens * k, hidden), "the result of fc2"), (tokens, k, hidden))
    shares = p.unsqueeze(shares, [2])
    total = p.reduce("add", p.where(shares > least, shares * y, 0), [1])
    return p.cast(p.reshape(total, x.shape), x.dtype)


@op(domain="com.microsoft", wraps=_activation)
def MoE(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Tensor:
    """Despite its name, `router_probs` holds logits."""
    fc1 = _layer("fc1", calls.ExpertProduct(), fc1_bias, fc1_weights)
    fc2 = _layer("fc2", calls.ExpertProduct(), fc2_bias, fc2_weights)
    logits = _by_token(router_probs, x, fc1_weights, fc2_weights, "router_probs")
    choices = _choices(logits, k)
    if normalize_routing_weights == 1:
        shares = softmax(p.take_along(logits, {1: choices}), [1])
    else:
        shares = p.take_along(softmax(logits, [1]), {1: choices})
    return _mixed(x, choices, shares, 0, fc1, _activation(**attributes), fc2)


@op(domain="com.microsoft", wraps=_activation)
def QMoE(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_scales: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zero_points: Tensor | None = None,
    fc2_zero_points: Tensor | None = None,
    fc3_zero_points: Tensor | None = None,
    router_weights: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Tensor:
    """Unlike MoE, it always takes the softmax over the chosen experts alone, as ORT does."""
    decline_given(
        fc3_weights=fc3_weights, fc3_scales=fc3_scales, fc3_bias=fc3_bias,
        fc3_zero_points=fc3_zero_points, quant_type=quant_type != "int",
        weights_prepacked=weights_prepacked not in (-1, 0),
    )  # fmt: skip

    def operation(own_bits: int, weights: Tensor, scales: Tensor) -> calls.ExpertProduct:
        bits, size = own_bits or expert_weight_bits, block_size if scales.rank == 3 else 0
        if bits not in (2, 4, 8) or weights.dtype is not DType.uint8:
            raise Decline(f"{bits}-bit weights in {weights.dtype} are not supported")
        return calls.ExpertProduct(bits, size, size > 0 and accuracy_level == _INT8_ACCURACY)

    first = operation(fc1_expert_weight_bits, fc1_weights, fc1_scales)
    second = operation(fc2_expert_weight_bits, fc2_weights, fc2_scales)
    fc1 = _layer("fc1", first, fc1_bias, fc1_weights, fc1_scales, fc1_zero_points)
    fc2 = _layer("fc2", second, fc2_bias, fc2_weights, fc2_scales, fc2_zero_points)
    logits = _by_token(router_probs, x, fc1_weights, fc2_weights, "router_probs")
    choices = _choices(logits, k)
    if router_weights is None:
        shares = softmax(p.take_along(logits, {1: choices}), [1])
    else:
        given = _by_token(router_weights, x, fc1_weights, fc2_weights, "router_weights")
        shares = p.take_along(given, {1: choices})
        if normalize_routing_weights == 1:
            total = p.reduce("add", shares, [1])
            shares *= p.where(p.equal(total, 0), 0, 1 / total)
    return _mixed(x, choices, shares, _LEAST_SHARE, fc1, _activation(**attributes), fc2)
