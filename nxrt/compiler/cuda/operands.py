"""The operands of a matrix product, and which of their axes is contiguous in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nxrt.compiler.cuda.source import main_read
from nxrt.compiler.fusion.indexing import Affine, Axis, axes_of, row_major
from nxrt.compiler.fusion.scalars import Load, Scalar
from nxrt.compiler.fusion.steps import Epilogue, MatMulStep
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.weights import ROW_MAJOR
from nxrt.shape.dim import typical


def runs_along(position: Affine, axes: Sequence[Axis], others: Sequence[Axis]) -> bool:
    """Whether the smallest stride of `position` is among `axes` rather than among `others`."""

    def shortest_step(some: Sequence[Axis]) -> float:
        return min(filter(None, (abs(typical(position.step(x))) for x in some)), default=math.inf)

    return shortest_step(axes) < shortest_step(others)


def is_stored_along_rows(epilogue: Epilogue) -> bool:
    return runs_along(epilogue.store.position, axes_of(epilogue.rows), epilogue.columns.axes)


class Operand(NamedTuple):
    element: Scalar
    batch: Sequence[Axis]
    outer: Sequence[Axis]
    """The rows of the left operand, or the columns of the right."""
    depth: Sequence[Axis]

    @property
    def is_along_depth(self) -> bool:
        return runs_along(main_read(self.element), self.depth, self.outer)


def operands(step: MatMulStep) -> tuple[Operand, Operand]:
    element, batch = step.b, step.batch
    if not isinstance(element, Scalar):
        tensor, data = step.product.inputs[1], element(ROW_MAJOR)
        batch = tuple(Axis(size) for size in tensor.shape[:-2])
        position = row_major((*batch, *step.b_axes))
        buffer = Buffer(tensor.dtype, data.size, "weight", data=data)
        element = Load(tensor.dtype, (), position, buffer)
    depth, columns = (axis.leaves() for axis in step.b_axes)
    left = Operand(step.a, step.batch, step.rows, step.depth)
    return left, Operand(element, batch, columns, depth)
