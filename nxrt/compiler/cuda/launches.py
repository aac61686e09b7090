"""Gives each fused step a CUDA kernel, its arguments and a number of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from nxrt.compiler.cuda import caches
from nxrt.compiler.cuda.operands import is_stored_along_rows, operands
from nxrt.compiler.cuda.parameters import MAX_PARAMETERS
from nxrt.compiler.cuda.rows import rows_of
from nxrt.compiler.cuda.source import LANES, Writer, memory_type
from nxrt.compiler.cuda.stages import in_stages
from nxrt.compiler.fusion.indexing import (
    Axis,
    Loop,
    axes_of,
    count,
    leaves,
    merge_axes,
    outermost_first,
)
from nxrt.compiler.fusion.nest import positions
from nxrt.compiler.fusion.scalars import Scalar
from nxrt.compiler.fusion.steps import (
    AttentionStep,
    CallStep,
    Epilogue,
    LoopStep,
    MatMulStep,
    Step,
    Store,
)
from nxrt.compiler.fusion.storage import Buffer, input_and_output
from nxrt.compiler.launch import Address, Closure, Launch, arguments_of, parameter_for
from nxrt.errors import NxrtError
from nxrt.geometry import Geometry
from nxrt.kernels.specs import cuda as specs
from nxrt.primitives import calls
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import MAX_HEAD_SIZE

_EACH = 4
"""Elements, rows, or the side of a square of sums, that one thread holds."""
_FEW_ROWS = 8
_STRETCH = 8192
"""A product restarts its sums after this depth, to bound rounding. Each slab depth divides it."""
_FILL_PERCENT = 70
"""With blocks for this share of the processors, smaller tiles are not worth their extra loads."""
_NARROW_HEAD_BYTES = 512
"""Up to this size of head, shared memory holds the sums of several queries for each warp."""
_TILES_IN_PART = 4
"""The fewest tiles of keys that are worth a block of their own."""

Indices = Mapping[str, Sequence[Axis]]


def _write_reader(writer: Writer, name: str, value: Scalar, indices: Indices, *others: str) -> None:
    loops = {index: merge_axes(leaves(axes), positions(value)) for index, axes in indices.items()}
    with writer.function(name, loops, *others):
        writer.line(f"return {writer.value(value)}")


def _write_finish(writer: Writer, epilogue: Epilogue, transposed: bool = False) -> None:
    store, sides = epilogue.store, [epilogue.rows, [epilogue.columns]]
    rows, columns = reversed(sides) if transposed else sides
    indices = {"batch": epilogue.batch, "row": rows, "column": columns}
    with writer.function("finish", indices, "total"):
        writer.store(store.buffer, store.position, writer.stored_form(store.value))


def _launch(spec: specs.CudaSpec, writer: Writer) -> Launch:
    if len(writer.arguments) > MAX_PARAMETERS:
        raise NxrtError(f"a CUDA kernel would need over {MAX_PARAMETERS} parameters")
    kinds = map(parameter_for, writer.arguments)
    parameters = tuple(kind and memory_type(kind) for kind in kinds)
    kernel = replace(spec.kernel(), parameters=parameters, direct=0, source=writer.source)
    return Launch(Closure(kernel, tuple(writer.arguments)), spec.blocks(), 0)


def _only_if(condition: Dim, launches: list[Launch]) -> list[Launch]:
    return [replace(launch, items=launch.items * condition) for launch in launches]


class _Launcher:
    def __init__(self, geometry: Geometry, errors: list[str]) -> None:
        self._geometry, self._threads, self._warp = geometry, geometry.threads, geometry.warp
        self.errors = errors

    def launches_for(self, step: Step) -> list[Launch]:
        match step:
            case LoopStep():
                stages = in_stages(step.store, self._geometry)
                launches = [y for runs, x in stages for y in _only_if(runs, [self._loops(x)])]
                launches[0].copied_input = step.store.copied_input
            case MatMulStep():
                launches = self._matmul(step)
            case AttentionStep():
                launches = self._attention(step)
            case CallStep():
                launches = self._update(step)
            case _:
                raise NxrtError(f"a {type(step).__name__} has no CUDA form")
        return [launch for launch in launches if launch.items != 0]

    def _writer(self, spec: specs.CudaSpec) -> Writer:
        """It serves any kernel that has the same arguments as `spec`."""
        return Writer(cast(Sequence[Dim], arguments_of(spec)), self.errors)

    def _loops(self, store: Store) -> Launch:
        axes = outermost_first(store.axes, store.position)
        loops = merge_axes(axes, [store.position, *positions(store.value)])
        rows = rows_of(store)
        outer = [loop for loop in loops if loop.axes[0] in rows.axes]
        rest = [loop for loop in loops if loop not in outer]
        lanes, halvings = rows.lanes(self._geometry)
        # Each element of a short row repeats its folds, so that the stores coalesce.
        if not rows.folds or (lanes == 1 and not (rest and rows.are_columns)):
            return self._elements(store, loops, 1 if rows.folds else _EACH)
        spec = specs.Rows(
            threads=self._threads, are_columns=rows.are_columns, lanes=lanes, halvings=halvings,
            count=count(outer), length=count(rest),
        )  # fmt: skip
        writer = self._writer(spec)
        with (
            writer.function("run_row", {"row": outer}, "is_live", *LANES),
            writer.loop(rest, shared=True),
        ):
            writer.store(store.buffer, store.position, writer.stored_form(store.value), "is_live")
        return _launch(spec, writer)

    def _elements(self, store: Store, loops: list[Loop], each: int) -> Launch:
        dtype = memory_type(store.buffer.dtype)
        spec = specs.Elements(threads=self._threads, each=each, dtype=dtype, count=count(loops))
        writer = self._writer(spec)
        with writer.function("compute", {"index": loops}):
            writer.line(f"return {writer.stored_form(store.value)}")
        written = merge_axes(axes_of(loops), [store.position])
        with writer.function("put", {"index": written}, "value"):
            writer.store(store.buffer, store.position, "value")
        return _launch(spec, writer)

    def _update(self, step: CallStep) -> list[Launch]:
        launches = [_launch(x, self._writer(x)) for x in caches.updates(step, self._geometry)]
        if not isinstance(step.call.operation, calls.Scatter):
            # Like the copy of the past, it is skipped where the past and the present alias.
            launches.append(clear := self._loops(caches.spare_rows(step)))
            clear.copied_input = input_and_output(step.inputs[0].buffer, step.results[0].buffer)
        return launches

    def _matmul(self, step: MatMulStep) -> list[Launch]:
        """A launch for each kernel that may suit symbolic sizes. In a run, only one has blocks."""
        left, right = operands(step)
        # A result with few columns is transposed, to use the kernel for few rows.
        is_short, is_narrow = (dim.at_most(count(x.outer), _FEW_ROWS) == 1 for x in (left, right))
        if transposed := is_narrow and not is_short:
            left, right = right, left
        batch, rows, columns, depth = map(count, (step.batch, left.outer, right.outer, step.depth))
        shared: dict[str, Any] = dict(  # noqa: C408
            threads=self._threads, each=_EACH, dtype=step.product.dtype.compute,
            stretch=_STRETCH * (dim.bounds(depth)[1] > _STRETCH),
            right_along_depth=right.is_along_depth,
            batch=batch, rows=rows, columns=columns, depth=depth,
        )  # fmt: skip
        width = self._threads // self._warp if right.is_along_depth else self._warp
        writer = self._writer(strips := specs.FewRows(width=width, **shared))
        for name, x in (("left", left), ("right", right)):
            indices = {"batch": x.batch, "outer": x.outer, "k": x.depth}
            _write_reader(writer, name, x.element, indices)
        _write_finish(writer, step.epilogue, transposed)
        tiles = (
            specs.Tiled(
                side=side, slab_depth=slab_depth, left_along_depth=left.is_along_depth,
                result_along_rows=is_stored_along_rows(step.epilogue), **shared,
            )
            for side, slab_depth in self._geometry.tilings
        )  # fmt: skip
        tiled = self._first_that_fills([_launch(spec, writer) for spec in tiles])
        is_few = dim.at_most(rows, _FEW_ROWS)
        return _only_if(is_few, [_launch(strips, writer)]) + _only_if(1 - is_few, tiled)

    def _first_that_fills(self, launches: list[Launch]) -> list[Launch]:
        """Of alternative launches, runs the first with enough blocks, or else the last."""
        chosen, is_open = [], cast(Dim, 1)
        for launch in launches[:-1]:
            fills = dim.at_most(self._geometry.processors * _FILL_PERCENT // 100, launch.items)
            chosen += _only_if(dim.both(is_open, fills), [launch])
            is_open = dim.both(is_open, 1 - fills)
        return chosen + _only_if(is_open, launches[-1:])

    def _attention(self, step: AttentionStep) -> list[Launch]:
        batch, queries, keys = list(step.batch), [step.queries], [step.keys]
        # Heads that share their keys count as further queries, so that a block loads them once.
        while batch and batch[-1] not in step.key.axes | step.value.axes:
            queries.insert(0, batch.pop())
        depth, width, warps = [step.depth], [step.width], self._threads // self._warp
        widest = step.width.size if isinstance(step.width.size, int) else MAX_HEAD_SIZE
        dtype, room = step.product.dtype.compute, -(-widest // self._warp) * self._warp
        blocks = dim.maximum(count(batch) * dim.ceil_divide(count(queries), warps), 1)
        most = dim.floor_divide(self._geometry.resident, blocks)
        parts = dim.maximum(dim.minimum(count(keys) // (_TILES_IN_PART * self._warp), most), 1)
        is_cut, records = dim.less(1, parts), count([*batch, *queries]) * parts
        size = dim.select(is_cut, records * (count(width) + 2), 0)
        partial = Buffer(dtype, size, reason="blocks share out the keys")
        shared: dict[str, Any] = dict(  # noqa: C408
            threads=self._threads, lanes=self._warp, room=room, dtype=dtype,
            zero_nan=step.product.zero_nan, batch=count(batch),
            queries=count(queries), keys=count(keys), depth=count(depth), width=count(width),
            parts=parts, partial=Address(partial, writes=True),
        )  # fmt: skip
        writer = self._writer(merge := specs.MergeParts(each=1, **shared))
        _write_reader(writer, "query", step.query, {"batch": batch, "row": queries, "k": depth})
        _write_reader(writer, "key", step.key, {"batch": batch, "row": keys, "k": depth})
        _write_reader(writer, "value", step.value, {"batch": batch, "row": keys, "column": width})
        indices = {"batch": batch, "row": queries, "column": keys}
        _write_reader(writer, "adjust", step.logits, indices, "total")
        epilogue = step.epilogue
        _write_finish(writer, replace(epilogue, batch=(), rows=epilogue.batch + epilogue.rows))
        several, one = (_launch(specs.Attention(each=n, **shared), writer) for n in (_EACH, 1))
        is_narrow = int(room * dtype.itemsize <= _NARROW_HEAD_BYTES)
        suits = dim.both(is_narrow, dim.less(warps, count(queries)), 1 - is_cut)
        launches = self._first_that_fills([*_only_if(suits, [several]), one])
        return launches + _only_if(is_cut, [_launch(merge, writer)])


def choose_kernels(steps: Sequence[Step], geometry: Geometry, errors: list[str]) -> list[Launch]:
    """`errors` gains the message of each check in the kernels."""
    launcher = _Launcher(geometry, errors)
    return [launch for step in steps for launch in _traced(launcher.launches_for(step), step)]


def _traced(launches: list[Launch], step: Step) -> list[Launch]:
    """Ties launches to their step, for a profiler. Of its stages, the last counts all the work."""
    for launch in launches:
        if isinstance(step, LoopStep):
            launch.nodes = tuple(filter(None, [step.store.value.tensor.origin]))
            if not any(x.writes and x.buffer is step.store.buffer for x in launch.addresses):
                continue
        launch.step = step
    return launches
