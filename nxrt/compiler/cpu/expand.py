"""Rewrites products, convolutions and recurrences into forms that the CPU's kernels take."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

from nxrt import primitives as p
from nxrt.compiler.cpu.calls import pack_recurrence
from nxrt.compiler.cpu.depthwise import depthwise, pooling
from nxrt.compiler.cpu.gemm.blockwise import expand_blockwise
from nxrt.compiler.cpu.gemm.formats import Axes, Format, Formats, is_constant
from nxrt.compiler.cpu.gemm.winograd import choose_outputs, expand_winograd
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.blocks import BlockMatMul
from nxrt.primitives.calls import Recurrence
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
from nxrt.shape.dim import product
from nxrt.target import Target, depth_group

_NARROW_COLUMNS = 3
"""With no more columns than this, a tile would be nearly empty: sum along the rows instead."""
_PAIRS_SPEED = 2
"""How many times faster than float32 bytes multiply, on a CPU that sums them in pairs."""


def _narrow_matmul(x: t.MatMul) -> Tensor:
    a, b = (p.cast(source, x.dtype.compute) for source in x.inputs)
    b = buffered(p.move_axis(b, -1, -2), dense_axes=1)
    b = p.unsqueeze(b, range(x.batch_rank, x.rank - 1))
    return p.cast(p.reduce("add", p.unsqueeze(a, [-2]) * b, [-1], keep=False), x.dtype)


def _matmul(x: t.MatMul, form: Format) -> Tensor:
    operands = buffered(form.a, dense_axes=1), buffered(form.b, whole_axes=2)
    return form.restore(t.MatMul(form.sums, x.shape, operands, x.batch_rank, 1), -1, x.dtype)


def _convolution(x: t.Conv, form: Format) -> Tensor:
    """With channels last and the padding in place, each patch is a few runs of memory."""
    image, weights = (p.move_axis(operand, 1, -1) for operand in (form.a, form.b))
    patches = p.sliding_windows(image, 1, x.windows, form.padding, dense=True)
    groups, rank = x.groups, len(x.windows)
    filters, *window, channels = weights.shape
    filters = cast(int, filters) // groups
    space = patches.shape[: rank + 1]
    patches = p.reshape(patches, (*patches.shape[:-1], groups, channels))
    weights = p.move_axis(p.reshape(weights, (groups, filters, product(window) * channels)), 1, 2)
    operands = p.move_axis(patches, -2, 0), buffered(weights, whole_axes=2)
    y: Tensor = t.MatMul(form.sums, (groups, *space, filters), operands, 1, rank + 1)
    y = p.reshape(p.move_axis(y, 0, -2), (*space, groups * filters))
    return p.move_axis(form.restore(y, -1, x.dtype), -1, 1)


class _Expander:
    def __init__(self, target: Target) -> None:
        self._target, self._formats = target, Formats(target)
        self._packed = functools.cache(pack_recurrence)

    def __call__(self, x: Tensor) -> Tensor | None:
        if isinstance(x, t.Conv):
            return self._convolution(x)
        if isinstance(x, t.Reduce):
            return pooling(x)
        if isinstance(x, t.Result) and isinstance(layer := x.call.operation, Recurrence):
            return self._packed(x.call, layer)[x.position]
        if not isinstance(x, t.MatMul):
            return None
        if isinstance(x, BlockMatMul):
            packed = expand_blockwise(x, self._target, self._formats)
            if packed is not None:
                return packed
        if isinstance(columns := x.shape[-1], int) and columns <= _NARROW_COLUMNS:
            return _narrow_matmul(x)
        a, b = x.inputs
        if x.batch_rank:
            return _matmul(x, self._formats.plain(a, b))
        return _matmul(x, self._formats.choose(a, b, Axes(a.rank - 1, 0, 1)))

    def _convolution(self, x: t.Conv) -> Tensor:
        image, weights = x.inputs
        if weights.shape[1] == 1 and x.groups > 1:
            return depthwise(x)
        form = self._formats.choose(image, weights, Axes(1, 1, 0, grouped=x.groups > 1))
        # Without a dot product of bytes, Winograd's method in floats can beat them.
        is_slow = form.sums.is_float or self._target.sums_byte_pairs
        if x.dtype is DType.float32 and is_slow and is_constant(weights):
            speed = depth_group(form.a.dtype) if form.sums.is_float else _PAIRS_SPEED
            outputs = choose_outputs(x, self._target, speed)
            if outputs is not None:
                return expand_winograd(x, outputs)
        return _convolution(x, form)


def expand_products(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    return rewrite(outputs, _Expander(target))
