"""Pooling, as reductions over sliding windows."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.ops.reductions import mean
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.operations import identity_of
from nxrt.shape.window import slide


@op()
def MaxPool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: tuple[int, ...] = (),
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    storage_order: int = 0,
    strides: tuple[int, ...] = (),
) -> Tensor:
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
    patches = p.sliding_windows(x, 2, windows, identity_of("maximum", x.dtype))
    return p.reduce("maximum", patches, range(x.rank, patches.rank), keep=False)


@op()
def GlobalAveragePool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))
