"""Rewrites products and convolutions into the forms that the GPU's kernels take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.compiler.cuda.calls import STAND_INS
from nxrt.compiler.rewrite.rules import rewrite, with_inputs
from nxrt.compiler.rewrite.windows import im2col
from nxrt.compiler.weights import Weights
from nxrt.dtypes import Array, DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered

_FUSIBLE = t.Constant, t.Fill, t.Iota, t.View, t.Reshape, t.Map, t.Take, t.Buffered


def _is_quantized(x: Tensor) -> bool:
    """Whether `x` is an elementwise function of constants that are much smaller than it."""
    parts = walk([x], stop=lambda part: not isinstance(part, _FUSIBLE))
    if not parts or not all(isinstance(s, _FUSIBLE) for part in parts for s in part.inputs):
        return False
    if any(isinstance(x, t.Buffered) and not isinstance(x.source, t.Constant) for x in parts):
        return False
    stored = sum(part.typical_bytes for part in parts if isinstance(part, t.Constant))
    computed = max((part.typical_bytes for part in parts if isinstance(part, t.Map)), default=0)
    return 0 < 3 * stored <= 2 * min(computed, x.typical_bytes)


def _unwidened(x: Tensor) -> Tensor:
    """A kernel widens narrow floats as it loads them, so an operand needs no copy in float32."""
    if isinstance(x, t.View | t.Reshape | t.Buffered):
        source = _unwidened(x.source)
        if source is not x.source:
            return dataclasses.replace(x, dtype=source.dtype, inputs=(source,))
    is_cast = isinstance(x, t.Map) and x.op == "convert" and x.dtype is DType.float32
    return x.source if is_cast and x.source.dtype.is_narrow_float else x


class _Expander:
    def __init__(self, weights: Weights, quantized: dict[int, Array]) -> None:
        self._weights = weights
        self._disguised: dict[str, Tensor] = {}
        self._quantized = quantized

    def __call__(self, x: Tensor) -> Tensor | None:
        if isinstance(x, t.MatMul):
            a, b = x.inputs
            operands = buffered(_unwidened(a)), self._right_operand(b)
            return t.MatMul(x.dtype, x.shape, operands, x.batch_rank, x.depth_rank)
        if isinstance(x, t.Attention):
            return with_inputs(x, [*map(_unwidened, x.inputs[:3]), x.inputs[3]])
        if isinstance(x, t.Result) and type(x.call.operation) in STAND_INS:
            return STAND_INS[type(x.call.operation)](x.call)[x.position]
        return _convolution(x) if isinstance(x, t.Conv) else None

    def _right_operand(self, x: Tensor) -> Tensor:
        """Quantized weights stay packed in memory, and are unpacked as a tile is loaded."""
        return rewrite([x], self._disguise)[0] if _is_quantized(x) else buffered(_unwidened(x))

    def _disguise(self, x: Tensor) -> Tensor | None:
        """Turns a constant into an input, so that constant folding does not dequantize it."""
        if not isinstance(x, t.Constant):
            return None
        if x.key not in self._disguised:
            position = -1 - len(self._quantized)
            self._quantized[position] = self._weights.packed(x, x.key)
            self._disguised[x.key] = t.Input(x.dtype, x.shape, (), position)
        return self._disguised[x.key]


def _convolution(x: t.Conv) -> Tensor:
    """Implicit GEMM: a product with the patches of a channels-last image, never stored."""
    patches, weights = im2col(x, x.source, x.inputs[1])
    (groups, _, filters), rank = weights.shape, len(x.windows)
    space, (channels, *window) = patches.shape[: rank + 1], x.inputs[1].shape[1:]
    if channels == 1 and x.groups > 1:
        taps = p.reshape(p.move_axis(weights, 1, 0), (*window, groups, filters))
        y = p.reduce("add", patches * buffered(taps), range(rank + 1, 2 * rank + 1))
    else:
        operands = p.move_axis(patches, -2, 0), buffered(weights)
        y = p.move_axis(t.MatMul(x.dtype, (groups, *space, filters), operands, 1, rank + 1), 0, -2)
    return p.move_axis(p.reshape(y, (*space, groups * filters)), -1, 1)


def expand_products(
    outputs: Sequence[Tensor], weights: Weights, quantized: dict[int, Array]
) -> list[Tensor]:
    """`quantized` gains the constants that kernels read as inputs, by their negative positions."""
    return rewrite(outputs, _Expander(weights, quantized))
