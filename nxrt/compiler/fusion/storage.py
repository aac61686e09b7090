"""Buffers, and the strided layout of a tensor in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nxrt.compiler.fusion.indexing import Affine, Index, combine, reshape_groups
from nxrt.dtypes import Array, DType
from nxrt.primitives.tensor import View
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.rules import dense_strides


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: Dim
    kind: Literal["workspace", "input", "output", "weight"] = "workspace"
    position: int = 0
    """Which input or output."""
    data: Array | None = None
    """A weight's elements."""
    reason: str = ""
    """Why its tensor is in memory, and did not fuse into what reads it."""


def input_and_output(source: Buffer, target: Buffer) -> tuple[int, int] | None:
    """Their positions, if they are an input and an output, which a run may bind to one buffer."""
    may_alias = (source.kind, target.kind) == ("input", "output")
    return (source.position, target.position) if may_alias else None


@dataclass(frozen=True)
class Stored:
    """A strided view of a buffer. Strides and the offset count elements, not bytes."""

    buffer: Buffer
    strides: Shape
    offset: Dim = 0

    def address(self, index: Index) -> Affine:
        return combine(zip(index, self.strides, strict=True), self.offset)

    def moved_to(self, corner: Shape) -> Stored:
        shift = sum(start * stride for start, stride in zip(corner, self.strides, strict=True))
        return Stored(self.buffer, self.strides, self.offset + shift)

    def viewed(self, view: View) -> Stored:
        strides: list[Dim] = [0] * view.rank
        for stride, terms in zip(self.strides, view.steps, strict=True):
            for axis, step in terms:
                strides[axis] += stride * step
        return Stored(self.buffer, tuple(strides), self.moved_to(view.offsets).offset)

    def reshaped(self, before: Shape, after: Shape) -> Stored | None:
        """The same memory under another shape, if strides can express it."""
        strides: list[Dim] = []
        for old, new in reshape_groups(before, after):
            run = [(n, s) for n, s in zip(before[old], self.strides[old], strict=True) if n != 1]
            unit = run[-1][1] if run else 1
            if [s for _, s in run] != [unit * s for s in dense_strides([n for n, _ in run])]:
                return None
            strides += [unit * stride for stride in dense_strides(after[new])]
        return Stored(self.buffer, tuple(strides), self.offset)

    def is_dense(self, shape: Shape, axes: int) -> bool:
        """Whether the last `axes` axes are contiguous in row-major order."""
        tail = slice(len(shape) - axes, None)
        rows = zip(shape[tail], self.strides[tail], dense_strides(shape[tail]), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in rows)


def lay_out(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Stored:
    """Contiguous storage whose axes nest in `order`, outermost first."""
    order = range(len(shape)) if order is None else order
    strides = dict(zip(order, dense_strides([shape[d] for d in order]), strict=True))
    return Stored(buffer, tuple(strides[d] for d in range(len(shape))))
