"""Launches attention: in panels of queries, or query by query when there are only a few."""

from __future__ import annotations

import math

from nxrt.compiler.cpu.gemm.blocking import even_share
from nxrt.compiler.cpu.gemm.operands import Finishing, address_of, finishing, walk_table
from nxrt.compiler.cpu.loops.launches import origins, tile_function
from nxrt.compiler.fusion.indexing import Axis, Loop, merge_axes, sizes
from nxrt.compiler.fusion.nest import positions
from nxrt.compiler.fusion.scalars import Apply, Load, Tile, reachable
from nxrt.compiler.fusion.steps import AttentionStep
from nxrt.compiler.launch import Argument, Closure, Launch, bind
from nxrt.primitives import known_scalar
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import MAX_HEAD_SIZE, Target

_WIDEST_PANEL = 32
"""A wider one leaves too many lanes idle at the end of a sequence."""
_MAX_BLOCK_QUERIES = 256
_BLOCKS_PER_CORE = 6


def _matrices(step: AttentionStep, load: Load, *axes: Axis) -> tuple[Argument, ...]:
    strides = (load.position.step(axis) for axis in axes)
    return address_of(load), walk_table(step.batch, load.position), *strides


def _adjustment(step: AttentionStep, rows: Axis, columns: Axis, target: Target) -> Closure:
    """The function that turns a block of scores into logits."""
    batch = merge_axes(step.batch, positions(step.logits))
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


def _in_panels(step: AttentionStep, finish: Finishing, target: Target) -> tuple[Closure, Dim, Dim]:
    dtype, batch = step.product.dtype, dim.product(sizes(step.batch))
    queries, keys, depth, channels = sizes((step.queries, step.keys, step.depth, step.width))
    vectors = min(target.tile_vectors, _WIDEST_PANEL // target.lanes(dtype))
    width = vectors * target.lanes(dtype)
    fitting = 2 * MAX_HEAD_SIZE // dim.maximum(depth, channels + 2) * width
    parts = dim.ceil_divide(_BLOCKS_PER_CORE * target.cores, dim.maximum(batch, 1))
    most = dim.minimum(dim.minimum(fitting, _MAX_BLOCK_QUERIES), queries // parts + width - 1)
    block_queries = even_share(queries, most, width)
    arguments = (
        *(_adjustment(step, step.keys, step.queries, target), finish.closure),
        *_matrices(step, step.query, step.queries),
        *_matrices(step, step.key, step.keys, step.depth),
        *_matrices(step, step.value, step.keys, step.width),
        *(queries, keys, depth, channels, block_queries),
    )
    closure = bind(
        "cpu.attention.tiled:attention",
        arguments,
        dtype=dtype,
        zero_nan=step.product.zero_nan,
        vectors=vectors,
        has_mask=_has_mask(step),
    )
    cycles = (keys + 8) * (depth + channels + 24) * block_queries // (2 * target.lanes(dtype))
    items = batch * dim.ceil_divide(queries, block_queries)
    return closure, items, cycles


def _by_query(step: AttentionStep, finish: Finishing, target: Target) -> tuple[Closure, Dim, Dim]:
    dtype = step.product.dtype
    queries, keys, depth, channels = sizes((step.queries, step.keys, step.depth, step.width))
    arguments = (
        *(_adjustment(step, step.queries, step.keys, target), finish.closure),
        *_matrices(step, step.query, step.queries),
        *_matrices(step, step.key, step.keys),
        *_matrices(step, step.value, step.keys),
        *(queries, keys, depth, channels),
    )
    closure = bind(
        "cpu.attention.decoding:decoding",
        arguments,
        dtype=dtype,
        zero_nan=step.product.zero_nan,
        has_mask=_has_mask(step),
    )
    cycles = (keys + 8) * (8 + 2 * (depth + channels) // target.lanes(dtype))
    return closure, dim.product(sizes(step.batch)) * queries, cycles


def _has_few_queries(step: AttentionStep, target: Target) -> Dim:
    """Self-attention without a cache is tiny when its queries are few: one kernel will do."""
    steps = step.key.position.step(step.depth), step.value.position.step(step.width)
    if steps != (1, 1) or step.queries.size == step.keys.size:
        return 0
    return dim.at_most(step.queries.size, target.lanes(step.product.dtype) // 2)


def attention_launches(step: AttentionStep, target: Target) -> list[Launch]:
    """In any one run, only one of them has items."""
    finish, few = (
        finishing(step.epilogue, step.product.dtype, target),
        _has_few_queries(step, target),
    )
    nodes = origins(step.logits, step.epilogue.store.value)
    launches = []
    for plan, chosen in ((_in_panels, 1 - few), (_by_query, few)):
        if chosen != 0:
            closure, items, cycles = plan(step, finish, target)
            items *= chosen * dim.less(0, step.width.size)
            launches.append(Launch(closure, items, cycles, finish.errors, nodes))
    return launches
