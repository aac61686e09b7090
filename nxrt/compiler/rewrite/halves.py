"""Keeps float16 results in float32 between nodes, as ORT's CPU provider does.

A value is rounded to float16 only where something asks for that: a Cast, an output of the
partition or of a body, or a kernel that takes the bits. Inputs and weights stay half-sized.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import is_rearrangement
from nxrt.shape.dim import typical

_HALF, _SINGLE = DType.float16, DType.float32
_MOVES = t.View | t.Reshape | t.Buffered | t.Take | t.Assemble
_PRODUCTS = t.MatMul | t.Conv
_ROUNDING_OPS = {"Cast", "CastLike", "DequantizeLinear"}


def _rounds_on_purpose(x: Tensor) -> bool:
    node = x.origin
    return node is not None and (node.op_type in _ROUNDING_OPS or node.user_lowering is not None)


def _converted(x: Tensor) -> Tensor:
    """`x` in float32. The cast goes inside a broadcast, and a constant scalar stays a constant."""
    if isinstance(x, t.Fill):
        return dataclasses.replace(x, dtype=_SINGLE)
    if (number := p.known_scalar(x)) is not None:
        return p.broadcast_to(p.constant(np.float32(number)), x.shape)
    is_repeating = isinstance(x, t.View) and typical(x.size) >= typical(x.source.size)
    if is_repeating and not is_rearrangement(x):
        return dataclasses.replace(x, dtype=_SINGLE, inputs=(_converted(x.source),))
    return p.cast(x, _SINGLE)


class _Widener:
    def __init__(self) -> None:
        self._unrounded: dict[Tensor, Tensor] = {}
        """For each float16 result, the float32 value from before it was rounded."""
        self._operands: dict[Tensor, Tensor] = {}

    def _wide(self, x: Tensor, reader: Tensor) -> Tensor:
        if x.dtype is not _HALF:
            return x
        if x in self._unrounded:
            return self._unrounded[x]
        # A shared cast gets materialized. Products need that anyway; others fuse their own.
        if isinstance(reader, _PRODUCTS):
            return self._operands.setdefault(x, _converted(x))
        return _converted(x)

    def _in_single(self, x: Tensor) -> Tensor:
        inputs = tuple(self._wide(source, x) for source in x.inputs)
        return dataclasses.replace(x, dtype=_SINGLE if x.dtype is _HALF else x.dtype, inputs=inputs)

    def __call__(self, x: Tensor) -> Tensor | None:
        is_half = x.dtype is _HALF
        reads_unrounded = any(source in self._unrounded for source in x.inputs)
        if isinstance(x, _MOVES):
            if reads_unrounded:
                self._unrounded[x] = self._in_single(x)
            return None
        operation = x.op if isinstance(x, t.Map) else None
        if not isinstance(x, t.Map | t.Reduce | _PRODUCTS) or operation == "reinterpret":
            return None
        if not is_half:
            if reads_unrounded and operation == "convert" and x.dtype is _SINGLE:
                return self._unrounded[x.source]
            return self._in_single(x) if reads_unrounded else None
        if operation == "convert":
            if x.source.dtype is _SINGLE and not _rounds_on_purpose(x):
                self._unrounded[x] = x.source
            return None
        if _rounds_on_purpose(x) and not reads_unrounded:
            return None
        wide = self._in_single(x)
        self._unrounded[rounded := p.cast(wide, _HALF)] = wide
        return rounded


def widen_halves(outputs: Sequence[Tensor]) -> list[Tensor]:
    return rewrite(outputs, _Widener())
