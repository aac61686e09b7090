"""Checks for ops with many optional inputs. Each message names the one at fault."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import scalar
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require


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
    """For an input that follows optional ones."""
    if x is None:
        raise Decline(f"its input {name!r} is missing")
    return x


def size_of(given: Tensor, name: str, least: int) -> Dim:
    """The one number in a control tensor. All of its values share one variant."""
    [size] = p.dims_of(scalar(given, name))
    require(dim.at_most(least, size), f"{name} is {{}} but must be at least {least}", size)
    return dim.maximum(size, least)
