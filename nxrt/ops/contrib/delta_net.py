"""GatedDeltaNet: linear attention over packed sequences, which can record its first steps."""

from __future__ import annotations

import math

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.ops import heads
from nxrt.ops.arguments import choice, expect_rank, require_both, scalar
from nxrt.ops.casts import widen
from nxrt.ops.contrib.ragged import Sequences, capture_counts, ragged, uniform
from nxrt.ops.linear_attention import check_rule
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.dim import Shape
from nxrt.shape.guards import assume, require

_GATES = {"none": "", "softplus": "softplus", "qwen": "softplus", "sigmoid": "kda", "kda": "kda"}


def _per_token(x: Tensor, leading: Shape, tail: Shape, name: str) -> Tensor:
    """Like ORT, accept any split of as many tokens among the leading axes."""
    expect_rank(x, name, len(leading) + len(tail))
    own, tokens = x.shape[: len(leading)], dim.product(leading)
    problem = name + " has {} tokens but must have {}"
    require(dim.equal(dim.product(own), tokens), problem, dim.product(own), tokens)
    x = p.with_shape(x, (*own, *tail), name)
    if assume(dim.both(*map(dim.equal, own, leading))):
        return p.with_shape(x, (*leading, *tail), name)
    return p.reshape(x, (*leading, *tail))


def _by_head(
    query: Tensor, key: Tensor | None, value: Tensor | None, state: Tensor | None
) -> list[Tensor]:
    """Query, key and value as `[*tokens, heads, width]`, with one or two axes of tokens."""
    require_both(key, value, "key and value")
    if key is not None and value is not None:
        expect_rank(query, "query", 3, 4)
        expect_rank(value, "value", query.rank)
        key = _per_token(key, query.shape[:-2], query.shape[-2:], "key")
        return [query, key, _per_token(value, query.shape[:-2], value.shape[-2:], "value")]
    if state is None:
        raise ShapeError("packed QKV needs initial_state, which gives the sizes of its heads")
    expect_rank(query, "packed QKV", 2, 3)
    _, count, width, depth = state.shape
    rest, pair = query.shape[-1] - count * width, 2 * dim.maximum(depth, 1)
    fits = dim.both(dim.less(0, rest), dim.equal(rest % pair, 0))
    require(fits, "packed QKV of width {} does not fit initial_state", query.shape[-1])
    shapes = [(rest // pair, depth)] * 2 + [(count, width)]
    parts = heads.pieces(query, [dim.product(shape) for shape in shapes])
    return [p.reshape(x, (*x.shape[:-1], *s)) for x, s in zip(parts, shapes, strict=True)]


def _sequences(leading: Shape, cu_seqlens: Tensor | None, state: Tensor | None) -> Sequences:
    if cu_seqlens is not None:
        if len(leading) == 2:
            raise ShapeError("with cu_seqlens, the inputs must have no batch axis")
        return ragged(cu_seqlens, leading[0], "cu_seqlens")
    if len(leading) == 2:
        return uniform(leading[0], dim.product(leading))
    if state is None:
        raise ShapeError("it needs cu_seqlens or initial_state to tell the size of the batch")
    return uniform(state.shape[0], leading[0])


def _gated(decay: Tensor, gate: str, a_log: Tensor, dt_bias: Tensor, lowest: float) -> Tensor:
    """The logarithm of the decay, from its raw projection, `[tokens, heads, 1 or depth]`."""
    _, count, depth = decay.shape
    rate = p.apply("exp", p.along(p.with_shape(a_log, (count,), "a_log"), 1, 3))
    if dt_bias.rank == 1:
        fits = dim.either(*(dim.equal(dt_bias.size, n) for n in (count, count * depth)))
        require(fits, "dt_bias has {} numbers, which fits no decay", dt_bias.size)
        dt_bias = p.reshape(dt_bias, (count, dt_bias.size // count))
    else:
        dt_bias = p.with_shape(dt_bias, (count, depth), "dt_bias")
    shifted = decay + p.broadcast_to(dt_bias, (count, depth))
    if gate == "softplus":
        return -rate * p.apply("softplus", shifted)
    if not -math.inf < lowest < 0:
        raise ShapeError(f"gate_lower_bound is {lowest} but must be finite and negative")
    return lowest * p.apply("sigmoid", rate * shifted)


def _unit_length(x: Tensor, epsilon: float) -> Tensor:
    return x * (1 / p.apply("sqrt", p.reduce("add", x * x, [-1]) + epsilon))


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None,
    sequences: Sequences, records: bool,
) -> list[Tensor]:  # fmt: skip
    """The last state, the output, and each token's delta if it `records`."""
    rates = p.full(v.shape[:2], 1, DType.float32) if beta is None else beta
    return p.call(
        calls.DeltaNet(delta=beta is not None, records=records),
        [state, q, k, v, decay, rates, p.reduce("add", q * k, [-1]), sequences.offsets],
        [(DType.float32, shape) for shape in (state.shape, v.shape, v.shape if records else (1,))],
        updates=1,
    )


@op(domain="com.microsoft")
def GatedDeltaNet(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    state_update_active: Tensor | None = None,
    *,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor, Tensor]:
    check_rule(update_rule, decay, beta)
    gate = _GATES[choice("gate_activation", gate_activation, *_GATES)]
    choice("beta_activation", beta_activation, "none", "sigmoid")
    if any((given is not None) != bool(gate) for given in (a_log, dt_bias)):
        raise ShapeError("a_log and dt_bias must be given exactly when gate_activation is set")
    if initial_state is not None:
        expect_rank(initial_state, "initial_state", 4)
    parts = _by_head(query, key, value, initial_state)
    leading = parts[0].shape[:-2]
    sequences = _sequences(leading, cu_seqlens, initial_state)
    batch, tokens = sequences.batch, sequences.tokens
    q, k, v = (p.reshape(widen(x), (tokens, *x.shape[-2:])) for x in parts)
    (_, count, width), depth = v.shape, q.shape[2]
    require(dim.less(0, count * width * depth), "its heads cannot be empty")
    heads.share(count, q.shape[1], "the value heads")
    shape = batch, count, width, depth
    state = p.full(shape, 0, DType.float32) if initial_state is None else initial_state
    p.with_shape(state, shape, "initial_state")

    def per_head(x: Tensor, name: str, *last: dim.Dim) -> Tensor:
        x = _per_token(widen(x), leading, (count, *last), name)
        return p.reshape(x, (tokens, count, dim.product(last)))

    factors = p.full((tokens, count, 1), 1, DType.float32)
    if decay is not None:
        decay = per_head(decay, "decay", *[depth] * (decay.rank == len(leading) + 2))
        if a_log is not None and dt_bias is not None:
            decay = _gated(decay, gate, a_log, dt_bias, gate_lower_bound)
        factors = p.apply("exp", decay)
    if beta is not None:
        beta = per_head(beta, "beta")
        beta = beta if beta_activation == "none" else p.apply("sigmoid", beta)
    if qk_l2_norm:
        q, k = (_unit_length(x, 1e-6 if gate == "kda" else 1e-12) for x in (q, k))
    q *= scale or heads.default_scale(depth, DType.float32)

    counts = capture_counts(sequences, capture_count, state_update_capacity)
    state, y, deltas = _recur(state, q, k, v, factors, beta, sequences, counts is not None)
    update = p.full((batch, 0), 0, DType.float32)
    if counts is not None:
        if state_update_active is not None:
            counts = p.where(
                p.equal(scalar(state_update_active, "state_update_active"), 0), 0, counts
            )
        steps = [sequences.prefixes(x, counts, state_update_capacity) for x in (factors, k, deltas)]
        update = p.concatenate([p.reshape(x, (batch, dim.product(x.shape[1:]))) for x in steps], 1)
    return p.cast(p.reshape(y, (*leading, count, width)), query.dtype), state, update
