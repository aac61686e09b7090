"""Checks on the inputs and attributes that many ops share."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import ShapeError
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Shape
from nxrt.shape.guards import require


def choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise ShapeError(f"{name}={value!r} is not one of {', '.join(allowed)}")
    return value


def require_rank(x: Tensor, least: int) -> None:
    if x.rank < least:
        raise ShapeError(f"its input needs at least {least} axes, but has {x.rank}")


def scalar(x: Tensor, what: str) -> Tensor:
    """A tensor of one element, at rank 0."""
    return p.reshape(p.with_shape(x, (1,) * x.rank, what), ())


def counts_of(x: Tensor, what: str, length: int | None = None) -> Shape:
    """A control tensor whose elements are sizes, and so not negative."""
    counts = p.dims_of(x)
    if length not in (None, len(counts)):
        raise ShapeError(f"{what} must have {length} elements, not {len(counts)}")
    natural = dim.both(*(dim.at_most(0, count) for count in counts))
    require(natural, what + " cannot be negative: {}", counts)
    return tuple(dim.maximum(count, 0) for count in counts)
