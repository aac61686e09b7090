"""Picks an attention kernel: panels of queries, or query by query when there are few."""

from __future__ import annotations

import math
from typing import Any

from nxrt.compiler.cpu.gemm.blocking import even_share
from nxrt.compiler.cpu.gemm.operands import address_of, finishing, walk_table
from nxrt.compiler.cpu.loops.launches import origins, tile_function
from nxrt.compiler.fusion.indexing import Axis, Loop, count, merge_axes, sizes
from nxrt.compiler.fusion.nest import positions
from nxrt.compiler.fusion.scalars import Apply, Tile, reachable
from nxrt.compiler.fusion.steps import AttentionStep, Padded
from nxrt.compiler.launch import Closure, Launch, launch_of
from nxrt.kernels.specs import Spec
from nxrt.kernels.specs.attention import Attention, Decoding, PackedAttention
from nxrt.primitives import known_scalar
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import MAX_HEAD_SIZE, Target

_WIDEST_PANEL = 32
"""A wider one leaves too many lanes idle at the end of a sequence."""
_MAX_BLOCK_QUERIES = 256
_BLOCKS_PER_CORE = 6
_GROUPS_PER_CORE = 3


def _scored(step: AttentionStep) -> AttentionStep | Padded:
    """Has the axes of the logits."""
    return step.padded or step


def _adjustment(step: AttentionStep, rows: Axis, columns: Axis, target: Target) -> Closure:
    """The function that turns a block of scores into logits."""
    batch = merge_axes(_scored(step).batch, positions(step.logits))
    loops = [Loop((rows,))], Loop((columns,))
    return tile_function(step.logits, step.product.dtype, batch, *loops, target)[0]


def _has_mask(step: AttentionStep) -> bool:
    """Whether the logits end in `where(mask, ..., -inf)`, with a mask that reads no score."""
    logits = step.logits
    if not isinstance(logits, Apply) or logits.op != "where":
        return False
    mask, _, hidden = logits.operands
    is_fixed = not any(isinstance(x, Tile) for x in reachable([mask]))
    return is_fixed and known_scalar(hidden.tensor) == -math.inf


def _panels(step: AttentionStep, target: Target) -> tuple[int, Dim]:
    """How many vectors wide a panel of queries is, and how many queries make an item."""
    lanes, queries = target.lanes(step.product.dtype), _scored(step).queries.size
    vectors = min(target.tile_vectors, _WIDEST_PANEL // lanes)
    width, batch = vectors * lanes, count(_scored(step).batch)
    fitting = 2 * MAX_HEAD_SIZE // dim.maximum(step.depth.size, step.width.size + 2) * width
    parts = dim.ceil_divide(_BLOCKS_PER_CORE * target.cores, dim.maximum(batch, 1))
    most = dim.minimum(dim.minimum(fitting, _MAX_BLOCK_QUERIES), queries // parts + width - 1)
    return vectors, even_share(queries, most, width)


def _item_queries(step: AttentionStep, target: Target) -> Dim:
    """Those that share their keys. If such groups are too few to share out, one core's part."""
    sharing = step.queries.size
    for axis in reversed(step.batch):
        if step.key.position.step(axis) != 0:
            break
        sharing *= axis.size
    total, sharing = count(step.batch) * step.queries.size, dim.maximum(sharing, 1)
    has_few = dim.less(total // sharing, _GROUPS_PER_CORE * target.cores)
    return dim.select(has_few, dim.maximum(dim.ceil_divide(total, target.cores), 1), sharing)


def _choose(step: AttentionStep, finish: Closure, target: Target, by_query: bool) -> Spec:
    q, k, v = step.query.position, step.key.position, step.value.position
    q_batches, k_batches, v_batches = (walk_table(step.batch, x) for x in (q, k, v))
    scored = _scored(step)
    queries, keys, depth, channels = sizes((scored.queries, scored.keys, step.depth, step.width))
    shared: dict[str, Any] = dict(  # noqa: C408
        dtype=step.product.dtype, zero_nan=step.product.zero_nan, has_mask=_has_mask(step),
        q=address_of(step.query), q_batches=q_batches, q_stride=q.step(step.queries),
        k=address_of(step.key), k_batches=k_batches, k_stride=k.step(step.keys),
        v=address_of(step.value), v_batches=v_batches, v_stride=v.step(step.keys),
        batch=count(scored.batch), queries=queries, keys=keys, depth=depth,
        channels=channels, finish=finish,
    )  # fmt: skip
    if by_query:
        adjust = _adjustment(step, step.queries, step.keys, target)
        return Decoding(adjust=adjust, item_queries=_item_queries(step, target), **shared)
    vectors, block_queries = _panels(step, target)
    if step.padded:
        shared |= {"spans": address_of(step.padded.spans), "heads": count(step.batch)}
    return (PackedAttention if step.padded else Attention)(
        adjust=_adjustment(step, scored.keys, scored.queries, target), vectors=vectors,
        k_step=k.step(step.depth), v_step=v.step(step.width), block_queries=block_queries, **shared,
    )  # fmt: skip


def _has_few_queries(step: AttentionStep, target: Target) -> Dim:
    """Never for self-attention without a cache: it is then tiny, and not worth a second kernel."""
    steps = step.key.position.step(step.depth), step.value.position.step(step.width)
    if steps != (1, 1) or step.queries.size == step.keys.size:
        return 0
    return dim.at_most(step.queries.size, target.lanes(step.product.dtype) // 2)


def attention_launches(step: AttentionStep, target: Target) -> list[Launch]:
    """In any one run, only one of them has items."""
    finish = finishing(step.epilogue, step.product.dtype, target)
    few = _has_few_queries(step, target)
    nodes = origins(step.logits, step.epilogue.store.value)
    launches = []
    for by_query, chosen in ((False, 1 - few), (True, few)):
        if chosen != 0:
            spec = _choose(step, finish.closure, target, by_query)
            launches.append(launch_of(spec, target, finish.errors, nodes))
            launches[-1].items *= chosen * dim.less(0, step.width.size)
    return launches
