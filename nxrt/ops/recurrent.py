"""RNN, GRU and LSTM: one product for the inputs of every step, then the recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import choice, expect_rank
from nxrt.ops.casts import widen
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require

_ACTIVATION_PARAMETERS: dict[str, tuple[float, ...]] = {
    "relu": (), "tanh": (), "sigmoid": (), "softsign": (), "softplus": (),
    "leakyrelu": (0.01,), "thresholdedrelu": (0.0,), "elu": (1.0,),
    "affine": (0.0, 0.0), "scaledtanh": (0.0, 0.0), "hardsigmoid": (0.2, 0.5),
}  # fmt: skip
"""The defaults are ORT's."""
_DEFAULT_ACTIVATIONS = {
    "rnn": ("tanh",),
    "gru": ("sigmoid", "tanh"),
    "lstm": ("sigmoid", "tanh", "tanh"),
}
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_REVERSED = {"forward": (0,), "reverse": (1,), "bidirectional": (0, 1)}


def _activations(
    cell: str, directions: int, names: Sequence[str], *parameters: Sequence[float]
) -> tuple[Any, ...]:
    """For each direction, each function's name and parameters."""
    count = len(_DEFAULT_ACTIVATIONS[cell])
    names = names or _DEFAULT_ACTIVATIONS[cell] * directions
    # RNN's default names two functions even for one direction.
    if len(names) != count * directions and (cell, len(names)) != ("rnn", 2):
        raise ShapeError(f"it needs {count * directions} activations, not {len(names)}")
    supplies, found = [iter(values) for values in parameters], []
    for name in names:
        defaults = _ACTIVATION_PARAMETERS.get(name.lower())
        if defaults is None:
            raise Decline(f"its activation {name!r} is not supported")
        found.append((name.lower(), *map(next, supplies, defaults)))
    return tuple(tuple(found[d * count : (d + 1) * count]) for d in range(directions))


def _bound(cell: str, clip: float | None, dtype: DType) -> float | None:
    """What the input of each gate is clipped to. ORT always clips those of GRU and LSTM."""
    if clip is not None and clip >= 0:
        return clip
    return None if cell == "rnn" else float(np.finfo(dtype.storage).max)


def _lengths(given: Tensor | None, batch: Dim, steps: Dim) -> Tensor:
    if given is None:
        return p.full((batch,), steps, DType.int64)
    lengths = p.cast(p.with_shape(given, (batch,), "sequence_lens"), DType.int64)
    valid = (lengths >= 0) & (lengths <= steps)
    return p.check(lengths, valid, "a sequence length is negative or exceeds the input")


@dataclass(frozen=True)
class _Layer:
    """The sizes that a node's inputs must agree on."""

    dtype: DType
    directions: int
    gates: int
    hidden: Dim

    def shaped(self, given: Tensor | None, name: str, *shape: Dim) -> Tensor:
        if given is None:
            return p.full(shape, 0, self.dtype)
        return p.cast(p.with_shape(given, shape, name), self.dtype)

    def by_gate(self, given: Tensor | None, name: str, count: int, *rest: Dim) -> Tensor:
        flat = self.shaped(given, name, self.directions, count * self.hidden, *rest)
        return p.reshape(flat, (self.directions, count, self.hidden, *rest))

    def state(self, given: Tensor | None, name: str, batch: Dim, layout: int) -> Tensor:
        outer = (batch, self.directions) if layout else (self.directions, batch)
        state = self.shaped(given, name, *outer, self.hidden)
        return p.move_axis(state, 1, 0) if layout else state

    def projected(self, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        """`[steps, batch, directions * gates * hidden]`."""
        w = p.reshape(self.by_gate(w, "W", self.gates, x.shape[2]), (bias.size, x.shape[2]))
        return p.matmul(x, p.transpose(w, (1, 0))) + p.reshape(bias, (bias.size,))


def _recur(
    cell: str, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, sequence_lens: Tensor | None,
    initial: Sequence[Tensor | None], peepholes: Tensor | None = None,
    *,
    activations: Sequence[str], activation_alpha: Sequence[float], activation_beta: Sequence[float],
    clip: float | None, direction: str, hidden_size: int | None, layout: int, variant: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Y, then the final states. `variant` is `input_forget` or `linear_before_reset`."""
    reverses, gates = _REVERSED[choice("direction", direction, *_REVERSED)], _GATES[cell]
    expect_rank(x, "X", 3)
    expect_rank(r, "R", 3)
    hidden = r.shape[2] if hidden_size is None else hidden_size
    require(dim.less(0, hidden), "its hidden size must be positive")
    layer = _Layer(x.dtype.compute, len(reverses), gates, hidden)
    inputs = widen(p.move_axis(x, 1, 0) if layout else x)
    steps, batch, _ = inputs.shape

    biases = layer.by_gate(bias, "B", 2 * gates)
    input_bias, hidden_bias = (p.narrow(biases, 1, start, gates) for start in (0, gates))
    extras = layer.by_gate(peepholes, "P", 3)
    if cell == "gru" and variant:
        # The reset gate multiplies the last of the recurrent biases, so the recurrence adds it.
        extras = p.narrow(hidden_bias, 1, 2, 1)
        hidden_bias = p.where(p.iota(gates, 1, 3) < 2, hidden_bias, 0)
    lengths = _lengths(sequence_lens, batch, steps)
    functions = _activations(cell, layer.directions, activations, activation_alpha, activation_beta)
    operation = calls.Recurrence(
        cell=cell,
        activations=functions if len(set(functions)) > 1 else functions[:1],
        clip=_bound(cell, clip, layer.dtype),
        # ORT loses a NaN where it adds the bias and clips in one step.
        keeps_nan=cell == "rnn" or bias is None or layer.dtype is DType.float64,
        variant=variant,
        has_peepholes=peepholes is not None,
        reverse=reverses[0],
    )
    states = [
        layer.state(s, f"initial_{n}", batch, layout) for s, n in zip(initial, "hc", strict=False)
    ]
    inputs = layer.projected(inputs, w, input_bias + hidden_bias)
    weights = layer.by_gate(r, "R", gates, hidden)
    operands = [states[0], states[-1], inputs, weights, extras, lengths]
    shapes = states[0].shape, states[0].shape, (steps, layer.directions, batch, hidden)
    *states, y = p.call(operation, operands, [(layer.dtype, shape) for shape in shapes], updates=2)
    # As in ORT, an empty sequence ends in a state of zeros.
    ran = p.along(lengths > 0, 1, 3)
    finals = [p.where(ran, s, 0) for s in states[: len(initial)]]
    return [p.cast(p.move_axis(t, -2, 0) if layout else t, x.dtype) for t in (y, *finals)]


@op(since=7)
def RNN(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = (), activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    return _recur(
        "rnn", x, w, r, b, sequence_lens, [initial_h],
        activations=activations, activation_alpha=activation_alpha, activation_beta=activation_beta,
        clip=clip, direction=direction, hidden_size=hidden_size, layout=layout,
    )  # fmt: skip


@op(since=7)
def GRU(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = (), activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0, linear_before_reset: int = 0,
) -> list[Tensor]:  # fmt: skip
    return _recur(
        "gru", x, w, r, b, sequence_lens, [initial_h],
        activations=activations, activation_alpha=activation_alpha, activation_beta=activation_beta,
        clip=clip, direction=direction, hidden_size=hidden_size, layout=layout,
        variant=bool(linear_before_reset),
    )  # fmt: skip


@op(since=7)
def LSTM(
    x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None, initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (), activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (), clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, layout: int = 0, input_forget: int = 0,
) -> list[Tensor]:  # fmt: skip
    return _recur(
        "lstm", x, w, r, b, sequence_lens, [initial_h, initial_c], peepholes,
        activations=activations, activation_alpha=activation_alpha, activation_beta=activation_beta,
        clip=clip, direction=direction, hidden_size=hidden_size, layout=layout,
        variant=bool(input_forget),
    )  # fmt: skip
