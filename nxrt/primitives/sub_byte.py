"""Values of fewer than 8 bits. Constants stay packed; kernels only ever see whole bytes."""

from __future__ import annotations

import math

from nxrt.dtypes import DType, SubByte
from nxrt.primitives import maps, views
from nxrt.primitives.tensor import Tensor

_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class SubByteValue(Tensor):
    """A tensor of a type such as int4. Its source holds the same numbers in the type `kind.holder`.

    The compiler never sees one: only ops registered with `sub_byte=True` take it, and `unwrap` it.
    """

    kind: SubByte
    packed: Tensor | None = None
    """The bytes of a constant, as a vector."""


def wrap(values: Tensor, kind: SubByte, packed: Tensor | None = None) -> Tensor:
    return SubByteValue(values.dtype, values.shape, (values,), kind, packed)


def unwrap(x: Tensor) -> Tensor:
    return x.source if isinstance(x, SubByteValue) else x


def field(packed: Tensor, position: int, bits: int) -> Tensor:
    """Bit field number `position` of each byte, counting from the lowest bits."""
    return maps.apply("right_shift", packed, position * bits) & ((1 << bits) - 1)


def decode(fields: Tensor, kind: SubByte) -> Tensor:
    """The numbers that the low bits of these bytes stand for. The other bits must be 0."""
    if kind.holder is DType.float32:
        return maps.take(maps.constant(_E2M1, kind.holder), [maps.cast(fields, DType.int64)])
    if not kind.lowest:
        return fields
    return maps.apply("add", maps.cast(fields, kind.holder) ^ -kind.lowest, kind.lowest)


def interleave(parts: list[Tensor]) -> Tensor:
    """Interleaves the parts' last axes: a0 b0 a1 b1. Constant folding would skip a broadcast."""
    joined = views.concatenate([views.unsqueeze(part, [-1]) for part in parts], -1)
    return views.reshape(joined, (*joined.shape[:-2], joined.shape[-2] * len(parts)))


def from_packed(packed: Tensor, kind: SubByte, shape: tuple[int, ...]) -> Tensor:
    fields = interleave([field(packed, i, kind.bits) for i in range(8 // kind.bits)])
    fields = views.reshape(views.narrow(fields, 0, 0, math.prod(shape)), shape)
    return wrap(decode(fields, kind), kind, packed)
