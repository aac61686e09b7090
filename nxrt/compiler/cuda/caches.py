"""Describes the kernels that update a cache. Unless it grows, it starts as a copy of the past."""

from __future__ import annotations

from typing import Any, cast

from nxrt.compiler.fusion.indexing import Axis, combine, leaves
from nxrt.compiler.fusion.scalars import Literal
from nxrt.compiler.fusion.steps import CallStep, Store
from nxrt.compiler.launch import operands_of
from nxrt.geometry import Geometry
from nxrt.kernels.specs import cuda as specs
from nxrt.primitives import calls
from nxrt.shape import dim
from nxrt.shape.dim import product

_ROWS_IN_FLIGHT = 16


def updates_cache(operation: object) -> bool:
    """A scatter whose updates may meet must apply them in order, which a GPU does not."""
    if isinstance(operation, calls.Scatter):
        return operation.distinct and not operation.combine
    return isinstance(operation, calls.ExtendCache | calls.ExtendWindow)


def updates(step: CallStep, geometry: Geometry) -> list[specs.CudaSpec]:
    operation, operands = step.call.operation, operands_of(step)
    shared: dict[str, Any] = {"threads": geometry.threads, "dtype": operands[0].dtype}
    if isinstance(operation, calls.Scatter):
        out, rows, new = operands
        length, width = product(out.shape[: operation.axes]), product(out.shape[operation.axes :])
        shared |= {"length": length, "width": width, "count": product(rows.shape)}
        return [specs.ScatterRows(out=out, rows=rows, new=new, **shared)]
    present, past, new, starts, ends, *drops = operands
    used, grows, keeps_padding = (*operation, False, True) if drops else operation
    batch, heads, _, width = present.shape
    most = dim.floor_divide(geometry.resident, dim.maximum(batch * heads, 1))
    parts = dim.maximum(dim.minimum(dim.ceil_divide(used * width, geometry.threads), most), 1)
    shared |= dict(  # noqa: C408
        present=present, starts=starts, batch=batch, heads=heads, held=past.shape[2], width=width,
        parts=parts,
    )  # fmt: skip
    extend = specs.ExtendCache(
        grows=grows, keeps_padding=keeps_padding,
        past=past, new=new, ends=ends, tokens=new.shape[1], used=used, **shared,
    )  # fmt: skip
    return [*(specs.EvictRows(each=_ROWS_IN_FLIGHT, drops=x, **shared) for x in drops), extend]


def spare_rows(step: CallStep) -> Store:
    """Zeros for the rows of an extended cache that lie beyond every sequence."""
    used, [present] = cast(calls.ExtendCache, step.call.operation).used, step.results
    [(dtype, (batch, heads, held, width))] = step.call.results
    matrix, place = Axis(batch * heads), Axis((held - used) * width)
    terms = [(matrix.index(), held * width), (place.index(), 1)]
    position = combine(terms, present.offset + used * width)
    return Store(Literal(dtype, (), "0"), tuple(leaves([matrix, place])), present.buffer, position)
