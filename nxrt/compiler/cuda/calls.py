"""The operations of `primitives/calls.py` that a GPU has, each rewritten as primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import cast

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.primitives import calls
from nxrt.primitives.tensor import Call, Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Dim


def _extend_cache(call: Call) -> list[Tensor]:
    """Each element reads only its own place in `past`, so a run may bind both to one buffer."""
    past, *_, new, starts, ends = call.inputs
    used, grows, keeps_padding = cast(calls.ExtendCache, call.operation)
    held, tokens = past.shape[2], new.shape[1]
    [(_, shape)] = call.results
    row = p.iota(shape[2], 2, 4)
    start, end = (p.along(bound, 0, 4) for bound in (starts, ends))

    def rows_of(x: Tensor, index: Tensor, count: Dim) -> Tensor:
        return p.take_along(x, {2: p.minimum(p.maximum(index, 0), dim.maximum(count - 1, 0))})

    old = rows_of(past, row, held) if grows else past
    added = rows_of(p.move_axis(new, 1, 2), row - start, tokens)
    is_kept = row < end
    if keeps_padding:
        is_kept = (row < start + tokens) & (is_kept | (p.apply("absolute", added) < math.inf))
    added = p.where(is_kept, added, 0)
    return [p.where((row < start) | (row >= used), old, added)]


def _count(call: Call) -> list[Tensor]:
    """A running sum has no parallel form, so each element is rounded once."""
    [(dtype, (length,))], terms = call.results, p.cast(call.source.source, DType.float64)
    first, step = (p.narrow(terms, 0, i, 1) for i in (0, 1))
    return [p.cast(p.cast(p.iota(length), DType.float64) * step + first, dtype)]


STAND_INS: dict[type, Callable[[Call], list[Tensor]]] = {
    calls.ExtendCache: _extend_cache,
    calls.Count: _count,
}
"""Each gives the call's results."""
