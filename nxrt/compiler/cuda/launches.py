"""Gives each fused step a CUDA kernel, its arguments and a number of blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from nxrt.compiler.cuda.operands import is_stored_along_rows, operands, runs_along
from nxrt.compiler.cuda.source import Writer, main_read, memory_type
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
from nxrt.compiler.fusion.scalars import Fold, Scalar, folds_in
from nxrt.compiler.fusion.steps import AttentionStep, Epilogue, LoopStep, MatMulStep, Step, Store
from nxrt.compiler.launch import Closure, Launch, arguments_of, parameter_for
from nxrt.errors import NxrtError
from nxrt.geometry import Geometry
from nxrt.kernels.specs import cuda as specs
from nxrt.shape import dim
from nxrt.shape.dim import Dim, typical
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
_SHORT_FOLD = 16
_MANY_ROWS = 2048
"""With this many, a thread for each row keeps a GPU busy."""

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
                launches = list(map(self._loops, in_stages(step.store, self._geometry)))
            case MatMulStep():
                launches = self._matmul(step)
            case AttentionStep():
                launches = self._attention(step)
            case _:
                raise NxrtError(f"a {type(step).__name__} has no CUDA form")
        return [launch for launch in launches if launch.items != 0]

    def _writer(self, spec: specs.CudaSpec) -> Writer:
        """It serves any kernel that has the same arguments as `spec`."""
        return Writer(cast(Sequence[Dim], arguments_of(spec)), self.errors)

    def _loops(self, store: Store) -> Launch:
        axes = outermost_first(store.axes, store.position)
        loops = merge_axes(axes, [store.position, *positions(store.value)])
        folds = [x for x in folds_in(store.value) if x.axes <= set(axes)]
        rows = [loop for loop in loops if all(loop.axes[0] in fold.axes for fold in folds)]
        lanes = self._lanes_for(folds, loops, rows)
        if lanes == 1:
            return self._elements(store, loops, 1 if folds else _EACH)
        rest = [loop for loop in loops if loop not in rows]
        spec = specs.Rows(threads=self._threads, lanes=lanes, count=count(rows), length=count(rest))
        writer = self._writer(spec)
        with (
            writer.function("run_row", {"row": rows}, "lane", "is_live", "slots", lanes=lanes),
            writer.loop(rest, shared=True),
        ):
            writer.store(store.buffer, store.position, writer.stored_form(store.value), "is_live")
        return _launch(spec, writer)

    def _lanes_for(self, folds: list[Fold], loops: list[Loop], rows: list[Loop]) -> int:
        """How many threads share one row: one, a warp or a block."""
        if not folds:
            return 1
        if any(fold.portion for fold in folds):
            return self._threads
        fold = max(folds, key=lambda fold: typical(count(fold.over)))
        length, row_count, total = (typical(count(part)) for part in (fold.over, rows, loops))
        if length <= min(_SHORT_FOLD, self._warp) and total <= length * row_count:
            return 1
        read = main_read(fold.operands[0])
        runs_down = rows == loops and runs_along(read, axes_of(rows), fold.over)
        if runs_down and (length <= 2 * self._warp or row_count >= _MANY_ROWS):
            return 1
        return self._warp if length <= self._warp**2 else self._threads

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
        batch, queries, keys = step.batch, [step.queries], [step.keys]
        depth, width = [step.depth], [step.width]
        widest = step.width.size if isinstance(step.width.size, int) else MAX_HEAD_SIZE
        dtype, room = step.product.dtype.compute, -(-widest // self._warp) * self._warp
        spec = specs.Attention(
            threads=self._threads, lanes=self._warp, each=1, room=room, dtype=dtype,
            zero_nan=step.product.zero_nan, batch=count(batch),
            queries=count(queries), keys=count(keys), depth=count(depth), width=count(width),
        )  # fmt: skip
        writer = self._writer(spec)
        _write_reader(writer, "query", step.query, {"batch": batch, "row": queries, "k": depth})
        _write_reader(writer, "key", step.key, {"batch": batch, "row": keys, "k": depth})
        _write_reader(writer, "value", step.value, {"batch": batch, "row": keys, "column": width})
        indices = {"batch": batch, "row": queries, "column": keys}
        _write_reader(writer, "adjust", step.logits, indices, "total")
        _write_finish(writer, step.epilogue)
        counts = (_EACH, 1) if room * dtype.itemsize <= _NARROW_HEAD_BYTES else (1,)
        return self._first_that_fills([_launch(replace(spec, each=n), writer) for n in counts])


def choose_kernels(steps: Sequence[Step], geometry: Geometry, errors: list[str]) -> list[Launch]:
    """`errors` gains the message of each check in the kernels."""
    launcher = _Launcher(geometry, errors)
    return [launch for step in steps for launch in launcher.launches_for(step)]
