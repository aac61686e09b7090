"""Range reduction: an angle as `k * pi/2 + r` with `|r| <= pi/4`, for every finite float."""

from __future__ import annotations

import math

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import high_product
from nxrt.kernels.dsl.values import Value, Variable, any_lane, loop, when, where
from nxrt.kernels.math.coefficients import HALF_PI_PARTS, HALF_PI_SHORT_PARTS, TWO_OVER_PI_WORDS
from nxrt.kernels.math.floats import bits_of, exact_product, has_fma, layout_of, muladd


def reduce_angle(a: Value) -> tuple[Value, Value]:
    """`(k, r)` for `a >= 0`. Only the low two bits of `k` count. Infinity gives a NaN `r`."""
    unsigned = layout_of(a).unsigned
    if has_fma():
        limit = 2.0**16 if a.dtype is DType.float32 else 2.0**40
        k, r = _subtract_parts(a, HALF_PI_PARTS[a.dtype])
    else:
        limit = 2.0**22
        k, r = _subtract_parts(a.to(DType.float64), HALF_PI_SHORT_PARTS[DType.float64])
    quadrant, rest = Variable(k.to(unsigned)), Variable(r.to(a.dtype))
    huge = a > limit
    with when(any_lane(huge), likely=False):
        k, r = _reduce_huge_lanes(a.to(DType.float64))
        quadrant.value = where(huge, k.to(unsigned), quadrant.value)
        rest.value = where(huge, where(a == math.inf, math.nan, r.to(a.dtype)), rest.value)
    return quadrant.value, rest.value


def _subtract_parts(a: Value, parts: tuple[float, ...]) -> tuple[Value, Value]:
    rounder = layout_of(a).rounder
    tagged = muladd(a, 2 / math.pi, rounder)
    k = tagged - rounder
    for part in parts:
        a = muladd(k, -part, a)
    return bits_of(tagged), a


def _reduce_huge_lanes(a: Value) -> tuple[Value, Value]:
    if a.count is None:
        return _reduce_huge(a)
    quadrants, rests = Variable(bits_of(a)), Variable(a)
    with loop(0, a.lane(0).constant(a.count, DType.int32)) as lane:
        k, r = _reduce_huge(a.lane(lane))
        quadrants.value = quadrants.value.with_lane(lane, k)
        rests.value = rests.value.with_lane(lane, r)
    return quadrants.value, rests.value


def _reduce_huge(a: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction of a scalar float64 of at least 1.

    With `a = m * 2^e`, the bits of 2/pi above `2^(1 - e)` add only whole turns. The next 192,
    times `m`, give two bits of quadrant and a fraction that survives the worst cancellation.
    """
    bits = bits_of(a)
    mantissa = (bits & ((1 << 52) - 1)) | (1 << 52)
    # Bits are counted from the top of the table's first word. Small lanes are only kept in range.
    exponent = (bits >> 52) & 0x7FF
    start = where(exponent < 1023, 1023, exponent) - (1023 + 52 + 2 - 64)
    table = bits.spread(len(TWO_OVER_PI_WORDS)).constant(TWO_OVER_PI_WORDS)
    words, shift = [table.lane((start >> 6) + i) for i in range(4)], start & 63
    top, middle, bottom = (words[i] << shift | words[i + 1] >> 1 >> (63 - shift) for i in range(3))

    low = mantissa * middle + high_product(mantissa, bottom)
    carry = (low < mantissa * middle).to(DType.uint64)
    # `low` is read as signed below, so that the two words never cancel.
    high = mantissa * top + high_product(mantissa, middle) + carry + (low >> 63)
    quadrant = (high + (1 << 61)) >> 62
    fraction = (high - (quadrant << 62)).bits(DType.int64)

    head = fraction.to(DType.float64)
    tail = (fraction - head.to(DType.int64)).to(DType.float64)
    tail = muladd(low.bits(DType.int64).to(DType.float64), 2.0**-64, tail)
    half_pi, half_pi_tail, _ = HALF_PI_PARTS[DType.float64]
    product, error = exact_product(head, half_pi)
    return quadrant, (product + muladd(tail, half_pi, muladd(head, half_pi_tail, error))) * 2.0**-62
