"""The arguments that every kind of product takes: addresses, walk tables and an epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from nxrt.compiler.cpu.loops.launches import origins, tile_function
from nxrt.compiler.fusion.indexing import Affine, Axis, axes_of, combine, merge_axes
from nxrt.compiler.fusion.scalars import Load
from nxrt.compiler.fusion.steps import Epilogue, MatMulStep
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, Closure
from nxrt.dtypes import Array, DType
from nxrt.graph import Node
from nxrt.shape.dim import Dim, Shape
from nxrt.target import Target


def address_of(load: Load) -> Address:
    return Address(load.buffer, load.position.offset)


def weight_address(packed: Array, dtype: DType) -> Address:
    return Address(Buffer(dtype, packed.size, "weight", data=packed))


def walk_table(axes: Sequence[Axis], position: Affine) -> tuple[Dim, ...]:
    """What `offset_at` reads: a count of loops, then each one's size and stride, inner first."""
    loops = merge_axes(axes, [position])
    pairs = [n for loop in reversed(loops) for n in (loop.size, loop.step(position))]
    return len(loops), *(pairs or (1, 0))


def stream(epilogue: Epilogue, buffer: Buffer, position: Affine) -> tuple[Address, Shape]:
    """A matrix that the kernel prefetches for the epilogue, and its rows' walk table in bytes."""
    axes = axes_of((*epilogue.batch, *epilogue.rows))
    in_bytes = combine([(position, buffer.dtype.itemsize * (epilogue.columns.step(position) == 1))])
    return Address(buffer, position.offset, reads=False), walk_table(axes, in_bytes)


def segments_of(step: MatMulStep) -> tuple[tuple[Dim, ...], Dim]:
    """A row of `a` as equally long contiguous runs: where each starts, and their length."""
    position = step.a.position
    loops = merge_axes(step.depth, [position])
    length = loops.pop().size if loops and loops[-1].step(position) == 1 else 1
    starts = ([i * loop.step(position) for i in range(cast(int, loop.size))] for loop in loops)
    return tuple(sum(parts) for parts in itertools.product(*starts)), length


@dataclass(frozen=True)
class Finishing:
    """The function that maps each block of a product on its way to memory."""

    closure: Closure
    errors: tuple[str, ...]
    instructions: int
    """For one vector of results."""
    nodes: tuple[Node, ...]


def finishing(epilogue: Epilogue, dtype: DType, target: Target) -> Finishing:
    loops = epilogue.batch, epilogue.rows, epilogue.columns
    function = tile_function(epilogue.store, dtype, *loops, target)
    return Finishing(*function, origins(epilogue.store.value))
