"""Reads block-quantized weights in registers. Each lane holds one column's 32-bit word of codes."""

from __future__ import annotations

from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.kernels.dsl.memory import load, prefetch
from nxrt.kernels.dsl.values import Pointer, Span, Value, where
from nxrt.kernels.math.narrow import widen_float8e4m3fn, widened
from nxrt.kernels.specs.gemm import BlockCoded


@dataclass(frozen=True)
class Panel:
    """A few columns: a line of words for each step in depth, and of scales and zeros per block."""

    words: Pointer
    scales: Pointer
    zeros: Pointer


@dataclass(frozen=True)
class Coding:
    spec: BlockCoded
    lanes: int

    @property
    def per_word(self) -> int:
        return 32 // self.spec.bits

    @property
    def width(self) -> int:
        return self.lanes * self.spec.vectors

    def _line(self, table: Pointer, line: Value) -> list[Value]:
        start = table + line * self.width
        return [load(start + self.lanes * j, Span(self.lanes)) for j in range(self.spec.vectors)]

    def _block(self, word: Value) -> Value:
        return (word.to(DType.uint64) // self.spec.block_words).to(DType.int64)

    def _floats(self, table: Pointer, dtype: DType, word: Value) -> list[Value]:
        return [widened(x, dtype).to(DType.float32) for x in self._line(table, self._block(word))]

    def fetch_scales(self, panel: Panel, word: Value) -> None:
        prefetch(panel.scales + self._block(word) * self.width)

    def words(self, panel: Panel, word: Value) -> list[Value]:
        return self._line(panel.words.reinterpreted(DType.uint32), word)

    def scales(self, panel: Panel, word: Value) -> list[Value]:
        return self._floats(panel.scales, self.spec.scale_type, word)

    def zeros(self, panel: Panel, word: Value) -> list[Value]:
        if self.spec.has_zeros:
            return self._floats(panel.zeros, self.spec.zero_type, word)
        middle = word.constant(2 ** (self.spec.bits - 1), DType.float32)
        return [middle.spread(self.lanes)] * self.spec.vectors

    def steps(self, words: Value, position: int, zero: Value) -> Value:
        """One weight from each word, before its scale."""
        field = (words >> self.spec.bits * position) & (2**self.spec.bits - 1)
        if self.spec.code == "float8e4m3fn":
            return widen_float8e4m3fn(field.to(DType.uint8))
        if self.spec.code == "float4e2m1":
            size = field & 7
            # Codes 0 and 1 are 0 and 0.5; from 2 on they are a float's top bits.
            bits = where(size < 2, (0 - size) & (126 << 23), (size << 22) + (126 << 23))
            return (bits | (field >> 3) << 31).bits(DType.float32)
        return field.bits(DType.int32).to(DType.float32) - zero
