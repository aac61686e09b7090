"""The microkernel's multiply-accumulate instruction, for each pair of operand types."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import add, fold_halves, multiply_add
from nxrt.kernels.dsl.memory import load
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, call_llvm, llvm_type
from nxrt.kernels.math.narrow import widened
from nxrt.target import Target, depth_group

_PAIR_INSTRUCTIONS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_BYTE_INSTRUCTIONS = {
    16: "ssse3.pmadd.ub.sw.128",
    32: "avx2.pmadd.ub.sw",
    64: "avx512.pmaddubs.w.512",
}


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for this LLVM type."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 32)


def _as_lanes(words: Value, dtype: DType) -> Value:
    """The same bits, cut into lanes of another width."""
    count = (words.count or 1) * words.dtype.itemsize // dtype.itemsize
    lanes = words.builder.bitcast(words.llvm, llvm_type(dtype, count))
    return Value(words.builder, lanes, dtype, count)


def _instruction(name: str, like: Value, *operands: Value) -> Value:
    arguments = [operand.llvm for operand in operands]
    return like.holding(call_llvm(like.builder, name, [], like.llvm.type, arguments))


def _pinned(total: Value, register: str = "v") -> Value:
    """Hides where a sum came from. LLVM would regroup integer sums until they spill."""
    signature = ir.FunctionType(total.llvm.type, [total.llvm.type])
    pinned = total.builder.asm(signature, "", f"={register},0", [total.llvm], side_effect=True)
    return total.holding(pinned)


def _byte_pairs(unsigned: Value, signed: Value, target: Target) -> Value:
    """The sum of each two products of bytes, as an int16 that saturates."""
    operands = (_as_lanes(x, DType.int8) for x in (unsigned, signed))
    name = _BYTE_INSTRUCTIONS[target.vector_bytes]
    return _instruction(f"x86.{name}", _as_lanes(signed, DType.int16), *operands)


def _word_pairs(a: Value, b: Value, target: Target) -> Value:
    """The sum of each two products of int16s, as an int32."""
    operands = (_as_lanes(x, DType.int16) for x in (a, b))
    name = _PAIR_INSTRUCTIONS[target.vector_bytes]
    return _instruction(f"x86.{name}", _as_lanes(a, DType.int32), *operands)


def _sum_pairs(halves: Value, target: Target) -> Value:
    return _word_pairs(halves, halves.constant(1), target)


def scale_behind(codes: Pointer, count: Value) -> Pointer:
    """With `precision=i16`, float32 scales follow each block of a row's or a panel's codes."""
    return (codes + count).reinterpreted(DType.float32)


@dataclass(frozen=True)
class Dot:
    """Multiplies `a` by a panel of `b`. Narrow types go `group` at a time, in 32-bit words."""

    target: Target
    a: DType
    b: DType

    @property
    def group(self) -> int:
        return depth_group(self.a)

    def factor(self, place: Pointer) -> Value:
        return load(place if self.group == 1 else place.reinterpreted(DType.int32))

    def columns(self, place: Pointer, lanes: int) -> Value:
        values = load(place, Span(lanes * self.group))
        if self.group == 1:
            return widened(values, self.b)
        return _as_lanes(values.to(self.a) if self.a is DType.int16 else values, DType.int32)

    def accumulate_row(
        self, tile: list[Variable], row: int, factor: Value, columns: list[Value]
    ) -> None:
        """Adds `factor` times each vector of a panel's line to one row of a tile."""
        places, target = range(row * len(columns), (row + 1) * len(columns)), self.target
        is_avx2 = target.vector_bytes == 32 and "avx2" in target.features and not target.has_vnni
        if self.a is not DType.int16 or not is_avx2:
            for i, column in zip(places, columns, strict=True):
                tile[i].value = self.accumulate(tile[i].value, factor, column)
            return
        # The products first and then the adds: on Zen 3 that is 10% faster than taking turns.
        # The tile then needs all 16 registers, and LLVM spills unless each sum is given its own.
        terms = [_pinned(_word_pairs(factor.spread(x.count), x, target)) for x in columns]
        for i, term in zip(places, terms, strict=True):
            tile[i].value = _pinned(tile[i].value + term, f"{{ymm{i}}}" if len(tile) > 8 else "v")

    def accumulate(self, total: Value, factor: Value, columns: Value) -> Value:
        if self.group == 1:
            return multiply_add(factor, columns, total)
        factor, features = factor.spread(columns.count), self.target.features
        bits = 8 * self.target.vector_bytes
        if self.a is DType.bfloat16 and "avx512bf16" in features:
            operands = (x.holding(x.builder.bitcast(x.llvm, _BFLOATS)) for x in (factor, columns))
            return _instruction("x86.avx512bf16.dpbf16ps.512", total, total, *operands)
        if self.a is DType.uint8 and self.target.has_vnni:
            operands = (_as_lanes(x, DType.int8) for x in (factor, columns))
            return _instruction(f"x86.avx512.vpdpbusd.{bits}", total, total, *operands)
        if self.a is DType.uint8 and self.target.sums_byte_pairs:
            pairs = _byte_pairs(factor, columns, self.target)
            return _pinned(total + _sum_pairs(pairs, self.target))
        if self.a is DType.int8 and "dotprod" in features:
            operands = (_as_lanes(x, DType.int8) for x in (factor, columns))
            return _instruction("aarch64.neon.sdot.v4i32.v16i8", total, total, *operands)
        if self.a is DType.int16 and self.target.has_vnni:
            operands = (_as_lanes(x, DType.int16) for x in (factor, columns))
            return _instruction(f"x86.avx512.vpdpwssd.{bits}", total, total, *operands)
        if self.a is DType.int16 and "sse3" in features:
            return _pinned(total + _word_pairs(factor, columns, self.target))
        b = DType.int16 if self.a is DType.int16 else self.b
        for position in range(self.group):
            total += _part(factor, self.a, position) * _part(columns, b, position)
        return total


@dataclass(frozen=True)
class SmallCodeDot:
    """Unsigned codes times int8, four to a lane. Without a dot product, x86 sums in int16."""

    target: Target

    @property
    def _in_halves(self) -> bool:
        return not self.target.dot_types

    def sum_of(self, factors: Value, code: int) -> Value:
        """The 32 bits that a lane holds after it has summed `code` times each of these int8s."""
        by_byte = fold_halves(add, factors.to(DType.int16), 4).to(DType.int32) * code
        low, high = (by_byte.lane(i) + by_byte.lane(i + 1) for i in (0, 2))
        return (low & 0xFFFF) | high << 16 if self._in_halves else low + high

    def start(self, word: Value) -> Value:
        """Sums that each begin with these 32 bits."""
        words = word.spread(self.target.lanes(DType.int32))
        return _as_lanes(words, DType.int16) if self._in_halves else words

    def accumulate(self, total: Value, codes: Value, factor: Value) -> Value:
        factor = factor.spread(codes.count)
        if self._in_halves:
            return _pinned(total + _byte_pairs(codes, factor, self.target))
        dot = Dot(self.target, self.target.dot_types[0], DType.int8)
        return dot.accumulate(total, codes, factor)

    def finish(self, total: Value) -> Value:
        return _sum_pairs(total, self.target) if self._in_halves else total


def _part(words: Value, dtype: DType, position: int) -> Value:
    """One of the numbers in each word, widened: what the instructions above do inside."""
    width = 8 * dtype.itemsize
    top = words << (32 - width * (position + 1))
    if dtype is DType.bfloat16:
        return (top & -(1 << 16)).bits(DType.float32)
    return top >> (32 - width) if dtype.kind == "int" else (top >> (32 - width)) & 0xFF
