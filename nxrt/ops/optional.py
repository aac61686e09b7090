"""The ops on optional values, where the value is a plain tensor or is left out."""

from __future__ import annotations

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.ops.registry import op
from nxrt.primitives import Tensor


@op()
def OptionalHasElement(x: Tensor | None = None) -> Tensor:
    return p.full((), x is not None, DType.bool_)


@op()
def OptionalGetElement(x: Tensor) -> Tensor:
    return x
