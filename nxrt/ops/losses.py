"""Classification losses."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import expect_rank
from nxrt.ops.casts import widen
from nxrt.ops.gather import Gather, GatherElements
from nxrt.ops.normalization import log_softmax_terms
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered


def _loss(
    x: Tensor,
    offsets: tuple[Tensor, ...],
    target: Tensor,
    weights: Tensor | None,
    ignore_index: int | None,
    reduction: str,
) -> Tensor:
    """Negative log likelihood of the log probabilities `x - sum(offsets)`, read at the targets."""
    if reduction not in ("none", "sum", "mean"):
        raise Decline(f"reduction must be none, sum or mean, not {reduction!r}")
    if x.rank < 2:
        raise ShapeError(f"an input of rank {x.rank} has no axis of classes")
    # The op is defined by gathers, so the scores and the weights may be larger than is needed.
    expect_rank(target, "the target", x.rank - 1)
    target = p.unsqueeze(p.cast(target, DType.int64), [1])
    counts = p.full(target.shape, True, DType.bool_)
    if ignore_index is not None:
        counts = p.apply("not_equal", target, ignore_index)
    classes = p.where(counts, target, 0)
    picked = widen(GatherElements(x, classes, axis=1))
    for offset in offsets:
        picked -= p.crop(offset, target.shape)
    weight = p.cast(counts, picked.dtype)
    if weights is not None:
        expect_rank(weights, "the weights", 1)
        weight = p.where(counts, widen(Gather(weights, classes)), 0)
    loss = p.where(counts, -picked * weight, 0)
    if reduction == "none":
        return p.cast(p.squeeze(loss, [1]), x.dtype)
    loss, weight = (p.reduce("add", each, range(x.rank), keep=False) for each in (loss, weight))
    if weights is None and ignore_index is None:
        weight = p.maximum(weight, 1)  # ORT's mean of nothing is 0.
    return p.cast(loss if reduction == "sum" else loss / weight, x.dtype)


@op()
def NegativeLogLikelihoodLoss(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    return _loss(x, (), target, weights, ignore_index, reduction)


@op()
def SoftmaxCrossEntropyLoss(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    wide = widen(x)
    peak, log_total = log_softmax_terms(wide, [1])
    if x.rank > 2:
        # In kernels of their own, these run along the positions, which are contiguous.
        peak, log_total = buffered(peak), buffered(log_total)
    loss = _loss(x, (peak, log_total), target, weights, ignore_index, reduction)
    return loss, p.cast(wide - peak - log_total, x.dtype)
