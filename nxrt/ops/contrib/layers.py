"""The `com.microsoft` ops that ORT's optimiser makes by joining ordinary layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops import activations
from nxrt.ops.arguments import expect_rank, required
from nxrt.ops.casts import named_type, widen
from nxrt.ops.convolution import Conv
from nxrt.ops.heads import table_rows
from nxrt.ops.linear import Gemm
from nxrt.ops.normalization import LayerNormalization, normalize_groups, normalize_rms
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume, require

MICROSOFT = "com.microsoft"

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


def _per_feature(parameter: Tensor, x: Tensor, name: str) -> Tensor:
    return p.with_shape(parameter, x.shape[-1:], name)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x + bias`, widened."""
    return widen(x) if bias is None else widen(x) + widen(_per_feature(bias, x, "bias"))


@op(domain=MICROSOFT)
def Gelu(x: Tensor) -> Tensor:
    return p.apply("gelu", x)


@op(domain=MICROSOFT)
def BiasGelu(x: Tensor, bias: Tensor) -> Tensor:
    return p.cast(p.apply("gelu", _biased(x, bias)), x.dtype)


@op(domain=MICROSOFT)
def FastGelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return p.cast(p.apply("gelu_tanh", _biased(x, bias)), x.dtype)


def _transposed(x: Tensor, batch: int, matrix: int) -> Tensor:
    if batch and x.rank < 3:
        raise ShapeError(f"an input of rank {x.rank} has no batch to transpose")
    x = p.move_axis(x, 0, -2) if batch else x
    return p.move_axis(x, -1, -2) if matrix and x.rank > 1 else x


@op(domain=MICROSOFT)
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


@op(domain=MICROSOFT, wraps=Gemm)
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


@op(domain=MICROSOFT, wraps=Conv)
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


@op()
def SimplifiedLayerNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """ORT's own RMSNormalization, which it declares in ONNX's domain."""
    y, inverse = normalize_rms(widen(x), scale, axis, epsilon)
    return y, p.cast(inverse, named_type(stash_type, "stash_type"))


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    expect_rank(x, "input", 2, 3)
    expect_rank(skip, "skip", 2, 3)
    skip = p.with_shape(skip, (*skip.shape[:-2], *x.shape[-2:]), "skip")
    if x.rank == skip.rank == 3:
        count, batch = skip.shape[0], x.shape[0]
        if not assume(dim.either(dim.equal(count, batch), dim.equal(count, 1))):
            # ORT reads `skip[i % count]`, whatever the count.
            require(dim.either(dim.less(0, count), dim.equal(batch, 0)), "skip is empty")
            entries = p.apply("fmod", p.iota(batch, 0, 3), dim.maximum(count, 1))
            skip = p.take_along(skip, {0: entries})
    return _biased(widen(x) + p.broadcast_to(widen(skip), x.shape), bias)


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Sequence[Tensor]:
    shift = None if beta is None else _per_feature(beta, x, "beta")
    return LayerNormalization(x, _per_feature(gamma, x, "gamma"), shift, epsilon=epsilon)


@op(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _skip_sum(x, skip, bias)
    return [*_layer_norm(total, gamma, beta, epsilon), p.cast(total, x.dtype)]


@op(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _skip_sum(x, skip, bias)
    gamma = _per_feature(gamma, x, "gamma")
    y, inverse = SimplifiedLayerNormalization(total, gamma, epsilon=epsilon)
    return [y, p.full(inverse.shape, 0, inverse.dtype), inverse, p.cast(total, x.dtype)]


@op(domain=MICROSOFT)
def EmbedLayerNormalization(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    expect_rank(input_ids, "input_ids", 2)
    shape = batch, tokens = input_ids.shape
    gamma, words = required(gamma, "gamma"), required(word_embedding, "word_embedding")
    total = widen(table_rows(words, input_ids, "word_embedding"))

    def embedded(table: Tensor | None, ids: Tensor, name: str) -> Tensor:
        rows = table_rows(required(table, name), p.broadcast_to(ids, shape), name)
        return widen(p.with_shape(rows, total.shape, name))

    positions = p.iota(tokens) if position_ids is None else position_ids
    total += embedded(position_embedding, positions, "position_embedding")
    if segment_ids is not None or segment_embedding is not None:
        segments = p.full((), 0, DType.int32) if segment_ids is None else segment_ids
        total += embedded(segment_embedding, segments, "segment_embedding")
    lengths = p.full((batch,), 0, DType.int32)
    if mask is not None:
        ones = p.cast(p.equal(p.with_shape(mask, shape, "mask"), 1), DType.int32)
        lengths = p.reduce("add", ones, [1], keep=False)
    return _layer_norm(total, gamma, beta, epsilon)[0], lengths, p.cast(total, gamma.dtype)


@op(domain=MICROSOFT)
def GroupNorm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    expect_rank(x, "X", 4)
    if activation not in (0, 1):
        raise Decline(f"activation={activation} is not supported")
    image = p.move_axis(x, -1, 1) if channels_last else x
    y = normalize_groups(widen(image), gamma, beta, groups, epsilon)
    y = p.cast(activations.Swish(y) if activation else y, x.dtype)
    return p.move_axis(y, 1, -1) if channels_last else y
