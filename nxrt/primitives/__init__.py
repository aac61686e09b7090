"""The few primitives that every op is written in. Ops use this package as `p`."""

from nxrt.primitives.evaluate import dims_of, ints_of, known_scalar, value_of
from nxrt.primitives.maps import (
    apply,
    cast,
    check,
    checked_index,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    reduce,
    reinterpret,
    sizes,
    take,
    take_along,
    where,
)
from nxrt.primitives.products import call, convolve, matmul
from nxrt.primitives.tensor import Operand, Tensor
from nxrt.primitives.views import (
    along,
    broadcast_to,
    concatenate,
    move_axis,
    narrow,
    pad,
    reshape,
    sliding_windows,
    squeeze,
    transpose,
    unsqueeze,
    view,
    with_shape,
)

__all__ = [
    "Operand", "Tensor", "along", "apply", "broadcast_to", "call", "cast", "check",
    "checked_index", "concatenate", "constant", "convolve", "dims_of", "equal", "full", "ints_of",
    "iota", "known_scalar", "matmul", "maximum", "minimum", "move_axis", "narrow", "pad",
    "reduce", "reinterpret", "reshape", "sizes", "sliding_windows", "squeeze", "take", "take_along",
    "transpose", "unsqueeze", "value_of", "view", "where", "with_shape",
]  # fmt: skip
