"""Checks on the inputs and attributes that many ops share."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import Decline, ShapeError
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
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
    require(dim.equal(x.size, 1), "{} must be a scalar, not of shape {}", what, x.shape)
    return p.view(x, (), [{}] * x.rank)


def counts_of(x: Tensor, what: str, length: int | None = None) -> Shape:
    """Reads a control tensor of sizes, and requires that none is negative."""
    counts = p.dims_of(x)
    if length not in (None, len(counts)):
        raise ShapeError(f"{what} must have {length} elements, not {len(counts)}")
    natural = dim.both(*(dim.at_most(0, count) for count in counts))
    require(natural, what + " cannot be negative: {}", counts)
    return tuple(dim.maximum(count, 0) for count in counts)


def expect_rank(x: Tensor, name: str, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ShapeError(f"{name} has rank {x.rank} but must have {' or '.join(map(str, ranks))}")


def require_both(first: Tensor | None, second: Tensor | None, names: str) -> None:
    if (first is None) != (second is None):
        raise ShapeError(f"{names} must be given together")


def decline_given(**features: Tensor | int | None) -> None:
    """Declines by name the first input that is present, or attribute that is true."""
    for name, feature in features.items():
        if isinstance(feature, Tensor) or feature:
            kind = "input" if isinstance(feature, Tensor) else "attribute"
            raise Decline(f"its {kind} {name!r} is not supported")


def required(x: Tensor | None, name: str) -> Tensor:
    """Declines the node if `x` is omitted. For a required input that follows optional ones."""
    if x is None:
        raise Decline(f"its input {name!r} is missing")
    return x


def size_of(given: Tensor, name: str, least: int) -> Dim:
    """Reads a control tensor of one number, symbolically, and requires it to be `least` or more."""
    [size] = p.dims_of(scalar(given, name))
    require(dim.at_most(least, size), f"{name} is {{}} but must be at least {least}", size)
    return dim.maximum(size, least)
