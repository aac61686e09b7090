"""Depthwise convolutions that carry their last inputs from call to call."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.ops.arguments import choice, expect_rank
from nxrt.ops.casts import widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.guards import require


def state_size(weight: Tensor, dilation: int) -> Dim:
    """How many earlier positions an output reads: the length of the state."""
    expect_rank(weight, "weight", 3)
    taps = weight.shape[2]
    require(dim.less(0, taps) * (dilation > 0), "the kernel and the dilation must be at least 1")
    return dim.maximum(taps - 1, 0) * dilation


def past_or_zeros(past: Tensor | None, shape: Shape, x: Tensor) -> Tensor:
    return p.full(shape, 0, x.dtype) if past is None else p.with_shape(past, shape, "past_state")


def bias_and_activate(y: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Adds the bias along axis 1, then applies the activation."""
    choice("activation", activation, "none", "silu", "swish")
    if bias is not None:
        y += p.along(widen(p.with_shape(bias, (y.shape[1],), "bias")), 1, y.rank)
    return y if activation == "none" else y * p.apply("sigmoid", y)


@op(since=27)
def CausalConvWithState(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    expect_rank(x, "input", 3)
    (batch, channels, length), reach = x.shape, state_size(weight, dilation)
    taps, history = weight.shape[2], (batch, channels, reach)
    joined = p.concatenate([past_or_zeros(past_state, history, x), x], 2)
    windows = p.view(joined, (batch, channels, taps, length), [{0: 1}, {1: 1}, {2: dilation, 3: 1}])
    weight = p.move_axis(p.with_shape(weight, (channels, 1, taps), "weight"), 1, 2)
    y = p.reduce("add", widen(windows) * widen(weight), [2], keep=False)
    y = bias_and_activate(y, bias, activation)
    return p.cast(y, x.dtype), p.narrow(joined, 2, length, reach)
