"""The tensor operations that every op is written in. Ops import this package as `p`.

Each function builds lazy `Tensor`s and computes nothing. A control tensor is an input whose values
set shapes, such as Reshape's `shape`: `dims_of`, `ints_of` and `value_of` read one while lowering.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from nxrt.primitives.evaluate import dims_of, ints_of, known_scalar, value_of
from nxrt.primitives.maps import (
    apply,
    cast,
    check,
    checked_index,
    clip,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    reduce,
    reinterpret,
    saturate,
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
    crop,
    join_blocks,
    move_axis,
    narrow,
    pad,
    pad_or_crop,
    reshape,
    select,
    sliding_windows,
    squeeze,
    transpose,
    unsqueeze,
    view,
    with_shape,
)
