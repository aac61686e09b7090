"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nxrt import primitives as p
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape.dim import product
from nxrt.shape.rules import normalize_axes

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Keeps the axes, as every reduction here does."""
    wide = p.cast(x, x.dtype.compute)
    count = product(x.shape[axis] for axis in axes)
    return p.cast(p.reduce("add", wide, axes) / count, x.dtype)


def _register(name: str, reduction: Reduction) -> None:
    @op(name)
    def lower(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: tuple[int, ...] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = normalize_axes(axes if given is None else p.ints_of(given), x.rank)
        chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.rank)))
        result = reduction(x, chosen)
        return result if keepdims else p.squeeze(result, chosen)


_register("ReduceSum", lambda x, axes: p.reduce("add", x, axes))
_register("ReduceMax", lambda x, axes: p.reduce("maximum", x, axes))
_register("ReduceMean", mean)
