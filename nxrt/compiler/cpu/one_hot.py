"""Replaces a product of one-hot rows and constant weights with a lookup of the weights' rows."""

from __future__ import annotations

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.formats import is_constant
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import unrepeated


def _is_number(x: Tensor, number: int) -> bool:
    single = unrepeated(x)
    if single.size != 1 or single.dtype.is_raw_bits or not is_constant(single):
        return p.known_scalar(x) == number
    return bool(p.value_of(single).item() == number)


def _comparison(x: Tensor) -> t.Map | None:
    """The `equal` for which `x` is 1 where it holds, and 0 elsewhere."""
    while True:
        if isinstance(x, t.Reshape) and x.shape[-1:] == x.source.shape[-1:]:
            x = x.source
        elif not isinstance(x, t.Map):
            return None
        elif x.op == "equal":
            return x
        elif x.op == "convert" or (x.op == "where" and all(map(_is_number, x.inputs[1:], (1, 0)))):
            x = x.source
        else:
            return None


def _first_class(classes: Tensor) -> int | None:
    """The first element, if every row of `classes` is the same run of consecutive integers."""
    row = unrepeated(classes)
    is_integer = row.dtype.kind in ("int", "uint") and row.dtype is not DType.uint64
    if not is_integer or row.size != classes.shape[-1] or not is_constant(row):
        return None
    values = p.value_of(row).ravel().astype(np.int64)
    return int(values[0]) if values.size > 1 and (np.diff(values) == 1).all() else None


def as_lookup(x: t.MatMul) -> Tensor | None:
    """Only for finite weights: in the product, zero times any other is NaN."""
    one_hot, weights = x.inputs[:2]
    comparison = _comparison(one_hot) if type(x) is t.MatMul and weights.rank == 2 else None
    if comparison is None:
        return None
    for labels, classes in (comparison.inputs, comparison.inputs[::-1]):
        first = _first_class(classes) if unrepeated(labels).shape[-1] == 1 else None
        if first is None or not is_constant(weights):
            continue
        if not np.isfinite(p.value_of(weights)).all():
            return None
        label = p.cast(p.narrow(labels, -1, 0, 1), DType.int64)
        is_known = (label >= first) & (label <= first + (weights.shape[0] - 1))
        indices = p.where(is_known, label - first, 0), p.iota(x.shape[-1], 0, 1)
        rows = p.where(is_known, p.take(weights, indices), 0)
        return p.reshape(p.cast(rows, x.dtype), x.shape)
    return None
