"""ORT's fused norms: with a residual sum, an embedding or an activation."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.ops import activations
from nxrt.ops.arguments import expect_rank, required
from nxrt.ops.casts import named_type, widen
from nxrt.ops.heads import table_rows
from nxrt.ops.linear import add_bias
from nxrt.ops.normalization import LayerNormalization, normalize_groups, normalize_rms
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.guards import assume, require


@op()
def SimplifiedLayerNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """ORT's own RMSNormalization, which it declares in ONNX's domain."""
    y, inverse = normalize_rms(widen(x), scale, axis, epsilon)
    return y, p.cast(inverse, named_type(stash_type, "stash_type"))


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """`x + skip + bias`, widened."""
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
    return add_bias(widen(x) + p.broadcast_to(widen(skip), x.shape), bias)


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Sequence[Tensor]:
    shift = None if beta is None else p.with_shape(beta, x.shape[-1:], "beta")
    return LayerNormalization(x, p.with_shape(gamma, x.shape[-1:], "gamma"), shift, epsilon=epsilon)


@op(domain="com.microsoft")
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


@op(domain="com.microsoft")
def SkipSimplifiedLayerNormalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _skip_sum(x, skip, bias)
    gamma = p.with_shape(gamma, x.shape[-1:], "gamma")
    y, inverse = SimplifiedLayerNormalization(total, gamma, epsilon=epsilon)
    return [y, p.full(inverse.shape, 0, inverse.dtype), inverse, p.cast(total, x.dtype)]


@op(domain="com.microsoft")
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


@op(domain="com.microsoft")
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
