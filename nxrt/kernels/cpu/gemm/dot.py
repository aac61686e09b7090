"""The microkernel's multiply-accumulate instruction, for each pair of operand types."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import multiply_add
from nxrt.kernels.dsl.memory import load
from nxrt.kernels.dsl.values import Pointer, Span, Value, call_llvm, llvm_type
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


def _pinned(total: Value) -> Value:
    """Hides where a sum came from. LLVM would regroup integer sums until they spill."""
    signature = ir.FunctionType(total.llvm.type, [total.llvm.type])
    return total.holding(total.builder.asm(signature, "", "=v,0", [total.llvm], side_effect=True))


def _byte_pairs(unsigned: Value, signed: Value, target: Target) -> Value:
    """The sum of each two products of bytes, as an int16 that saturates."""
    operands = (_as_lanes(x, DType.int8) for x in (unsigned, signed))
    name = _BYTE_INSTRUCTIONS[target.vector_bytes]
    return _instruction(f"x86.{name}", _as_lanes(signed, DType.int16), *operands)


def _sum_pairs(halves: Value, target: Target) -> Value:
    name = _PAIR_INSTRUCTIONS[target.vector_bytes]
    return _instruction(f"x86.{name}", _as_lanes(halves, DType.int32), halves, halves.constant(1))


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

    def accumulate(self, total: Value, factor: Value, columns: Value) -> Value:
        if self.group == 1:
            return multiply_add(factor, columns, total)
        factor, features = factor.spread(columns.count), self.target.features
        bits = 8 * self.target.vector_bytes
        has_vnni = "avx512vnni" in features or "avxvnni" in features
        if self.a is DType.bfloat16 and "avx512bf16" in features:
            operands = (x.holding(x.builder.bitcast(x.llvm, _BFLOATS)) for x in (factor, columns))
            return _instruction("x86.avx512bf16.dpbf16ps.512", total, total, *operands)
        if self.a is DType.uint8 and has_vnni:
            operands = (_as_lanes(x, DType.int8) for x in (factor, columns))
            return _instruction(f"x86.avx512.vpdpbusd.{bits}", total, total, *operands)
        if self.a is DType.uint8 and self.target.sums_byte_pairs:
            pairs = _byte_pairs(factor, columns, self.target)
            return _pinned(total + _sum_pairs(pairs, self.target))
        if self.a is DType.int8 and "dotprod" in features:
            operands = (_as_lanes(x, DType.int8) for x in (factor, columns))
            return _instruction("aarch64.neon.sdot.v4i32.v16i8", total, total, *operands)
        if self.a is DType.int16 and "sse3" in features:
            operands = (_as_lanes(x, DType.int16) for x in (factor, columns))
            name = _PAIR_INSTRUCTIONS[self.target.vector_bytes]
            return _pinned(total + _instruction(f"x86.{name}", total, *operands))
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

    def zeros(self, like: Value) -> Value:
        words = like.constant(0, DType.int32).spread(self.target.lanes(DType.int32))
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
