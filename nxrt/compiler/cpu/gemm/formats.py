"""Chooses the types in which a product multiplies: 8-bit integers, 16-bit types, or its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.pairs import extra_share
from nxrt.compiler.rewrite.quantized import Quantized, along_one_axis, as_quantized, uniform
from nxrt.compiler.weights import constant_keys
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered, unrepeated
from nxrt.target import Target, depth_group

_MAX_CONSTANT_STEPS = 128
_MAX_EXTRA_LINES = 0.6
_WIDENED_HALF = "convert", DType.float32, DType.float16


def is_constant(x: Tensor) -> bool:
    """Whether `x` will be packed ahead of any run. It looks only so far back."""
    visits = itertools.count()
    return x in constant_keys(walk([x], stop=lambda _: next(visits) > _MAX_CONSTANT_STEPS))


@dataclass(frozen=True)
class Format:
    """Operands for a kernel, and what turns their sums back into the product."""

    a: Tensor
    b: Tensor
    sums: DType
    padding: Tensor | float = 0
    """What stands for zero in `a`."""
    offset: Tensor | None = None
    scale: Tensor | None = None
    """The product is `(sums - offset) * scale`, with one of each for every column."""

    def restore(self, sums: Tensor, column_axis: int, dtype: DType) -> Tensor:
        if self.offset is not None:
            sums -= p.along(self.offset, column_axis, sums.rank)
        y = p.cast(sums, dtype)
        return y if self.scale is None else y * p.along(self.scale, column_axis, y.rank)


@dataclass(frozen=True)
class Axes:
    """Where the operands of a product have their innermost depth, and `b` its columns."""

    a_depth: int
    b_depth: int
    b_columns: int
    grouped: bool = False


def _padded(x: Tensor, axis: int, group: int) -> Tensor:
    extra = -cast(int, x.shape[axis]) % group
    return p.pad(x, [(0, extra if d == axis else 0) for d in range(x.rank)])


def _centred(x: Quantized, dtype: DType) -> Tensor:
    codes = p.cast(x.codes, dtype)
    # Cast before it is broadcast: a large tensor that is made from a small one is never folded.
    return codes if x.zero is None else codes - p.cast(unrepeated(x.zero), dtype)


def _smallest_weights(b: Quantized) -> Tensor:
    """`codes - zero`, in bytes if they all fit."""
    if b.codes.dtype is DType.int8 and (b.zero is None or not p.value_of(b.zero).any()):
        return b.codes
    wide = _centred(b, DType.int16)
    values = p.value_of(wide)
    return p.cast(wide, DType.int8) if np.array_equal(values, values.astype(np.int8)) else wide


class Formats:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._converted: dict[Hashable, Tensor] = {}

    def shared(self, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """Sibling products convert their common input once."""
        if key not in self._converted:
            self._converted[key] = build()
        return self._converted[key]

    def _cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.shared((x, dtype), lambda: p.cast(x, dtype))

    def plain(self, a: Tensor, b: Tensor) -> Format:
        dtype = a.dtype.compute
        if dtype.itemsize < 4:
            dtype = DType.int32
        return Format(self._cast(a, dtype), self._cast(b, dtype), dtype)

    def choose(self, a: Tensor, b: Tensor, axes: Axes) -> Format:
        found = None
        if is_constant(b) and b.size != 0:
            found = self._integer(a, b, axes) or self._half(a, b)
        if found is None:
            return self.plain(a, b)
        if found.b.shape[axes.b_depth] % (group := depth_group(found.a.dtype)):
            if axes.grouped:
                return self.plain(a, b)
            left = _padded(found.a, axes.a_depth, group)
            found = replace(found, a=left, b=_padded(found.b, axes.b_depth, group))
        # Only packing lays out narrow types for the kernel, and only a constant is packed.
        return found if is_constant(buffered(found.b)) else self.plain(a, b)

    def _half(self, a: Tensor, b: Tensor) -> Format | None:
        if isinstance(b, t.Map) and (b.op, b.dtype, b.source.dtype) == _WIDENED_HALF:
            return Format(a, b.source, DType.float32)
        rounds = a.dtype is DType.float32 and self._target.precision == "bf16"
        if DType.bfloat16 in self._target.dot_types and (rounds or a.dtype is DType.bfloat16):
            return Format(self._cast(a, DType.bfloat16), b, DType.float32)
        if a.dtype in (DType.float16, DType.bfloat16):
            return Format(self._cast(a, DType.float32), b, DType.float32)
        return None

    def _byte_type(self, weights: Tensor, axes: Axes) -> DType | None:
        """The bytes that multiply these weights exactly, and faster than int16 does."""
        if weights.dtype is not DType.int8:
            return None
        if not self._target.sums_byte_pairs:
            return next((x for x in self._target.dot_types if x.itemsize == 1), None)
        values = np.moveaxis(p.value_of(weights), axes.b_depth, -1)
        share = extra_share(values, self._target.lanes(DType.int32))
        return DType.uint8 if not axes.grouped and share < _MAX_EXTRA_LINES else None

    def _integer(self, left: Tensor, right: Tensor, axes: Axes) -> Format | None:
        a, b = as_quantized(left), as_quantized(right)
        if a is None or b is None or left.dtype.itemsize < 4:
            return None
        scales = []
        if a.scale is not None:
            scales.append(uniform(a.scale))
        if b.scale is not None:
            scales.append(along_one_axis(b.scale, axes.b_columns))
        known = [scale for scale in scales if scale is not None]
        # Integer products wrap, as ONNX allows, but the sums of a float product must not.
        depth = cast(int, right.size) // cast(int, right.shape[axes.b_columns])
        if len(known) < len(scales) or (left.dtype.is_float and depth * 255 * 255 >= 2**31):
            return None
        scale = known[0] * known[1] if len(known) == 2 else next(iter(known), None)
        weights = _smallest_weights(b)

        zero = p.full((), 0, a.codes.dtype) if a.zero is None else uniform(a.zero)
        byte = self._byte_type(weights, axes)
        if zero is None or byte is None:
            unspread = a.zero.source if isinstance(a.zero, t.View) and zero is not None else a.zero
            words = self.shared((a.codes, unspread), lambda: _centred(a, DType.int16))
            return Format(words, weights, DType.int32, scale=scale)
        codes = a.codes
        if codes.dtype is not byte:
            codes, zero = self.shared(codes, lambda: _flipped(a.codes, byte)), _flipped(zero, byte)
        depth_axes = [axis for axis in range(weights.rank) if axis != axes.b_columns]
        totals = p.reduce("add", p.cast(weights, DType.int32), depth_axes, keep=False)
        return Format(codes, weights, DType.int32, zero, p.cast(zero, DType.int32) * totals, scale)


def _flipped(codes: Tensor, dtype: DType) -> Tensor:
    """The same steps, counted in the byte type of the other sign."""
    return p.cast(p.cast(codes, DType.uint8) ^ 0x80, dtype)
