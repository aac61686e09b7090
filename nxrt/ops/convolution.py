"""Convolution."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops import free_kernels
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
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
    weights = with_kernel(x, weights, kernel_shape)
    windows = slide(x.shape[2:], weights.shape[2:], strides, dilations, pads, auto_pad)
    return with_bias(free_kernels.convolve(x, weights, windows, group), bias)


def with_kernel(x: Tensor, weights: Tensor, kernel_shape: tuple[int, ...]) -> Tensor:
    """The weights, with the sizes that `kernel_shape` fixes."""
    if x.rank < 3 or x.rank != weights.rank:
        raise ShapeError(f"an input of rank {x.rank} does not suit weights of rank {weights.rank}")
    return p.with_shape(weights, (*weights.shape[:2], *(kernel_shape or weights.shape[2:])), "W")


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + p.along(p.with_shape(bias, y.shape[1:2], "B"), 1, y.rank)
