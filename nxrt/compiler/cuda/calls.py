"""The operations of `primitives/calls.py` that a GPU computes with primitives."""

from __future__ import annotations

from collections.abc import Callable

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.primitives import calls
from nxrt.primitives.tensor import Call, Tensor


def _count(call: Call) -> list[Tensor]:
    """A running sum has no parallel form, so each element is rounded once."""
    [(dtype, (length,))], terms = call.results, p.cast(call.source.source, DType.float64)
    first, step = (p.narrow(terms, 0, i, 1) for i in (0, 1))
    return [p.cast(p.cast(p.iota(length), DType.float64) * step + first, dtype)]


STAND_INS: dict[type, Callable[[Call], list[Tensor]]] = {
    calls.Count: _count,
}
"""Each gives the call's results."""
