"""Pooling, as reductions over sliding windows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Node
from nxrt.ops.arguments import require_rank
from nxrt.ops.casts import widen
from nxrt.ops.reductions import mean
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.operations import identity_of
from nxrt.shape import dim
from nxrt.shape.dim import Dim, product
from nxrt.shape.guards import assume
from nxrt.shape.rules import dense_strides
from nxrt.shape.window import Window, slide_loosely

_PASS_COST = 6
"""The cost of one more pass over memory, where reducing one element of a window costs 1."""
_MAX_UNROLLED = 16


def _pool(operation: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Reduces each window. Large overlapping windows are separated into one pass for each axis."""
    identity = identity_of(operation, x.dtype)
    first, rest = windows[0], windows[1:]
    inner, stride = product(w.size for w in rest), product(w.stride for w in rest)
    if rest and dim.known_at_most(first.size * stride + inner + _PASS_COST, first.size * inner):
        return _pool(operation, _fold(operation, x, x.rank - len(windows), [first], identity), rest)
    return _fold(operation, x, x.rank - len(windows), windows, identity)


def _fold(operation: str, x: Tensor, axis: int, windows: Sequence[Window], filler: float) -> Tensor:
    if len(windows) == 1 and (block := _block_length(windows[0])):
        return _fold_in_blocks(operation, x, axis, windows[0], block, filler)
    patches, end = p.sliding_windows(x, axis, windows, filler), axis + len(windows)
    return p.reduce(operation, patches, range(end, end + len(windows)), keep=False)


def _block_length(window: Window) -> int | None:
    """The length of the blocks that a long window is best reduced in, if that saves half."""

    def cost(block: int) -> int:
        blocks, rest = divmod(window.size, block)
        further = min(blocks, 2 * math.isqrt(blocks) + _PASS_COST)
        return block + _PASS_COST + further + (rest and rest + 2 * _PASS_COST)

    lengths = [n * window.stride for n in range(1, _MAX_UNROLLED + 1) if n * window.stride > 1]
    best = min(lengths, key=cost)
    return best if 2 * cost(best) < window.size else None


def _fold_in_blocks(
    operation: str, x: Tensor, axis: int, window: Window, block: int, filler: float
) -> Tensor:
    """Long windows overlap, so they share blocks. With a stride of 1:

    partial[i] = reduce(x[i : i + block])
    y[i] = reduce(partial[i], partial[i + block], ..., the elements that fill no block)
    """
    (blocks, rest), apart = divmod(window.size, block), block * window.dilation // window.stride
    short = replace(window, size=block, count=window.count + (blocks - 1) * apart)
    sparse = Window(blocks, stride=1, dilation=apart, before=0, after=0, count=window.count)
    y = _fold(operation, _fold(operation, x, axis, [short], filler), axis, [sparse], filler)
    if not rest:
        return y
    tail = replace(window, size=rest, before=window.before - blocks * block * window.dilation)
    return p.apply(operation, y, _fold(operation, x, axis, [tail], filler))


def _places(x: Tensor, y: Tensor, windows: Sequence[Window], column_major: bool) -> Tensor:
    """MaxPool's Indices: the flat index in `x` of each window's first maximum.

    For a window that holds no element, ORT takes -1 as the coordinate on each axis.
    """
    space, rank = x.shape[2:], len(windows)
    area = product(space)
    integer = DType.int32 if assume(dim.less(area, 2**31)) else DType.int64
    nowhere = identity_of("minimum", integer)
    places = p.sliding_windows(p.reshape(p.cast(p.iota(area), integer), space), 0, windows, nowhere)
    patches = p.sliding_windows(x, 2, windows, identity_of("maximum", x.dtype))
    largest = p.unsqueeze(y, range(y.rank, patches.rank))
    is_largest = p.equal(patches, largest) | p.apply("not_equal", patches, patches)
    first = p.reduce("minimum", p.where(is_largest, places, nowhere), range(-rank, 0), keep=False)
    place = p.cast(first, DType.int64)
    if column_major:
        rest, place = place, p.full((), 0, DType.int64)
        for length in (dim.maximum(length, 1) for length in reversed(space)):
            rest, place = rest / length, place * length + p.apply("fmod", rest, length)
    planes = p.reshape(p.iota(product(x.shape[:2])), (*x.shape[:2], *(1,) * rank))
    outside = -sum(dense_strides(space[::-1] if column_major else space))
    return planes * area + p.where(p.equal(first, nowhere), outside, place)


def _lowest_where_empty(x: Tensor, y: Tensor, windows: Sequence[Window]) -> Tensor:
    """A dilated window may step over a short input. ORT then gives the lowest finite number."""
    for axis, window in enumerate(windows, 2):
        is_long = dim.at_most(window.dilation, x.shape[axis]) if window.dilation > 1 else 1
        if x.dtype.is_float and (dim.varies(is_long) or not assume(is_long)):
            count = p.along(_members(window, x.shape[axis], False, DType.int32), axis, x.rank)
            y = p.where(count > 0, y, float(np.finfo(x.dtype.compute.storage).min))
    return y


@op()
def MaxPool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: tuple[int, ...] = (),
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    storage_order: int = 0,
    strides: tuple[int, ...] = (),
    node: Node,
) -> list[Tensor]:
    windows = slide_loosely(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    y = _pool("maximum", x, windows)
    places = [_places(x, y, windows, bool(storage_order))] if any(node.outputs[1:]) else []
    return [_lowest_where_empty(x, y, windows), *places]


def _members(window: Window, length: Dim, with_padding: bool, dtype: DType) -> Tensor:
    """For each position of a window on one axis, how many of its elements count."""
    low, high = (-window.before, length + window.after) if with_padding else (0, length)
    end = (window.count - 1) * window.stride + window.reach - window.before
    if (with_padding or window.before == 0) and dim.known_at_most(end, high):
        return p.full((1,), window.size, dtype)
    starts = p.iota(window.count) * window.stride - window.before
    at = starts + p.iota(window.size, 0, 2) * window.dilation
    return p.reduce("add", p.cast((at >= low) & (at < high), dtype), [0], keep=False)


def divisors(x: Tensor, windows: Sequence[Window], with_padding: bool) -> Tensor:
    """What AveragePool divides each window's sum by."""
    counts = (
        p.along(_members(window, x.shape[axis], with_padding, x.dtype.compute), axis, x.rank)
        for axis, window in enumerate(windows, 2)
    )
    return p.maximum(functools.reduce(operator.mul, counts), 1)


def sums_in_order(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Adds up each window from its first element to its last, as ORT does, if it is small."""
    sizes = [window.size for window in windows]
    if math.prod(sizes) > _MAX_UNROLLED:
        return _pool("add", x, windows)
    patches = p.sliding_windows(x, 2, windows)
    steps = [{axis: 1} if axis < x.rank else {} for axis in range(patches.rank)]
    terms = (
        p.view(patches, patches.shape[: x.rank], steps, (*(0,) * x.rank, *tap))
        for tap in np.ndindex(*sizes)
    )
    return functools.reduce(operator.add, terms)


@op()
def AveragePool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: tuple[int, ...] = (),
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    node: Node,
) -> Tensor:
    # ONNX's own tests hold this op, unlike the other pools, to padding for the dilation.
    geometry = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    windows = slide_loosely(x.shape[2:], *geometry, pads_dilation=True)
    sums = _pool("add", widen(x), windows)
    if count_include_pad and node.version < 19 and not ceil_mode:
        # Here ORT counts a window in full, even the part of it that lies beyond the padding.
        return p.cast(sums / math.prod(kernel_shape), x.dtype)
    return p.cast(sums / divisors(x, windows, bool(count_include_pad)), x.dtype)


def _norm(x: Tensor, order: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The Lp norm, `total(abs(x) ** order) ** (1 / order)`."""
    if order <= 0:
        raise ShapeError(f"p must be positive, not {order}")
    wide = widen(x)
    if order in (1, 2):
        y = total(abs(wide)) if order == 1 else p.apply("sqrt", total(wide * wide))
    else:
        y = p.apply("power", total(p.apply("power", abs(wide), order)), 1 / order)
    return p.cast(y, x.dtype)


@op()
def LpPool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: tuple[int, ...] = (),
    kernel_shape: tuple[int, ...],
    p: float = 2,
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    windows = slide_loosely(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    )
    return _norm(x, p, lambda powers: _pool("add", powers, windows))


def _fold_space(operation: str, x: Tensor) -> Tensor:
    require_rank(x, 2)
    return p.reduce(operation, x, range(2, x.rank))


@op()
def GlobalAveragePool(x: Tensor) -> Tensor:
    require_rank(x, 2)
    return mean(x, range(2, x.rank))


@op()
def GlobalMaxPool(x: Tensor) -> Tensor:
    return _fold_space("maximum", x)


@op()
def GlobalLpPool(x: Tensor, *, p: float = 2) -> Tensor:
    return _norm(x, p, lambda powers: _fold_space("add", powers))
