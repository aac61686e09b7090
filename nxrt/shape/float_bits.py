"""Float64 arithmetic on bit patterns, which is how the executor holds a float in a register.

These give what the bytecode operations of the same names give.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np

_LEAST = -(2**63)


def to_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def from_bits(bits: int) -> float:
    return float(struct.unpack("<d", bits.to_bytes(8, "little", signed=True))[0])


def _quietly(function: Callable[..., SupportsFloat]) -> Callable[..., int]:
    """NumPy gives infinities and NaN where Python would raise."""

    def on_bits(*operands: int) -> int:
        with np.errstate(all="ignore"):
            return to_bits(float(function(*(np.float64(from_bits(x)) for x in operands))))

    return on_bits


def _widen(bits: int) -> int:
    return to_bits(struct.unpack("<f", (bits % 2**32).to_bytes(4, "little"))[0])


def _truncate(bits: int) -> int:
    number = from_bits(bits)
    return math.trunc(number) if abs(number) < 2**63 else _LEAST


def _less(a: int, b: int) -> int:
    return from_bits(a) < from_bits(b)


FLOAT_OPERATIONS: dict[str, Callable[..., int]] = {
    "float_add": _quietly(np.add),
    "float_multiply": _quietly(np.multiply),
    "float_divide": _quietly(np.divide),
    "float_less": _less,
    "float_round": _quietly(np.float32),
    "float_widen": _widen,
    "to_float": to_bits,
    "to_integer": _truncate,
}
