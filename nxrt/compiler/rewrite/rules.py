"""Applies a rule to every tensor of a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Sequence

from nxrt.primitives.tensor import Tensor, walk

Rule = Callable[[Tensor], Tensor | None]
"""Gives a tensor of equal type, shape and value, or None to leave one alone."""


def with_inputs(tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if all(new is old for new, old in zip(inputs, tensor.inputs, strict=True)):
        return tensor
    return dataclasses.replace(tensor, inputs=tuple(inputs))


def rewrite(
    outputs: Sequence[Tensor], rule: Rule, only: Container[Tensor] | None = None
) -> list[Tensor]:
    """Inputs are rewritten before their readers. The original graph stays as it is.

    `only` limits the rule to these tensors of the original graph.
    """
    done: dict[Tensor, Tensor] = {}
    for original in walk(outputs):
        tensor = with_inputs(original, [done[source] for source in original.inputs])
        replacement = rule(tensor) if only is None or original in only else None
        done[original] = tensor if replacement is None else replacement
        for fresh in walk([done[original]], stop=lambda x: x.origin is not None):
            fresh.origin = original.origin
    return [done[output] for output in outputs]
