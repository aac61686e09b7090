"""Packs weights into panels. A warm start runs this, so it imports no more of the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt.compiler.arena import Arena
from nxrt.dtypes import Array, DType

_PIECE = 1 << 19
"""So many elements are converted at a time, which keeps NumPy's temporaries in cache."""


def _unrepeated(values: Array) -> Array:
    """A batch axis that only repeats is stored once."""
    return values[tuple(slice(1 if s == 0 else None) for s in values.strides[:-2])]


def _copy(out: Array, source: Array) -> None:
    """NumPy copies a short last axis many times faster as a single element."""
    if source.size and source.strides[-1] == source.itemsize:
        size = source.shape[-1] * source.itemsize
        element = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
        out, source = out.view(element), source.view(element)
    out[...] = source


@dataclass(frozen=True)
class Panels:
    """`[*batch, depth, n]` as `[*batch, n / width, depth / group, width, group]`, zero-padded."""

    width: int
    group: int = 1

    def pack(self, values: Array, arena: Arena) -> Array:
        values = _unrepeated(values)
        if extra := -values.shape[-2] % self.group:
            values = np.pad(values, [*[(0, 0)] * (values.ndim - 2), (0, extra), (0, 0)])
        packed = self.zeros(values.shape, values.dtype, arena)
        self.fill(packed, values)
        return packed

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any], arena: Arena) -> Array:
        *batch, depth, columns = shape
        panels = -(-columns // self.width)
        return arena.zeros((*batch, panels, depth // self.group, self.width, self.group), dtype)

    def fill(self, packed: Array, values: Array) -> None:
        *batch, depth, columns = values.shape
        (whole, rest), lines = divmod(columns, self.width), (depth // self.group, self.group)
        even = values[..., : whole * self.width].reshape(*batch, *lines, whole, self.width)
        panels, source = packed[..., :whole, :, :, :], np.moveaxis(even, (-2, -3), (-4, -1))
        _copy(*((panels[..., 0], source[..., 0]) if self.group == 1 else (panels, source)))
        if rest:
            last = values[..., -rest:].reshape(*batch, *lines, rest)
            packed[..., whole, :, :rest, :] = last.swapaxes(-1, -2)

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        *batch, panels, lines, width, group = packed.shape
        values = np.moveaxis(packed, (-4, -1), (-2, -3))
        values = values.reshape(*batch, lines * group, panels * width)
        return np.broadcast_to(values[..., : shape[-2], : shape[-1]], shape)


@dataclass(frozen=True)
class HalfPanels:
    """`Panels` of a 16-bit type, for float32 values that are exact in it."""

    width: int
    dtype: DType

    def pack(self, values: Array, arena: Arena) -> Array:
        values, panels = _unrepeated(values), Panels(self.width)
        packed = panels.zeros(values.shape, self.dtype.storage, arena)
        step = max(_PIECE // (values.shape[-2] * self.width), 1)
        for first in range(0, packed.shape[-4], step):
            piece = values[..., first * self.width : (first + step) * self.width]
            bits = piece.view(np.uint32) >> 16 if self.dtype is DType.bfloat16 else piece
            panels.fill(packed[..., first : first + step, :, :, :], bits.astype(packed.dtype))
        return packed

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        halves = Panels(self.width).unpack(packed, shape)
        if self.dtype is DType.float16:
            return halves.astype(np.float32)
        return np.asarray(np.left_shift(halves, 16, dtype=np.uint32)).view(np.float32)


@dataclass(frozen=True)
class RoundedPanels:
    """float32 as panels of bfloat16 pairs."""

    width: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        bits = np.ascontiguousarray(values).view(np.uint32)
        nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        rounded = np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)
        return Panels(self.width, 2).pack(rounded, arena)


@dataclass(frozen=True)
class UnpackedZeros:
    """Zero points in panels, a byte each."""

    width: int
    bits: int
    blocks: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        fields = (values[..., None, :] >> shifts) & (2**self.bits - 1)
        lines = fields.reshape(*values.shape[:-2], -1, values.shape[-1])
        return Panels(self.width).pack(lines[..., : self.blocks, :], arena)
