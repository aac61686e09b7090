"""Simplifies requantization: the chain from an integer product's sums to the next layer's codes.

Scales and biases become one multiply-add for each term, so a value within a rounding error of
a tie may land on the other level. Codes that are only dequantized again are never made.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.formats import is_constant
from nxrt.compiler.fusion.materialize import find_consumers
from nxrt.compiler.rewrite.quantized import moved_like
from nxrt.compiler.rewrite.rules import with_inputs
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered, permutation, unrepeated

_MAX_STEPS = 8


def _operands(x: Tensor | None, op: str) -> Sequence[Tensor | None]:
    return x.inputs if isinstance(x, t.Map) and x.op == op else (None, None)


def _fixed(x: Tensor | None) -> Tensor | None:
    """A constant, without its repeats."""
    x = None if x is None else unrepeated(x)
    return x if x is not None and is_constant(x) else None


def _is_sums(x: Tensor) -> bool:
    """Whether `x` is an integer product, less any offset, as floats."""
    whole = _operands(x, "convert")[0]
    while isinstance(whole, t.View | t.Reshape) or (
        isinstance(whole, t.Map) and whole.op == "subtract"
    ):
        whole = whole.source
    return isinstance(whole, t.MatMul) and whole.dtype is DType.int32


@dataclass(frozen=True)
class _Term:
    """`value * factor`, or `factor` alone. Factors are constants without repeats."""

    value: Tensor | None
    factor: Tensor
    has_product: bool = False


class _Requantizer:
    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._readers = find_consumers(walk(outputs))
        self._outputs = set(outputs)
        self._follows_product: set[Tensor] = set()
        self.done: dict[Tensor, Tensor] = {}

    def _is_private(self, x: Tensor) -> bool:
        return len(self._readers[x]) == 1 and x not in self._outputs

    def _round_trip(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The codes and the whole steps behind `float(byte(steps + zero) - zero)`."""
        centred = _operands(x, "convert")[0]
        wide, taken = _operands(centred, "subtract")
        codes = _operands(wide, "convert")[0]
        whole, added = _operands(_operands(codes, "convert")[0], "add")
        steps = _operands(whole, "convert")[0]
        clamped = _operands(steps, "rint")[0]
        quotient = _operands(_operands(clamped, "where")[-1], "larger")[1]
        first, second = _fixed(taken), _fixed(added)
        if codes is None or steps is None or first is None or second is None:
            return None
        if quotient not in self._follows_product or not self._is_private(codes):
            return None
        return (codes, steps) if np.array_equal(p.value_of(first), p.value_of(second)) else None

    def _terms(self, x: Tensor, factor: Tensor, fused: list[Tensor], budget: int) -> list[_Term]:
        """`x * factor` as a sum. `fused` gains the steps that stay in registers."""
        if (constant := _fixed(x)) is not None:
            return [_Term(None, constant * factor)]
        if budget and self._is_private(x):
            if isinstance(x, t.View) and permutation(x) is not None and factor.size == 1:
                terms = self._terms(x.source, p.reshape(factor, ()), fused, budget - 1)
                return [_viewed(term, x) for term in terms]
            if isinstance(x, t.Map) and x.op == "add":
                return [y for z in x.inputs for y in self._terms(z, factor, fused, budget - 1)]
            if (scale := _fixed(_operands(x, "multiply")[1])) is not None:
                return self._terms(x.source, scale * factor, fused, budget - 1)
            if (found := self._round_trip(x)) is not None:
                codes, steps = found
                if not fused:
                    fused.append(steps)
                    return [_Term(self.done[steps], factor, True)]
                # One kernel computes one product: the other waits in memory, as bytes.
                zero = self.done[x.source.inputs[1]]
                centred = p.cast(buffered(self.done[codes]), zero.dtype) - zero
                return [_Term(p.cast(centred, x.dtype), factor)]
        return [_Term(self.done[x], factor, _is_sums(x))]

    def shortened(self, x: Tensor) -> Tensor | None:
        """For a quotient that is about to be clamped."""
        scale = _fixed(_operands(x, "divide")[1])
        if scale is None or x.dtype is not DType.float32 or not self._is_private(x):
            return None
        if _operands(self._readers[x][0], "larger")[1] is not x:
            return None
        terms = self._terms(x.source, 1 / scale, [], _MAX_STEPS)
        if not any(term.has_product for term in terms):
            return None
        if not all(np.isfinite(p.value_of(term.factor)).all() for term in terms):
            return None
        self._follows_product.add(x)
        constants = [term.factor for term in terms if term.value is None]
        total = sum(constants[1:], constants[0]) if constants else None
        # The product's value takes longest to arrive, so it goes last.
        for term in sorted(terms, key=lambda term: term.has_product):
            if (value := term.value) is None:
                continue
            if total is None:
                total = value * term.factor
            else:
                total = p.apply("multiply_add", value, term.factor, total)
        return total


def _viewed(term: _Term, x: t.View) -> _Term:
    def move(part: Tensor) -> Tensor:
        return moved_like(x, p.broadcast_to(part, x.source.shape))

    value = None if term.value is None else move(term.value)
    return _Term(value, unrepeated(move(term.factor)), term.has_product)


def shorten_requantization(outputs: Sequence[Tensor]) -> list[Tensor]:
    order = walk(outputs)
    if not any(isinstance(x, t.MatMul) and x.dtype is DType.int32 for x in order):
        return list(outputs)
    state = _Requantizer(outputs)
    for x in order:
        shorter = state.shortened(x)
        if shorter is None:
            state.done[x] = with_inputs(x, [state.done[source] for source in x.inputs])
            continue
        state.done[x] = shorter
        for fresh in walk([shorter], stop=lambda y: y.origin is not None):
            fresh.origin = x.origin
    return [state.done[x] for x in outputs]
