"""The arithmetic of one step of a recurrent cell, on a vector of hidden units."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, where
from nxrt.kernels.math import expm1, sigmoid, softplus, tanh
from nxrt.kernels.specs.recurrent import Recurrence


def _clamp(x: Value, low: float, high: float, keeps_nan: bool = True) -> Value:
    x = where(x > high, high, x) if keeps_nan else where(x < high, x, high)
    return where(x < low, low, x)


def _relu(x: Value) -> Value:
    """A NaN becomes 0, as in ORT."""
    return where(x > 0, x, 0)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": _relu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": softplus,
    "leakyrelu": lambda x, alpha: where(x < 0, x * alpha, x),
    "thresholdedrelu": lambda x, alpha: where(x > alpha, x, 0),
    "elu": lambda x, alpha: where(x < 0, expm1(x) * alpha, x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaledtanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: _clamp(_relu(x * alpha + beta), 0, 1),
}


@dataclass(frozen=True)
class Units:
    """What a cell reads and writes. Each function takes the number of a gate."""

    from_input: Callable[[int], Value]
    from_hidden: Callable[[int], Value]
    extra: Callable[[int], Value]
    """LSTM's peepholes, or the bias that GRU's reset gate multiplies."""
    hidden: Value
    memory: Pointer
    """LSTM's cell state, or GRU's update gate between its two phases."""
    span: Span

    def total(self, gate: int) -> Value:
        return self.from_input(gate) + self.from_hidden(gate)


@dataclass(frozen=True)
class Cell:
    """Each method gives the vector that the next product reads."""

    spec: Recurrence
    functions: Sequence[tuple[Any, ...]]

    def _activate(self, which: int, x: Value, clipped: bool = True) -> Value:
        name, *parameters = self.functions[which]
        if clipped and self.spec.clip is not None:
            x = _clamp(x, -self.spec.clip, self.spec.clip, self.spec.keeps_nan)
        return _ACTIVATIONS[name](x, *parameters)

    def rnn(self, units: Units) -> Value:
        return self._activate(0, units.total(0))

    def lstm(self, units: Units) -> Value:
        def gate(number: int, memory: Value) -> Value:
            total = units.total(number)
            return self._activate(
                0, total + units.extra(number) * memory if self.spec.has_peepholes else total
            )

        memory = load(units.memory, units.span)
        admitted = gate(0, memory)
        kept = 1 - admitted if self.spec.variant else gate(2, memory)
        memory = kept * memory + admitted * self._activate(1, units.total(3))
        store(units.memory, memory, units.span)
        return gate(1, memory) * self._activate(2, memory, clipped=False)

    def _blend(self, units: Units, update: Value, candidate: Value) -> Value:
        return (1 - update) * self._activate(1, candidate) + update * units.hidden

    def linear_gru(self, units: Units) -> Value:
        update, reset = (self._activate(0, units.total(gate)) for gate in (0, 1))
        candidate = units.from_input(2) + reset * (units.from_hidden(2) + units.extra(0))
        return self._blend(units, update, candidate)

    def gru_gates(self, units: Units) -> Value:
        store(units.memory, self._activate(0, units.total(0)), units.span)
        return self._activate(0, units.total(1)) * units.hidden

    def gru_candidate(self, units: Units) -> Value:
        return self._blend(units, load(units.memory, units.span), units.total(2))
