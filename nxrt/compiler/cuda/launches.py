"""Gives each fused step a CUDA kernel, its arguments and a number of blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nxrt.compiler.cuda.geometry import Geometry
from nxrt.compiler.cuda.source import Writer, main_read, memory_type, outermost_first, positions
from nxrt.compiler.fused import AttentionStep, Epilogue, LoopStep, MatMulStep, Step, Store
from nxrt.compiler.indexing import Affine, Axis, Loop, flatten, leaves, merge_axes
from nxrt.compiler.scalars import Fold, Load, Scalar, reachable
from nxrt.compiler.steps import Closure, Launch, bind
from nxrt.compiler.storage import Buffer
from nxrt.compiler.weights import ROW_MAJOR
from nxrt.errors import NxrtError
from nxrt.shape import dim
from nxrt.shape.dim import Dim, ceil_divide, typical
from nxrt.target import MAX_HEAD_SIZE

_EACH = 4
"""Elements, rows, or the side of a square of sums, that one thread holds."""
_FEW_ROWS = 8
_SHORT_FOLD = 16
_MANY_ROWS = 2048
"""With this many, a thread for each row keeps a GPU busy."""

Indices = Mapping[str, Sequence[Axis]]


def _count(parts: Iterable[Axis | Loop]) -> Dim:
    return dim.product(part.size for part in parts)


def _runs_along(position: Affine, axes: Sequence[Axis], others: Sequence[Axis]) -> bool:
    """Whether memory runs along `axes` rather than along `others`."""

    def shortest_step(some: Sequence[Axis]) -> float:
        return min(filter(None, (abs(typical(position.step(x))) for x in some)), default=math.inf)

    return shortest_step(axes) < shortest_step(others)


def _write_reader(writer: Writer, name: str, value: Scalar, indices: Indices, *others: str) -> None:
    loops = {index: merge_axes(leaves(axes), positions(value)) for index, axes in indices.items()}
    with writer.function(name, loops, *others):
        writer.line(f"return {writer.value(value)}")


def _write_finish(writer: Writer, epilogue: Epilogue, transposed: bool = False) -> None:
    store, sides = epilogue.store, [epilogue.rows, [epilogue.columns]]
    rows, columns = reversed(sides) if transposed else sides
    with writer.function(
        "finish", {"batch": epilogue.batch, "row": rows, "column": columns}, "total"
    ):
        writer.store(store.buffer, store.position, writer.stored_form(store.value))


def _right_operand(step: MatMulStep) -> tuple[Scalar, Sequence[Axis]]:
    """Its element, and its batch axes."""
    if isinstance(step.b, Scalar):
        return step.b, step.batch
    tensor, data = step.product.inputs[1], step.b(ROW_MAJOR)
    batch = [Axis(size) for size in tensor.shape[:-2]]
    position = flatten([axis.index() for axis in (*batch, *step.b_axes)], tensor.shape)
    return Load(
        tensor.dtype, (), position, Buffer(tensor.dtype, data.size, "weight", data=data)
    ), batch


class Launcher:
    def __init__(self, geometry: Geometry) -> None:
        self._threads, self._warp = geometry
        self.errors: list[str] = []

    def launches_for(self, step: Step) -> list[Launch]:
        match step:
            case LoopStep():
                launches = [self._loops(step.store)]
            case MatMulStep():
                launches = self._matmul(step)
            case AttentionStep():
                launches = [self._attention(step)]
            case _:
                raise NxrtError(f"a {type(step).__name__} has no CUDA form")
        return [launch for launch in launches if launch.items != 0]

    def _launch(self, name: str, writer: Writer, blocks: Dim, **options: Any) -> Launch:
        options |= {"threads": self._threads, "direct": (), "source": writer.source}
        closure = bind(f"cuda.{name}", writer.arguments, **options)
        parameters = tuple(kind and memory_type(kind) for kind in closure.kernel.parameters)
        kernel = dataclasses.replace(closure.kernel, parameters=parameters)
        return Launch(Closure(kernel, closure.arguments), blocks, 0)

    def _loops(self, store: Store) -> Launch:
        axes = outermost_first(store.axes, store.position)
        loops = merge_axes(axes, [store.position, *positions(store.value)])
        folds = [x for x in reachable([store.value]) if isinstance(x, Fold) and x.axes <= set(axes)]
        rows = [loop for loop in loops if all(loop.axes[0] in fold.axes for fold in folds)]
        lanes = self._lanes_for(folds, loops, rows)
        if lanes == 1:
            return self._elements(store, loops, 1 if folds else _EACH)
        rest = [loop for loop in loops if loop not in rows]
        writer = Writer([_count(rows)], self.errors)
        with (
            writer.function("run_row", {"row": rows}, "lane", "is_live", "slots", lanes=lanes),
            writer.loop(rest, shared=True),
        ):
            writer.store(store.buffer, store.position, writer.stored_form(store.value), "is_live")
        blocks = ceil_divide(_count(rows), self._threads // lanes) * dim.minimum(_count(rest), 1)
        return self._launch("loops:rows", writer, blocks, lanes=lanes)

    def _lanes_for(self, folds: list[Fold], loops: list[Loop], rows: list[Loop]) -> int:
        """How many threads share one row: one, a warp or a block."""
        if not folds:
            return 1
        fold = max(folds, key=lambda fold: typical(_count(fold.over)))
        length, row_count, total = (typical(_count(part)) for part in (fold.over, rows, loops))
        if length <= min(_SHORT_FOLD, self._warp) and total <= length * row_count:
            return 1
        row_axes = [axis for loop in rows for axis in loop.axes]
        runs_down = rows == loops and _runs_along(main_read(fold.operands[0]), row_axes, fold.over)
        if runs_down and (length <= 2 * self._warp or row_count >= _MANY_ROWS):
            return 1
        return self._warp if length <= self._warp**2 else self._threads

    def _elements(self, store: Store, loops: list[Loop], each: int) -> Launch:
        writer, dtype = Writer([_count(loops)], self.errors), memory_type(store.buffer.dtype)
        with writer.function("compute", {"index": loops}):
            writer.line(f"return {writer.stored_form(store.value)}")
        axes = [axis for loop in loops for axis in loop.axes]
        with writer.function("put", {"index": merge_axes(axes, [store.position])}, "value"):
            writer.store(store.buffer, store.position, "value")
        blocks = ceil_divide(_count(loops), self._threads * each)
        return self._launch("loops:elements", writer, blocks, each=each, dtype=dtype)

    def _matmul(self, step: MatMulStep) -> list[Launch]:
        """Two kernels if the number of rows is symbolic. A run gives blocks to one of them."""
        b, b_batch = _right_operand(step)
        sides: list[tuple[Scalar, Sequence[Axis], Sequence[Axis], Sequence[Axis]]] = [
            (step.a, step.batch, step.rows, step.depth),
            (b, b_batch, step.b_axes[1].leaves(), step.b_axes[0].leaves()),
        ]
        # A narrow result is a short one, transposed.
        is_short, is_narrow = (dim.at_most(_count(side[2]), _FEW_ROWS) == 1 for side in sides)
        if transposed := is_narrow and not is_short:
            sides.reverse()
        batch, (rows, columns) = _count(step.batch), (_count(side[2]) for side in sides)
        writer = Writer([rows, columns, _count(step.depth)], self.errors)
        along_depth = []
        for name, (value, own_batch, outer, depth) in zip(("left", "right"), sides, strict=True):
            _write_reader(writer, name, value, {"batch": own_batch, "outer": outer, "k": depth})
            along_depth.append(_runs_along(main_read(value), depth, outer))
        _write_finish(writer, epilogue := step.epilogue, transposed)

        shared = {"each": _EACH, "dtype": step.product.dtype.compute}
        shared |= {"right_along_depth": along_depth[1]}
        is_few = dim.at_most(rows, _FEW_ROWS)
        width = self._threads // self._warp if along_depth[1] else self._warp
        strips = is_few * batch * ceil_divide(rows, _EACH) * ceil_divide(columns, width)
        tile = math.isqrt(self._threads) * _EACH
        tiles = (1 - is_few) * batch * ceil_divide(rows, tile) * ceil_divide(columns, tile)
        row_axes = [axis for loop in epilogue.rows for axis in loop.axes]
        along_rows = _runs_along(epilogue.store.position, row_axes, epilogue.columns.axes)
        layout = {"left_along_depth": along_depth[0], "result_along_rows": along_rows}
        return [
            self._launch("matmul:few_rows", writer, strips, width=width, **shared),
            self._launch("matmul:tiled", writer, tiles, **layout, **shared),
        ]

    def _attention(self, step: AttentionStep) -> Launch:
        batch, queries, keys = step.batch, [step.queries], [step.keys]
        depth, width = [step.depth], [step.width]
        writer = Writer([_count(axes) for axes in (queries, keys, depth, width)], self.errors)
        _write_reader(writer, "query", step.query, {"batch": batch, "row": queries, "k": depth})
        _write_reader(writer, "key", step.key, {"batch": batch, "row": keys, "k": depth})
        _write_reader(writer, "value", step.value, {"batch": batch, "row": keys, "column": width})
        indices = {"batch": batch, "row": queries, "column": keys}
        _write_reader(writer, "adjust", step.logits, indices, "total")
        _write_finish(writer, step.epilogue)
        widest = step.width.size if isinstance(step.width.size, int) else MAX_HEAD_SIZE
        blocks = _count(batch) * ceil_divide(step.queries.size, self._threads // self._warp)
        return self._launch(
            "attention:attention",
            writer,
            blocks * dim.minimum(step.width.size, 1),
            lanes=self._warp,
            room=ceil_divide(widest, self._warp) * self._warp,
            dtype=step.product.dtype.compute,
            zero_nan=step.product.zero_nan,
        )
