"""Packs weights for Winograd's methods. Like `panels.py`, it is all that a warm start imports."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nxrt.compiler.cpu.gemm.panels import Panels
from nxrt.compiler.weights import ROW_MAJOR, Arena
from nxrt.dtypes import Array
from nxrt.kernels.specs import gemm
from nxrt.kernels.specs.inner_product import InnerProduct
from nxrt.kernels.specs.winograd_line import WinogradLine

_LEAST_GAIN = 2.0**-40
"""Only a pixel of zeros may have no energy."""


@dataclass(frozen=True)
class Transformed:
    """Each filter's polynomial at every pair of points, in panels."""

    outputs: int
    width: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        line = gemm.Winograd.factors(self.outputs)
        square = np.kron(line, line).astype(np.float32)
        taps = Panels(self.width).pack(values.reshape(9, -1, values.shape[-1]), Arena())
        packed = arena.zeros((len(square), *taps.shape[1:]), taps.dtype)
        with np.errstate(all="ignore"):
            np.matmul(square, taps.reshape(9, -1), out=packed.reshape(len(square), -1))
        return packed


@dataclass(frozen=True)
class Taps:
    """The plain weights in panels, with the nine taps of each channel together."""

    width: int

    def pack(self, values: Array, arena: Arena) -> Array:
        by_channel = values.reshape(9, -1, values.shape[-1]).swapaxes(0, 1)
        return Panels(self.width).pack(by_channel.reshape(values.shape), arena)

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        by_channel = Panels(self.width).unpack(packed, shape).reshape(-1, 9, shape[-1])
        return by_channel.swapaxes(0, 1).reshape(shape)


@dataclass(frozen=True)
class ChannelGains:
    """How much the filters use each channel: the mean square of its weights, with 1 the most."""

    taps: int = 9
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        taps = values.reshape(self.taps, -1, values.shape[-1])
        # Scaling keeps the squares in range.
        taps = taps / max(taps.max(), -taps.min())
        squares = np.einsum("tcf,tcf->cf", taps, taps)
        totals = squares.sum(0)
        gains = (squares / np.where(totals > 0, totals, 1)).sum(1)
        return ROW_MAJOR.pack(np.maximum(gains / gains.max(), _LEAST_GAIN), arena)


def tap_groups(taps: int) -> int:
    return -(-(taps - 1) // WinogradLine.outputs)


@dataclass(frozen=True)
class TransformedLine:
    """The polynomial of each group of a filter's taps, at every point, in panels."""

    taps: int
    width: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        finite = [0, *(sign * x for x in WinogradLine.points for sign in (1, -1))]
        gaps = [math.prod(x - other for other in finite if other != x) for x in finite]
        line = np.vstack([np.vander(finite, 5, True) / np.c_[gaps], np.eye(5)[-1]])
        taps = Panels(self.width).pack(values, Arena())
        taps = taps.reshape(len(taps), self.taps, -1)
        packed = arena.zeros(
            (len(line), len(taps), tap_groups(self.taps), taps.shape[-1]), taps.dtype
        )
        for group in range(tap_groups(self.taps)):
            # A later group would share its first tap with the group before.
            skipped = int(group > 0)
            own = taps[:, 4 * group + skipped : 4 * group + 5]
            factors = line[:, skipped : skipped + own.shape[1]].astype(np.float32)
            np.matmul(factors, own, out=packed[:, :, group].swapaxes(0, 1))
        return packed


@dataclass(frozen=True)
class PairSums:
    """`InnerProduct.terms`, for blocks of `length` rows and panels of `width` columns."""

    length: int
    width: int
    unpack = None

    def pack(self, values: Array, arena: Arena) -> Array:
        depth, columns = values.shape[-2:]
        values, step = values.reshape(depth, columns), InnerProduct.chunk
        starts, padded = range(0, depth, self.length), -(-columns // self.width) * self.width
        terms = arena.zeros((1 + len(starts) * padded,), values.dtype)
        terms[0] = np.einsum("kn,kn->k", values, values).mean(dtype=float) / columns
        for sums, start in zip(terms[1:].reshape(-1, padded), starts, strict=True):
            block = values[start : start + self.length]
            for k, sign in ((0, 1), (4, -1)):
                sums[:columns] += sign * np.einsum("kn,kn->n", block[k::step], block[k + 1 :: step])
        return terms
