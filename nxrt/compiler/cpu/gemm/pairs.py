"""Exact int8 products on x86 without VNNI, where `pmaddubsw` sums each pair in an int16.

That sum saturates only where two neighbouring weights together pass 128. The second of such a
pair moves to an extra line of weights, which the kernel adds afterwards.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.compiler.weights import Arena
from nxrt.dtypes import Array

_LINE = 4
_LARGEST_PAIR = 2**15 // 255


def _saturating(first: Array, second: Array) -> Array:
    return np.abs(first.astype(np.int16) + second) > _LARGEST_PAIR


def extra_share(weights: Array, lanes: int) -> float:
    """About how many extra lines each line needs, for weights of `[columns, ..., depth]`."""
    depth = weights.shape[-1]
    chance = _saturating(weights[..., : depth - 1 : 2], weights[..., 1::2]).sum() / weights.size
    return float(1 - (1 - 2 * chance) ** (lanes * _LINE // 2))


@dataclass(frozen=True)
class SafePairs:
    """One matrix of int8 as `Panels`, then a table of int64, then the extra lines.

    An extra line belongs to a strip of `lanes` columns. The table starts with a bound for each
    segment of each strip, and one more, which is its own length. Between two bounds it holds the
    place of each extra line in that segment.
    """

    width: int
    lanes: int
    segments: int

    def _strips(self, panels: Array) -> Array:
        """A view as `[panel, strip, line, bytes]`."""
        return panels.reshape(*panels.shape[-4:-2], -1, self.lanes * _LINE).swapaxes(1, 2)

    def pack(self, values: Array, arena: Arena) -> Array:
        panels = Panels(self.width, _LINE).pack(values, Arena())
        strips = self._strips(panels)
        moves = _saturating(strips[..., ::2], strips[..., 1::2])
        numbers = np.flatnonzero(moves.any(axis=-1))
        chosen = np.unravel_index(numbers, strips.shape[:-1])
        extra = strips[chosen]
        extra[:, ::2] = 0
        extra[:, 1::2] *= moves[chosen]
        strips[chosen] -= extra
        length = strips.shape[2] // self.segments
        bounds = np.searchsorted(numbers, np.arange(0, strips[..., 0].size + 1, length))
        table = np.concatenate([bounds + bounds.size, numbers % length * _LINE], dtype=np.int64)
        parts = panels.ravel(), table.view(np.int8), extra.ravel()
        return np.concatenate(parts, out=arena.zeros((sum(map(len, parts)),), panels.dtype))

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        if packed.dtype != np.int8:
            raise TypeError("only the weights themselves can be put back together")
        layout = -(-shape[-1] // self.width), -(-shape[-2] // _LINE), self.width, _LINE
        panels, rest = np.split(packed, [math.prod(layout)])
        panels, table = panels.reshape(layout).copy(), rest.view(np.int64)
        strips, bounds = self._strips(panels), table[: table[0]]
        starts = np.arange(0, strips[..., 0].size, strips.shape[2] // self.segments)
        numbers = np.repeat(starts, np.diff(bounds)) + table[bounds[0] : bounds[-1]] // _LINE
        extra = rest[table.itemsize * bounds[-1] :].reshape(-1, strips.shape[-1])
        strips[np.unravel_index(numbers, strips.shape[:-1])] += extra
        return Panels(self.width, _LINE).unpack(panels, shape)
