"""Rewrites products, convolutions, pooling and recurrences into the CPU's forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

from nxrt import primitives as p
from nxrt.compiler.cpu.calls import pack_recurrence
from nxrt.compiler.cpu.dead_taps import without_dead_taps
from nxrt.compiler.cpu.gemm.blockwise import expand_blockwise
from nxrt.compiler.cpu.gemm.experts import expand_experts
from nxrt.compiler.cpu.gemm.formats import Axes, Format, Formats, is_constant
from nxrt.compiler.cpu.gemm.int16 import int16_speedup
from nxrt.compiler.cpu.gemm.summed_rows import as_summed_rows
from nxrt.compiler.cpu.gemm.winograd import choose_outputs, expand_winograd
from nxrt.compiler.cpu.gemm.winograd_line import expand_winograd_line
from nxrt.compiler.cpu.one_hot import as_lookup
from nxrt.compiler.rewrite.gelu import as_gelu
from nxrt.compiler.rewrite.hard_swish import without_division
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.compiler.rewrite.windows import im2col, windowed
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.blocks import BlockMatMul
from nxrt.primitives.calls import ExpertProduct, Recurrence
from nxrt.primitives.tensor import Tensor
from nxrt.primitives.views import buffered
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
    if (summed := as_summed_rows(x, form)) is not None:
        return summed
    operands = buffered(form.a, dense_axes=1), buffered(form.b, whole_axes=2)
    return form.restore(t.MatMul(form.sums, x.shape, operands, x.batch_rank, 1), -1, x.dtype)


def _convolution(x: t.Conv, form: Format) -> Tensor:
    patches, weights = im2col(x, form.a, form.b, form.padding)
    (groups, _, filters), rank = weights.shape, len(x.windows)
    space = patches.shape[: rank + 1]
    operands = p.move_axis(patches, -2, 0), buffered(weights, whole_axes=2)
    y: Tensor = t.MatMul(form.sums, (groups, *space, filters), operands, 1, rank + 1)
    y = p.reshape(p.move_axis(y, 0, -2), (*space, groups * filters))
    return p.move_axis(form.restore(y, -1, x.dtype), -1, 1)


def _depthwise(x: t.Conv) -> Tensor:
    """A depthwise convolution, as a reduction that slides over its input."""
    image, weights = x.inputs
    rank, filters = len(x.windows), cast(int, weights.shape[0]) // x.groups
    # Channels go last in the weights, whatever the layout of the image.
    weights = p.reshape(p.cast(weights, x.dtype.compute), (x.groups, filters, *weights.shape[2:]))
    weights = buffered(p.transpose(weights, (*range(2, rank + 2), 1, 0)), dense_axes=rank + 2)
    weights = p.transpose(weights, (rank + 1, rank, *range(rank)))
    weights = p.unsqueeze(weights, range(2, rank + 2))
    patches = p.unsqueeze(p.sliding_windows(image, 2, x.windows), [2])
    shape = (*patches.shape[:2], filters, *patches.shape[3:])
    patches, weights = p.broadcast_to(patches, shape), p.broadcast_to(weights, shape)
    axes = [axis for axis in range(rank + 3, len(shape)) if shape[axis] != 1]
    y = windowed("add", patches, axes, weights)
    if y is None:
        y = p.reduce("add", p.cast(patches, weights.dtype) * weights, axes)
    return p.cast(p.reshape(y, x.shape), x.dtype)


def _pooling(x: t.Reduce) -> Tensor | None:
    patches = x.source
    if isinstance(patches, t.Map) and patches.op == "convert" and not patches.detail:
        patches = patches.source if patches.source.dtype.compute is x.dtype else patches
    y = windowed(x.op, patches, x.axes)
    return None if y is None else p.cast(y, x.dtype)


class _Expander:
    def __init__(self, target: Target) -> None:
        self._target, self._formats = target, Formats(target)
        self._packed = functools.cache(pack_recurrence)

    def __call__(self, x: Tensor) -> Tensor | None:
        if isinstance(x, t.Conv):
            return self._convolution(without_dead_taps(x))
        if isinstance(x, t.Map):
            gelu = as_gelu(x)
            return without_division(x) if gelu is None else gelu
        if isinstance(x, t.Reduce):
            return _pooling(x)
        if isinstance(x, t.Result) and isinstance(layer := x.call.operation, Recurrence):
            return self._packed(x.call, layer)[x.position]
        if isinstance(x, t.Result) and isinstance(layer := x.call.operation, ExpertProduct):
            return expand_experts(x.call, layer, self._target)
        if not isinstance(x, t.MatMul):
            return None
        if (lookup := as_lookup(x)) is not None:
            return lookup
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
            return _depthwise(x)
        form = self._formats.choose(image, weights, Axes(1, 1, 0, grouped=x.groups > 1))
        # Without a dot product of bytes, Winograd's method in floats can beat them.
        is_slow = form.sums.is_float or self._target.sums_byte_pairs
        if x.dtype is DType.float32 and is_slow and is_constant(weights):
            speed: float = depth_group(form.a.dtype) if form.sums.is_float else _PAIRS_SPEED
            if form.a.dtype is DType.float32:
                filters, channels = cast(tuple[int, ...], weights.shape[:2])
                speed = int16_speedup(self._target, filters, 3, 3 * channels)
            outputs = choose_outputs(x, self._target, speed)
            if outputs is not None:
                return expand_winograd(x, outputs)
            if (along_line := expand_winograd_line(x, self._target, speed)) is not None:
                return along_line
        return _convolution(x, form)


def expand_products(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    return rewrite(outputs, _Expander(target))
