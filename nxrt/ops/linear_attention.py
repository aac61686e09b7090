"""Attention that carries a state from token to token, and from call to call."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops import heads
from nxrt.ops.arguments import choice, decline_given, expect_rank
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.guards import assume, require

_RULES = "linear", "gated", "delta", "gated_delta"


def check_rule(update_rule: str, decay: Tensor | None, beta: Tensor | None) -> None:
    rule = choice("update_rule", update_rule, *_RULES)
    for name, given, wanted in (("decay", decay, "gated" in rule), ("beta", beta, "delta" in rule)):
        if (given is not None) != wanted:
            raise ShapeError(f"update_rule {rule!r} {'needs' if wanted else 'takes no'} {name}")


def recur_linearly(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor,
    decay: Tensor | None, beta: Tensor | None, scale: Tensor | float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the last state of linear attention, all in float32.

    `query`, `key`, `value` and the output are `[batch, tokens, heads, width]`; the value's heads
    are those of `state`, `[batch, heads, key width, value width]`. Each count of heads must divide
    or be a multiple of that. `decay` holds factors, `[batch, tokens, heads, 1 or key width]`;
    `beta`, `[batch, tokens, heads]`, selects the delta rule.
    """
    batch, tokens, query_heads, _ = query.shape
    shape = batch, tokens, dim.maximum(query_heads, value.shape[2]), value.shape[3]
    unused = p.constant([0], DType.float32)
    factor = scale if isinstance(scale, Tensor) else p.constant(scale, DType.float32)
    output, present = p.call(
        calls.LinearAttention(gated=decay is not None, delta=beta is not None),
        [query, key, value, state, *(unused if x is None else x for x in (decay, beta)), factor],
        [(DType.float32, shape), (DType.float32, state.shape)],
    )
    return output, present


@op(domain="com.microsoft")
@op(since=27)
def LinearAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
    node: Node,
) -> tuple[Tensor, Tensor]:
    decline_given(state_window=state_window)
    if node.domain:
        # ORT's own version of the op ignores a gate for which the rule has no use.
        decay = decay if "gated" in update_rule else None
        beta = beta if "delta" in update_rule else None
    check_rule(update_rule, decay, beta)

    def by_head(x: Tensor, count: dim.Dim, name: str) -> Tensor:
        x = p.move_axis(heads.split_heads(p.cast(x, DType.float32), count, name), 1, 2)
        return p.with_shape(x, (*query.shape[:2], *x.shape[2:]), name)

    q, v = by_head(query, q_num_heads, "query"), by_head(value, kv_num_heads, "value")
    batch, tokens, _, depth = q.shape
    heads.share(max(q_num_heads, kv_num_heads), min(q_num_heads, kv_num_heads), "the heads")
    expect_rank(key, "key", 3)
    # ORT's own version of the op may have fewer heads of keys than of values.
    is_shared = not assume(dim.equal(key.shape[2], kv_num_heads * depth))
    key_heads = key.shape[2] // depth if is_shared else kv_num_heads
    heads.share(kv_num_heads, key_heads, "kv_num_heads")
    k = p.with_shape(by_head(key, key_heads, "key"), (batch, tokens, key_heads, depth), "key")
    shape = (batch, kv_num_heads, depth, v.shape[3])
    past = p.full(shape, 0, query.dtype) if past_state is None else past_state
    past = p.with_shape(past, shape, "past_state")
    if decay is not None:
        decay = p.apply("exp", by_head(decay, kv_num_heads, "decay"))
        fits = dim.either(*(dim.equal(decay.shape[3], size) for size in (1, depth)))
        require(fits, "decay must hold 1 or {} numbers for each head", depth)
    if beta is not None:
        beta = p.broadcast_to(p.cast(beta, DType.float32), (batch, tokens, kv_num_heads))
    factor = scale or heads.default_scale(depth, DType.float32)
    y, present = recur_linearly(q, k, v, p.cast(past, DType.float32), decay, beta, factor)
    y = p.reshape(y, (batch, tokens, y.shape[2] * y.shape[3]))
    return p.cast(y, query.dtype), p.cast(present, past.dtype)
