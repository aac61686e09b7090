"""Conversions between element types."""

from __future__ import annotations

from nxrt import dtypes
from nxrt import primitives as p
from nxrt.dtypes import DType, SubByte
from nxrt.errors import Decline
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.sub_byte import decode, unwrap, wrap


def named_type(code: int, attribute: str) -> DType:
    """The type that an attribute gives by ONNX's number."""
    dtype = dtypes.from_code(code)
    if dtype is None:
        raise Decline(f"{attribute}={code} is not a real type of whole bytes: leave it to ORT")
    return dtype


def widen(x: Tensor) -> Tensor:
    """Casts a narrow float to float32, so that results computed from it stay in float32."""
    return p.cast(x, x.dtype.compute)


def with_precision(x: Tensor, dtype: DType) -> Tensor:
    """`x` rounded to `dtype`, then widened."""
    x = p.cast(x, dtype)
    if dtype is DType.float16:
        # The compiler keeps float16 values in float32, unless their bits are asked for.
        x = p.reinterpret(p.reinterpret(x, DType.uint16), dtype)
    return widen(x)


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else p.cast(x, DType.float64)


def convert(x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """ONNX's Cast. `saturate` and `round_mode` apply only to the float8 types."""
    if round_mode not in ("up", "down", "nearest"):
        raise Decline(f"round_mode must be up, down or nearest, not {round_mode!r}")
    if x.dtype is dtype:
        return x
    if dtype.is_narrow_float and not x.dtype.is_narrow_float:
        x = p.cast(x, DType.float32)  # ORT rounds twice.
    if not dtype.is_float8:
        return p.cast(x, dtype)
    if dtype is DType.float8e8m0:
        x = p.maximum(widen(x), 0)  # It has no sign, and ORT takes a negative number as too small.
    direction = [round_mode] if dtype is DType.float8e8m0 and round_mode != "up" else []
    return p.cast(x, dtype, "_".join(["saturating"] * (saturate == 1) + direction))


def to_float4(x: Tensor) -> Tensor:
    """Rounds to the nearest float4e2m1, and saturates. NaN gives the largest."""
    kind, x = SubByte.float4e2m1, p.cast(x, DType.float32)
    x = p.maximum(p.where(x < kind.highest, x, kind.highest), kind.lowest)
    step = p.where(abs(x) < 2, 0.5, p.where(abs(x) < 4, p.full((), 1, x.dtype), 2))
    return wrap(p.apply("rint", x / step) * step, kind)


def _to_sub_byte(x: Tensor, kind: SubByte) -> Tensor:
    if kind is SubByte.float4e2m1:
        return to_float4(x)
    if x.dtype.is_float:
        raise Decline(f"ONNX and ORT round to {kind.name} differently: use QuantizeLinear")
    return wrap(decode(p.cast(x, DType.uint8) & (2**kind.bits - 1), kind), kind)


@op(since=6, sub_byte=True)
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if to in dtypes.SUB_BYTE_CODES:
        return _to_sub_byte(unwrap(x), dtypes.SUB_BYTE_CODES[to])
    return convert(unwrap(x), named_type(to, "to"), saturate, round_mode)


@op()
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@op()
def BitCast(x: Tensor, *, to: int) -> Tensor:
    return p.reinterpret(x, named_type(to, "to"))
