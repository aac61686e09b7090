"""Gives each fused step a CPU kernel and its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

from nxrt.compiler.cpu.blocking import Panels, choose_blocks
from nxrt.compiler.cpu.loops import loop_launch, origins, tile_function
from nxrt.compiler.fused import AttentionStep, CallStep, Epilogue, LoopStep, MatMulStep, Step
from nxrt.compiler.indexing import Affine, Axis, Loop, merge_axes, sizes
from nxrt.compiler.nest import positions
from nxrt.compiler.scalars import Load
from nxrt.compiler.steps import Address, Closure, Launch, bind
from nxrt.compiler.storage import Buffer
from nxrt.dtypes import DType
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target


def _address(load: Load) -> Address:
    return Address(load.buffer, load.position.offset)


def _walk_table(axes: Sequence[Axis], position: Affine) -> tuple[Dim, ...]:
    """What `offset_at` reads: a count of loops, then each one's size and stride, inner first."""
    loops = merge_axes(axes, [position])
    return len(loops), *(n for loop in reversed(loops) for n in (loop.size, loop.step(position)))


def _finish(
    epilogue: Epilogue, dtype: DType, target: Target
) -> tuple[Closure, tuple[str, ...], int]:
    return tile_function(
        epilogue.store, dtype, epilogue.batch, epilogue.rows, epilogue.columns, target
    )


def _segments(step: MatMulStep) -> tuple[tuple[Dim, ...], Dim]:
    """A row of `a` as equally long contiguous runs: where each starts, and their length."""
    position = step.a.position
    loops = merge_axes(step.depth, [position])
    length = loops.pop().size if loops and loops[-1].step(position) == 1 else 1
    starts = ([i * loop.step(position) for i in range(cast(int, loop.size))] for loop in loops)
    return tuple(sum(parts) for parts in itertools.product(*starts)), length


def _matmul(step: MatMulStep, target: Target) -> Launch:
    product, dtype = step.product, step.product.dtype
    batch, rows = dim.product(sizes(step.batch)), dim.product(sizes(step.rows))
    columns, (segments, depth) = product.shape[-1], _segments(step)
    if isinstance(step.b, Load):
        b, b_batches = _address(step.b), _walk_table(step.batch, step.b.position)
        b_strides = [step.b.position.step(axis) for axis in step.b_axes]
    else:
        panels = step.b(Panels(target.tile_columns(dtype)))
        b, b_strides = Address(Buffer(dtype, panels.size, "weight", data=panels)), [0, 0]
        axes = [Axis(size) for size in product.shape[: product.batch_rank]]
        steps = zip(axes, panels.shape, panels.strides, strict=False)
        stored = Affine(
            tuple((axis, stride // dtype.itemsize) for axis, n, stride in steps if n > 1)
        )
        b_batches = _walk_table(axes, stored)
    packed = not isinstance(step.b, Load)
    blocks = choose_blocks(target, dtype, batch, rows, columns, len(segments), depth, packed)
    finish, errors, finish_cost = _finish(step.epilogue, dtype, target)
    arguments = (
        *(finish, _address(step.a), _walk_table(step.batch, step.a.position)),
        *(_walk_table(step.rows, step.a.position), segments, b, b_batches, *b_strides),
        *(rows, columns, len(segments), depth),
        *(blocks.rows, blocks.columns, blocks.segments, blocks.depth),
    )
    items = batch * dim.ceil_divide(rows, blocks.rows) * dim.ceil_divide(columns, blocks.columns)
    # Few rows wait on memory rather than on arithmetic.
    busy_rows = dim.clamp(rows, target.tile_rows, blocks.rows)
    cycles = (
        busy_rows
        * blocks.columns
        * (len(segments) * depth + finish_cost)
        // (2 * target.lanes(dtype))
    )
    closure = bind("cpu.matmul:matmul", arguments, dtype=dtype, packed=packed)
    return Launch(closure, items, cycles, errors, origins(step.epilogue.store.value), step.a.buffer)


def _attention(step: AttentionStep, target: Target) -> Launch:
    dtype = step.product.dtype
    q, k, v = step.query.position, step.key.position, step.value.position
    batch = merge_axes(step.batch, positions(step.logits))
    keys, queries = Loop(tuple(step.keys.leaves()) or (step.keys,)), Loop((step.queries,))
    adjust, _, _ = tile_function(step.logits, dtype, batch, [keys], queries, target)
    finish, errors, _ = _finish(step.epilogue, dtype, target)
    arguments = (
        *(adjust, finish),
        *(_address(step.query), _walk_table(step.batch, q), q.step(step.queries)),
        *(_address(step.key), _walk_table(step.batch, k), k.step(step.keys), k.step(step.depth)),
        *(_address(step.value), _walk_table(step.batch, v), v.step(step.keys), v.step(step.width)),
        *sizes((step.queries, step.keys, step.depth, step.width)),
    )
    closure = bind(
        "cpu.attention:attention", arguments, dtype=dtype, zero_nan=step.product.zero_nan
    )
    items = dim.product(sizes(step.batch)) * dim.ceil_divide(
        step.queries.size, target.tile_columns(dtype)
    )
    cycles = (
        (step.keys.size + 8) * (step.depth.size + step.width.size + 24) * target.tile_vectors // 2
    )
    return Launch(closure, items, cycles, errors, origins(step.logits, step.epilogue.store.value))


def _call(step: CallStep) -> Launch:
    call = step.call
    results = (
        Address(place.buffer, place.offset, reads=position < call.updates, writes=True)
        for position, place in enumerate(step.results)
    )
    arguments = (*results, *(Address(x.buffer, x.offset) for x in step.inputs), *call.numbers)
    label, nodes = ("", ()) if call.origin is None else (f"{call.origin.label}: ", (call.origin,))
    closure = bind(f"cpu.{call.kernel}", arguments, **call.options)
    return Launch(closure, call.items, call.cycles, tuple(label + e for e in call.errors), nodes)


def launch_for(step: Step, target: Target) -> Launch:
    match step:
        case LoopStep():
            return loop_launch(step, target)
        case MatMulStep():
            return _matmul(step, target)
        case AttentionStep():
            return _attention(step, target)
        case CallStep():
            return _call(step)
