"""Keeps fusion within the 4 KiB that every CUDA driver allows for a kernel's parameters."""

from __future__ import annotations

from nxrt.compiler.fusion.scalars import Apply, Fold, MustStore, Positioned, Scalar, reachable
from nxrt.compiler.fusion.steps import Store

MAX_PARAMETERS = 512
_FOR_ONE_VALUE = 400
"""The rest are for the kernel's loops, and for a product's operands."""


def _parameters_of(node: Scalar) -> int:
    """At most: an address, an offset, a bound and strides; sizes and reciprocals; an error code."""
    if isinstance(node, Positioned):
        return 3 + len(node.position.terms) + len(node.operands)
    if isinstance(node, Fold):
        return 3 + 2 * len(node.over)
    return int(isinstance(node, Apply) and node.op == "check")


def _parameters(value: Scalar) -> int:
    return sum(map(_parameters_of, reachable([value])))


def limit_parameters(store: Store) -> None:
    """Raises `MustStore` for the tensor that best halves an expression with too many."""
    if (total := _parameters(store.value)) > _FOR_ONE_VALUE:
        inner = [x for x in reachable(store.value.operands) if isinstance(x, Apply | Fold)]
        middle = min(inner, key=lambda x: abs(2 * _parameters(x) - total))
        raise MustStore(middle.tensor, "its reader would have too many parameters for a GPU")
