"""Makes `x - mean(x)` exactly 0 on a constant row, in every norm and however it is spelled.

A plain mean is off by a few units in its last place, and a norm divides that error by almost
nothing. So the data is shifted by a *pivot*, a sample of the row, before it is summed:

    pivot = whichever of the row's first and last element is nearer to 0, or 0 if their signs differ
    mean = pivot + sum(x - pivot) / n

With two samples, a single outlier never becomes the pivot, where it would cost precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from nxrt import primitives as p
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import before_views
from nxrt.shape import dim
from nxrt.shape.guards import assume


def _base(x: Tensor) -> Tensor:
    x = before_views(x)
    return _base(x.source) if isinstance(x, t.Map) and x.op == "convert" else x


def _subtracted_mean(x: Tensor) -> Tensor | None:
    """The mean, if `x` is a tensor minus a mean of its own elements."""
    if not (isinstance(x, t.Map) and x.op == "subtract" and x.dtype.is_float):
        return None
    mean = _base(x.inputs[1])
    if not (isinstance(mean, t.Map) and mean.op == "divide" and mean.dtype.is_float):
        return None
    total, count = mean.inputs
    if not (isinstance(total, t.Reduce) and total.op == "add" and isinstance(count, t.Fill)):
        return None
    length = dim.product(total.source.shape[axis] for axis in total.axes)
    is_mean = count.value == cast(t.Fill, p.full((), length, mean.dtype)).value
    is_own = is_mean and _base(total.source) is _base(x.source)
    return mean if is_own and assume(dim.less(0, length)) else None


def _with_pivot(mean: Tensor) -> Tensor:
    total, count = mean.inputs
    assert isinstance(total, t.Reduce)
    x, steps = total.source, [{axis: 1} for axis in range(total.rank)]
    ends = [size - 1 if axis in total.axes else 0 for axis, size in enumerate(x.shape)]
    first, last = p.view(x, total.shape, steps), p.view(x, total.shape, steps, ends)
    nearer = p.where(abs(first) < abs(last), first, last)
    pivot = p.where(p.equal(first < 0, last < 0) & (abs(nearer) < math.inf), nearer, 0)
    return pivot + p.reduce("add", x - pivot, total.axes) / count


def pivot_means(outputs: Sequence[Tensor]) -> list[Tensor]:
    means = {mean for x in walk(outputs) if (mean := _subtracted_mean(x)) is not None}
    return rewrite(outputs, _with_pivot, only=means) if means else list(outputs)
