"""Splits a long reduction that has too few results to keep a GPU busy."""

from __future__ import annotations

from nxrt.compiler.fusion.indexing import Axis, combine, count, row_major
from nxrt.compiler.fusion.scalars import Apply, Fold, Load, Rebuild, Scalar, like, replaced
from nxrt.compiler.fusion.steps import Store
from nxrt.compiler.fusion.storage import Buffer
from nxrt.geometry import Geometry
from nxrt.shape import dim

_BLOCKS_PER_PROCESSOR = 8
_FEWEST_PARTS = 4


def in_stages(whole: Store, geometry: Geometry) -> list[Store]:
    """Two stores for each such reduction, its partial results and their total, then `whole`."""
    stores: list[Store] = []

    def stored(value: Scalar, written: list[Axis], read: list[Axis]) -> Scalar:
        buffer = Buffer(value.dtype, count(written), reason="blocks share out one long reduction")
        stores.append(Store(value, tuple(written), buffer, row_major(written)))
        return like(value, Load(buffer.dtype, (), row_major(read), buffer))

    def rule(node: Scalar, rebuild: Rebuild) -> Scalar | None:
        if not isinstance(node, Fold) or not node.axes <= set(whole.axes):
            return None
        axes, terms = [axis for axis in whole.axes if axis in node.axes], count(node.over)
        results, worthy = count(axes), terms // (geometry.threads * geometry.warp)
        if not (isinstance(results, int) and 0 < results <= geometry.processors):
            return None
        if dim.bounds(worthy)[1] < _FEWEST_PARTS:
            return None
        parts = dim.clamp(worthy, 1, _BLOCKS_PER_PROCESSOR * geometry.processors // results)
        written, read, width = Axis(parts), Axis(parts), dim.ceil_divide(terms, parts)
        portion = combine([(written.index(), width)]), width
        dtype, term = node.dtype.compute, rebuild(node.operands[0])
        part = like(node, Fold(dtype, (term,), node.op, node.over, portion=portion))
        partial = stored(part, [*axes, written], [*axes, read])
        total = stored(like(node, Fold(dtype, (partial,), node.op, (read,))), axes, axes)
        return total if dtype is node.dtype else like(node, Apply(node.dtype, (total,), "convert"))

    value = replaced(whole.value, rule)
    return [*stores, Store(value, whole.axes, whole.buffer, whole.position)]
