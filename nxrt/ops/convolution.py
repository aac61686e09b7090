"""Convolution."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.guards import pin
from nxrt.shape.window import slide


@op()
def Conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: tuple[int, ...] = (),
    group: int = 1,
    kernel_shape: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    sizes = kernel_sizes(x, weights, kernel_shape)
    weights = fixed_channels(weights)
    windows = slide(x.shape[2:], sizes, strides, dilations, pads, auto_pad)
    return with_bias(p.convolve(x, weights, windows, group), bias)


def kernel_sizes(x: Tensor, weights: Tensor, kernel_shape: tuple[int, ...]) -> tuple[int, ...]:
    if x.rank < 3 or x.rank != weights.rank:
        raise ShapeError(f"an input of rank {x.rank} does not suit weights of rank {weights.rank}")
    return kernel_shape or tuple(map(pin, weights.shape[2:]))


def fixed_channels(weights: Tensor) -> Tensor:
    """Pins the two channel counts, so that each pair of them gets a variant."""
    return p.with_shape(weights, (*map(pin, weights.shape[:2]), *weights.shape[2:]))


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + p.along(p.with_shape(bias, y.shape[1:2], "B"), 1, y.rank)
