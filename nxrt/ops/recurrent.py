"""RNN, GRU and LSTM: one product for the inputs of every step, then a kernel for the recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import choice
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.shape.guards import require

_PANEL = 16
"""The kernel reads R in panels of this many hidden units."""
_BLOCK_ROWS = 24
_TASK_PRODUCTS = 1 << 17
"""Threads share out each step in pieces of about this many multiplications."""

_ACTIVATION_PARAMETERS: dict[str, tuple[float, ...]] = {
    "relu": (), "tanh": (), "sigmoid": (), "softsign": (), "softplus": (),
    "leakyrelu": (0.01,), "thresholdedrelu": (1.0,), "elu": (1.0,),
    "affine": (1.0, 0.0), "scaledtanh": (1.0, 1.0), "hardsigmoid": (0.2, 0.5),
}  # fmt: skip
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


def _pad_axis(x: Tensor, axis: int, size: Dim) -> Tensor:
    return p.pad(x, [(0, size - n if d == axis else 0) for d, n in enumerate(x.shape)])


def _lengths(given: Tensor | None, batch: Dim, steps: Dim) -> Tensor:
    if given is None:
        return p.full((batch,), steps, DType.int64)
    lengths = p.cast(p.with_shape(given, (batch,), "sequence_lens"), DType.int64)
    valid = (lengths >= 0) & (lengths <= steps)
    return p.check(lengths, valid, "a sequence length is negative or exceeds the input")


def _recur(
    cell: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str],
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
    variant: bool = False,
) -> list[Tensor]:
    """Y, then the final states. `variant` is `input_forget` or `linear_before_reset`."""
    choice("direction", direction, *_REVERSED)
    if x.rank != 3 or r.rank != 3:
        raise ShapeError(f"X and R must have rank 3, not {x.rank} and {r.rank}")
    dtype, wide, gates = x.dtype, x.dtype.compute, _GATES[cell]
    x = p.cast(p.move_axis(x, 1, 0) if layout else x, wide)
    (steps, batch, features), directions = x.shape, len(_REVERSED[direction])
    hidden = r.shape[2] if hidden_size is None else hidden_size
    require(dim.less(0, hidden), "its hidden size must be positive")
    panels = dim.ceil_divide(hidden, _PANEL)
    padded = panels * _PANEL

    def shaped(given: Tensor | None, name: str, *shape: Dim) -> Tensor:
        if given is None:
            return p.full(shape, 0, wide)
        return p.cast(p.with_shape(given, shape, name), wide)

    def by_gate(given: Tensor | None, name: str, count: int, *rest: Dim) -> Tensor:
        flat = shaped(given, name, directions, count * hidden, *rest)
        return p.reshape(flat, (directions, count, hidden, *rest))

    def state(given: Tensor | None, name: str) -> Tensor:
        if layout:
            return p.move_axis(shaped(given, name, batch, directions, hidden), 1, 0)
        return shaped(given, name, directions, batch, hidden)

    biases = by_gate(bias, "B", 2 * gates)
    input_bias, hidden_bias = (p.narrow(biases, 1, start, gates) for start in (0, gates))
    if cell == "gru" and variant:
        # The reset gate multiplies the last of the recurrent biases, so the kernel must add it.
        extras = p.narrow(hidden_bias, 1, 2, 1)
        hidden_bias = p.where(p.iota(gates, 1, 3) < 2, hidden_bias, 0)
    else:
        extras = by_gate(peepholes, "P", 3)
    width = directions * gates * hidden
    w = p.reshape(by_gate(w, "W", gates, features), (width, features))
    projected = p.matmul(x, p.transpose(w, (1, 0))) + p.reshape(input_bias + hidden_bias, (width,))
    r = _pad_axis(by_gate(r, "R", gates, hidden), 2, padded)
    r = p.transpose(p.reshape(r, (directions, gates, panels, _PANEL, hidden)), (0, 2, 1, 4, 3))
    states = [
        _pad_axis(state(s, f"initial_{n}"), 2, padded) for s, n in zip(initial, "hc", strict=False)
    ]
    lengths = _lengths(sequence_lens, batch, steps)

    block_products = dim.clamp(batch, 4, _BLOCK_ROWS) * gates * _PANEL * hidden
    task_panels = dim.clamp(_TASK_PRODUCTS // block_products, 1, panels)
    functions = _activations(cell, directions, activations, activation_alpha, activation_beta)
    shape = (directions, batch, padded)
    results = p.call(
        "recurrent:recur",
        [
            *(p.full((2,), 0, DType.int64), states[0], states[-1]),
            *(projected, r, _pad_axis(extras, 2, padded), lengths),
        ],
        [
            *((DType.int64, (2,)), (wide, shape), (wide, shape), (wide, (3, *shape))),
            (wide, (steps, directions, batch, hidden)),
        ],
        [steps, directions, batch, hidden, task_panels, _REVERSED[direction][0]],
        items=directions
        * dim.ceil_divide(batch, _BLOCK_ROWS)
        * dim.ceil_divide(panels, task_panels),
        cycles=task_panels * block_products // 12,
        options={
            "dtype": wide,
            "cell": cell,
            "activations": functions if len(set(functions)) > 1 else functions[:1],
            "clip": clip,
            "variant": variant,
            "has_peepholes": peepholes is not None,
            "panel": _PANEL,
            "block_rows": _BLOCK_ROWS,
        },
        updates=3,
    )
    # As in ORT, an empty sequence ends in a state of zeros.
    ran = p.along(lengths > 0, 1, 3)
    finals = [p.where(ran, p.narrow(s, 2, 0, hidden), 0) for s in results[1 : 1 + len(initial)]]
    return [p.cast(p.move_axis(y, -2, 0) if layout else y, dtype) for y in (results[4], *finals)]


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
