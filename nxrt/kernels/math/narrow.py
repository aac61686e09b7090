"""Conversions between float32 or float64 and the bits of 8-bit and 16-bit floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Value, current_target, intrinsic, llvm_type, where
from nxrt.kernels.math.floats import bits_of, sign_bit

Conversion = Callable[[Value], Value]


def _as_float32(x: Value) -> Value:
    """Round to odd: an inexact result keeps a low bit set, so a second rounding is still right."""
    if x.dtype is DType.float32:
        return x
    nearest = x.to(DType.float32)
    back = abs(nearest).to(DType.float64)
    toward_zero = bits_of(nearest) - (back > abs(x)).to(DType.uint32)
    return (toward_zero | (back != abs(x)).to(DType.uint32)).bits(DType.float32)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to nearest even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


@dataclass(frozen=True)
class _Format:
    """A float with a sign, subnormal numbers and fewer exponent bits than float32."""

    storage: DType
    fraction_bits: int
    bias: int
    largest: int
    """The code of the greatest finite number. The next code stands for an overflow."""
    nan: int

    @property
    def sign(self) -> int:
        return 1 << (8 * self.storage.itemsize - 1)

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    def widen(self, bits: Value) -> Value:
        code = bits.to(DType.int32)
        magnitude = code & (self.sign - 1)
        normal = (magnitude << (23 - self.fraction_bits)) + ((127 - self.bias) << 23)
        subnormal = magnitude.to(DType.float32) * self.least
        value = where(magnitude < 1 << self.fraction_bits, subnormal, normal.bits(DType.float32))
        if self.nan == self.sign:
            value = where(code == self.nan, math.nan, value)
        else:
            value = where(magnitude > self.largest, math.nan, value)
        if self.nan > self.largest + 1:
            value = where(magnitude == self.largest + 1, math.inf, value)
        sign = (code & self.sign) << (32 - 8 * self.storage.itemsize)
        return (value.bits(DType.int32) | sign).bits(DType.float32)

    def narrow(self, x: Value, saturate: bool) -> Value:
        x = _as_float32(x)
        a = abs(x)
        rebiased = a.bits(DType.int32) - ((127 - self.bias) << 23)
        # The addition itself rounds a subnormal, since the rounder's last place is `least`.
        rounder = a.constant(self.least * 2**23)
        subnormal = (a + rounder).bits(DType.int32) - rounder.bits(DType.int32)
        normal = _drop_bits(rebiased, 23 - self.fraction_bits)
        code = where(a < 2.0 ** (1 - self.bias), subnormal, normal)
        code = intrinsic("smin", code, self.largest if saturate else self.largest + 1)
        code = where(x != x, self.nan, code)
        signed = code | (sign_bit(x) >> (32 - 8 * self.storage.itemsize)).bits(DType.int32)
        # Where NaN takes the code of -0, zero has no sign.
        return (where(code == 0, 0, signed) if self.nan == self.sign else signed).to(self.storage)

    def conversions(self) -> tuple[Conversion, Conversion, Conversion]:
        """Widening, narrowing, and narrowing that saturates."""
        return (
            lanewise(lambda bits: self.widen(bits)),
            lanewise(lambda x: self.narrow(x, saturate=False)),
            lanewise(lambda x: self.narrow(x, saturate=True)),
        )


_FLOAT16 = _Format(DType.uint16, fraction_bits=10, bias=15, largest=0x7BFF, nan=0x7E00)
_E4M3FN = _Format(DType.uint8, fraction_bits=3, bias=7, largest=0x7E, nan=0x7F)
_E4M3FNUZ = _Format(DType.uint8, fraction_bits=3, bias=8, largest=0x7F, nan=0x80)
_E5M2 = _Format(DType.uint8, fraction_bits=2, bias=15, largest=0x7B, nan=0x7E)
_E5M2FNUZ = _Format(DType.uint8, fraction_bits=2, bias=16, largest=0x7F, nan=0x80)

widen_float8e4m3fn, narrow_float8e4m3fn, narrow_saturating_float8e4m3fn = _E4M3FN.conversions()
widen_float8e5m2, narrow_float8e5m2, narrow_saturating_float8e5m2 = _E5M2.conversions()
widen_float8e4m3fnuz, narrow_float8e4m3fnuz, narrow_saturating_float8e4m3fnuz = (
    _E4M3FNUZ.conversions()
)
widen_float8e5m2fnuz, narrow_float8e5m2fnuz, narrow_saturating_float8e5m2fnuz = (
    _E5M2FNUZ.conversions()
)


def _converts_halves() -> bool:
    """Without F16C or NEON, LLVM would call a runtime helper that may not be linked in."""
    return not {"f16c", "neon"}.isdisjoint(current_target().features)


def _half_type(count: int | None) -> ir.Type:
    return ir.HalfType() if count is None else ir.VectorType(ir.HalfType(), count)


@lanewise
def widen_float16(bits: Value) -> Value:
    if not _converts_halves():
        return _FLOAT16.widen(bits)
    half = bits.builder.bitcast(bits.llvm, _half_type(bits.count))
    wide = bits.builder.fpext(half, llvm_type(DType.float32, bits.count))
    return bits.holding(wide, DType.float32)


@lanewise
def narrow_float16(x: Value) -> Value:
    if not _converts_halves():
        return _FLOAT16.narrow(x, saturate=False)
    half = x.builder.fptrunc(_as_float32(x).llvm, _half_type(x.count))
    return x.holding(half).bits(DType.uint16)


@lanewise
def widen_bfloat16(bits: Value) -> Value:
    return (bits.to(DType.uint32) << 16).bits(DType.float32)


@lanewise
def narrow_bfloat16(x: Value) -> Value:
    x = _as_float32(x)
    quiet_nan = (bits_of(x) >> 16) | 0x40
    return where(x != x, quiet_nan, _drop_bits(bits_of(x), 16)).to(DType.uint16)


@lanewise
def widen_float8e8m0(bits: Value) -> Value:
    code = bits.to(DType.uint32)
    normal = (code << 23).bits(DType.float32)
    return where(code == 0, 2.0**-127, where(code == 0xFF, math.nan, normal))


def _narrow_to_exponent(carry: int, saturate: bool) -> Conversion:
    """Makes a conversion to float8e8m0, which rounds up if `fraction + carry` overflows."""

    def narrow(x: Value) -> Value:
        a = abs(_as_float32(x))
        bits = a.bits(DType.int32)
        # 2^-127 is subnormal in float32: give its binade a fraction like any other's.
        bits = where(bits < 1 << 23, intrinsic("smax", (bits << 1) - (1 << 23), 0), bits)
        code = (bits.bits(DType.uint32) + carry) >> 23
        if saturate:
            return where(a != a, 0xFF, intrinsic("umin", code, 0xFE)).to(DType.uint8)
        return where((a >= 2.0**-127) & (a <= 2.0**127), code, 0xFF).to(DType.uint8)

    return lanewise(narrow)


# The plain names round up, as ONNX's Cast does by default.
_UP, _NEAREST, _DOWN = (1 << 23) - 1, 1 << 22, 0
narrow_float8e8m0 = _narrow_to_exponent(_UP, saturate=False)
narrow_nearest_float8e8m0 = _narrow_to_exponent(_NEAREST, saturate=False)
narrow_down_float8e8m0 = _narrow_to_exponent(_DOWN, saturate=False)
narrow_saturating_float8e8m0 = _narrow_to_exponent(_UP, saturate=True)
narrow_saturating_nearest_float8e8m0 = _narrow_to_exponent(_NEAREST, saturate=True)
narrow_saturating_down_float8e8m0 = _narrow_to_exponent(_DOWN, saturate=True)


def widened(bits: Value, dtype: DType) -> Value:
    """What was loaded from memory of type `dtype`, with a narrow float converted to float32."""
    return globals()[f"widen_{dtype}"](bits) if dtype.is_narrow_float else bits


__all__ = [name for name in globals() if name.startswith(("narrow_", "widen_"))]
