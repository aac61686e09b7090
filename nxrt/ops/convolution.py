"""Convolution."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.guards import static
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
    if x.rank < 3 or x.rank != weights.rank:
        raise ShapeError(f"an input of rank {x.rank} does not suit weights of rank {weights.rank}")
    sizes = kernel_shape or [static(size, "the kernel shape") for size in weights.shape[2:]]
    y = p.convolve(x, weights, slide(x.shape[2:], sizes, strides, dilations, pads, auto_pad), group)
    return y if bias is None else y + p.along(p.with_shape(bias, y.shape[1:2], "B"), 1, y.rank)
