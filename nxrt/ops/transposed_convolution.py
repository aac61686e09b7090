"""Ops that add up overlapping windows: the transposes of convolution and of patch extraction.

With a stride of `s`, the outputs `s * q + phase` of one phase all use the same taps of the
kernel, on consecutive inputs. So each phase is a plain sliding window over the input, and no
work is spent on the zeros that a textbook transposed convolution inserts. With no dilation:

    y[s * q + phase] = sum(w[phase + s * j] * x[q - j] for j in range(taps of that phase))
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops import free_kernels
from nxrt.ops.arguments import counts_of
from nxrt.ops.casts import widen
from nxrt.ops.convolution import with_bias, with_kernel
from nxrt.ops.registry import op
from nxrt.primitives import Tensor
from nxrt.primitives.views import buffered, fixed_shape
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape, product
from nxrt.shape.guards import assume, pin, require
from nxrt.shape.rules import dense_strides
from nxrt.shape.window import Window, slide, unslide

_FEW_FILTERS = 16
"""With fewer filters than this, a matrix product leaves vector lanes unused."""
_MAX_APART = 4
"""The most phases of the outer axes that each become a convolution of their own."""
_MAX_STRIDE = 1 << 16
"""Planning takes time and memory for each phase."""


@dataclass(frozen=True)
class _Phases:
    """`count` adjacent phases that read the same inputs, through adjacent taps."""

    count: int
    taps: int
    last_tap: int
    """The first phase's highest kernel index, which multiplies the earliest input."""
    lag: int
    """Output group `q` reads the inputs from `q - lag` on."""


class _Axis:
    """One spatial axis, cut into groups of `stride` outputs."""

    def __init__(self, window: Window, length: Dim, apart: bool = False) -> None:
        self.length, self.stride = length, window.stride
        common = math.gcd(window.stride, window.dilation)
        self.tap_step, self.input_step = window.stride // common, window.dilation // common
        self.phases = _phases(window, apart)
        self.lag = max(run.lag for run in self.phases)
        self.first = first = window.before // window.stride
        self.skipped = window.before - first * window.stride
        self.groups = dim.ceil_divide(self.skipped + length, window.stride)
        self.margins = self.lag - first, first + self.groups - window.count
        """How to pad the input, so that it holds `lag + groups` elements."""


def _phases(window: Window, apart: bool) -> list[_Phases]:
    """Sorts the taps by phase, and merges adjacent phases into runs unless `apart`."""
    if window.stride > _MAX_STRIDE:
        raise Decline(f"a stride of {window.stride} is more than {_MAX_STRIDE}: leave it to ORT")
    taps: list[list[int]] = [[] for _ in range(window.stride)]
    for tap in range(window.size):
        taps[tap * window.dilation % window.stride].append(tap)
    runs: list[_Phases] = []
    for own in taps:
        last = own[-1] if own else 0
        new = _Phases(1, len(own), last, last * window.dilation // window.stride)
        if (
            runs
            and not apart
            and ((run := runs[-1]).taps, run.lag) == (new.taps, new.lag)
            and (not own or last == run.last_tap + run.count)
        ):
            runs[-1] = dataclasses.replace(run, count=run.count + 1)
        else:
            runs.append(new)
    return runs


def _interleave(
    axes: Sequence[_Axis],
    before: Shape,
    after: Shape,
    dtype: DType,
    block: Callable[[Sequence[_Phases]], Tensor],
) -> Tensor:
    """Join blocks of shape `[*before, groups, phases, groups, phases, ..., *after]`."""
    grid: list[list[Dim]] = [[size] for size in before]
    for axis in axes:
        grid += [[axis.groups], [run.count for run in axis.phases]]
    grid += [[size] for size in after]

    def fill(cell: tuple[int, ...]) -> Tensor:
        runs = [axis.phases[i] for axis, i in zip(axes, cell[len(before) + 1 :: 2], strict=False)]
        if all(run.taps for run in runs):
            return block(runs)
        return p.full([row[i] for row, i in zip(grid, cell, strict=True)], 0, dtype)

    y = p.join_blocks(grid, fill, dense=True)
    y = p.reshape(y, (*before, *(axis.groups * axis.stride for axis in axes), *after))
    for position, axis in enumerate(axes, len(before)):
        y = p.narrow(y, position, axis.skipped, axis.length)
    return y


def _phase_filters(weights: Tensor, axes: Sequence[_Axis], runs: Sequence[_Phases]) -> Tensor:
    """From `[groups, inputs, outputs, *kernel]` to Conv's weights, with a filter for each phase."""
    (groups, inputs, outputs), rank = weights.shape[:3], len(axes)
    counts, taps = [run.count for run in runs], [run.taps for run in runs]
    kernel = ({1 + d: 1, rank + 3 + d: -axis.tap_step} for d, axis in enumerate(axes))
    filters = p.view(
        weights,
        (groups, *counts, outputs, inputs, *taps),
        [{0: 1}, {rank + 2: 1}, {rank + 1: 1}, *kernel],
        (0, 0, 0, *(run.last_tap for run in runs)),
    )
    return p.reshape(filters, (groups * product(counts) * outputs, inputs, *taps))


def _convolve_phases(
    padded: Tensor, weights: Tensor, axes: Sequence[_Axis], runs: Sequence[_Phases]
) -> Tensor:
    """One block of `_interleave`, with the channels last as they are in `padded`."""
    groups, outputs, rank = pin(weights.shape[0]), weights.shape[2], len(axes)
    windows = []
    for position, (axis, run) in enumerate(zip(axes, runs, strict=True), 1):
        window = Window(run.taps, 1, axis.input_step, 0, 0, axis.groups)
        padded = p.narrow(padded, position, axis.lag - run.lag, axis.groups + window.reach - 1)
        windows.append(window)
    y = p.convolve(p.move_axis(padded, -1, 1), _phase_filters(weights, axes, runs), windows, groups)
    y = p.move_axis(y, 1, -1)
    y = p.reshape(y, (*y.shape[:-1], groups, *(run.count for run in runs), outputs))
    pairs = (axis for d in range(rank) for axis in (1 + d, rank + 2 + d))
    y = p.transpose(y, (0, *pairs, rank + 1, -1))
    return p.reshape(y, (*y.shape[:-2], groups * outputs))


def _by_phases(x: Tensor, weights: Tensor, windows: Sequence[Window], lengths: Shape) -> Tensor:
    """A plain convolution for each run of phases, with the results interleaved."""
    channels = weights.shape[0] * weights.shape[2]
    # The phases of the last axis lie side by side in memory. Those of the others would have to be
    # copied into place, unless each is a convolution of its own.
    apart = (
        weights.shape[0] == 1
        and pin(channels) * windows[-1].stride >= _FEW_FILTERS
        and math.prod(w.stride for w in windows[:-1]) <= _MAX_APART
    )
    axes = [
        _Axis(window, length, apart and d < len(windows))
        for d, (window, length) in enumerate(zip(windows, lengths, strict=True), 1)
    ]
    margins = (0, 0), *(axis.margins for axis in axes), (0, 0)
    padded = p.pad_or_crop(p.move_axis(x, 1, -1), margins, dense=True)
    block = functools.partial(_convolve_phases, padded, weights, axes)
    return p.move_axis(_interleave(axes, x.shape[:1], (channels,), x.dtype, block), -1, 1)


def _is_unstrided(window: Window, length: Dim) -> bool:
    """Whether this axis is a plain convolution's, of an input that is padded and not cropped."""
    is_whole = dim.known_at_most(window.count, length + window.before)
    return window.stride == 1 and is_whole and dim.known_at_most(window.before, window.reach - 1)


def _by_flipping(x: Tensor, weights: Tensor, windows: Sequence[Window], lengths: Shape) -> Tensor:
    """One convolution with the kernel reversed, which may then take any layout and method."""
    groups, inputs, outputs, *sizes = weights.shape
    for axis, size in enumerate(sizes, 3):
        weights = p.narrow(weights, axis, size - 1, size, -1)
    weights = p.reshape(p.move_axis(weights, 1, 2), (groups * outputs, inputs, *sizes))
    plain = [
        Window(w.size, 1, w.dilation, w.reach - 1 - w.before, n + w.before - w.count, n)
        for w, n in zip(windows, lengths, strict=True)
    ]
    return p.convolve(x, weights, plain, pin(groups))


def _overrunning_view(
    x: Tensor, shape: Shape, steps: Sequence[Mapping[int, Dim]], offsets: Shape
) -> Tensor:
    """`p.view`, where an index may pass the end of its axis and then gives some other element."""
    strides = dense_strides(x.shape)
    flat = {
        axis: sum(row.get(axis, 0) * stride for row, stride in zip(steps, strides, strict=True))
        for axis in range(len(shape))
    }
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    spans = [step * (shape[axis] - 1) for axis, step in flat.items()]
    before = dim.maximum(-start - sum(dim.minimum(span, 0) for span in spans), 0)
    after = dim.maximum(start + sum(dim.maximum(span, 0) for span in spans) + 1 - x.size, 0)
    x = p.reshape(x, [x.size])
    # Stray indices nearly always fall in a neighbouring tap, which spares a padded copy.
    if not assume(dim.either(dim.equal(before + after, 0), dim.equal(product(shape), 0))):
        x, start = p.pad(x, [(before, after)]), start + before
    return p.view(x, shape, [flat], [start])


def _add_phases(patches: Tensor, axes: Sequence[_Axis], runs: Sequence[_Phases]) -> Tensor:
    """One block of `_interleave`, from `[batch, channels, *kernel, *positions]`."""
    rank, pairs = len(axes), list(zip(axes, runs, strict=True))
    taps = range(2 + 2 * rank, 2 + 3 * rank)
    space = (size for axis, run in pairs for size in (axis.groups, run.count))
    shape = (*patches.shape[:2], *space, *(run.taps for run in runs))
    steps: list[Mapping[int, Dim]] = [
        *({0: 1}, {1: 1}),
        *({3 + 2 * d: 1, taps[d]: -axis.tap_step} for d, axis in enumerate(axes)),
        *({2 + 2 * d: 1, taps[d]: axis.input_step} for d, axis in enumerate(axes)),
    ]
    starts = [axis.first - run.lag for axis, run in pairs]
    terms = _overrunning_view(
        patches, shape, steps, (0, 0, *(run.last_tap for run in runs), *starts)
    )
    for d, (axis, run) in enumerate(pairs):
        count = patches.shape[2 + rank + d]
        if run.lag or not dim.known_at_most(axis.first + axis.groups, count):
            at = p.iota(run.taps, 0, 2) * axis.input_step + p.iota(axis.groups) + starts[d]
            inside = buffered((at >= 0) & (at < count), dense_axes=2)
            terms = p.where(p.view(inside, shape, [{taps[d]: 1}, {2 + 2 * d: 1}]), terms, 0)
    return p.reduce("maximum" if patches.dtype is DType.bool_ else "add", terms, taps, keep=False)


def _add_patches(patches: Tensor, windows: Sequence[Window], lengths: Shape) -> Tensor:
    """From `[batch, channels, *kernel, *positions]` to `[batch, channels, *lengths]`."""
    if not all(window.size for window in windows):
        return free_kernels.add_patches(patches, windows, lengths)
    axes = list(map(_Axis, windows, lengths))
    block = functools.partial(_add_phases, patches, axes)
    return _interleave(axes, patches.shape[:2], (), patches.dtype, block)


def _by_patches(x: Tensor, weights: Tensor, windows: Sequence[Window], lengths: Shape) -> Tensor:
    """A matrix product, then Col2Im. Its columns are positions, so few filters waste no lanes."""
    (groups, inputs, outputs, *sizes), batch, counts = weights.shape, x.shape[0], x.shape[2:]
    filters = p.move_axis(p.reshape(weights, (groups, inputs, outputs * product(sizes))), 1, 2)
    patches = p.matmul(filters, p.reshape(x, (batch, groups, inputs, product(counts))))
    patches = p.reshape(patches, (batch, groups * outputs, *sizes, *counts))
    return _add_patches(patches, windows, lengths)


@op()
def ConvTranspose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: tuple[int, ...] = (),
    group: int = 1,
    kernel_shape: tuple[int, ...] = (),
    output_padding: tuple[int, ...] = (),
    output_shape: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    weights = with_kernel(x, weights, kernel_shape)
    inputs, outputs, *sizes = weights.shape
    divides = dim.equal(inputs % group, 0) if group > 0 else 0
    require(divides, "{} channels do not divide into {} groups", inputs, group)
    wanted = output_shape[2:] if len(output_shape) == x.rank else output_shape
    windows, lengths = unslide(
        x.shape[2:], sizes, strides, dilations, pads, auto_pad, output_padding, wanted
    )
    wide = x.dtype.compute
    weights = p.reshape(p.cast(weights, wide), (group, inputs // group, outputs, *sizes))
    image = p.cast(p.with_shape(x, (x.shape[0], inputs, *x.shape[2:]), "the input"), wide)
    columns = outputs * math.prod(w.stride for w in windows)
    is_wide = dim.known_at_most(dim.minimum(_FEW_FILTERS, inputs // group), columns)
    method = _by_patches
    # Windows that do not overlap make a pointwise convolution, which takes channels last as it is.
    is_tiled = group == 1 and all(1 < w.size == w.reach == w.stride for w in windows)
    if (is_wide or is_tiled) and fixed_shape(weights):
        method = _by_flipping if all(map(_is_unstrided, windows, lengths)) else _by_phases
    y = method(image, weights, windows, lengths)
    y = with_bias(y, None if bias is None else p.cast(bias, wide))
    return p.cast(y, x.dtype)


@op()
def Col2Im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
) -> Tensor:
    if x.rank != 3:
        raise ShapeError(f"its input must have 3 axes, not {x.rank}")
    lengths, sizes = counts_of(image_shape, "image_shape"), p.dims_of(block_shape)
    windows = slide(lengths, sizes, strides, dilations, pads)
    sizes = [dim.maximum(size, 1) for size in sizes]
    counts, leading = [w.count for w in windows], (x.shape[0], x.shape[1] // product(sizes))
    x = p.with_shape(x, (leading[0], leading[1] * product(sizes), product(counts)), "the input")
    patches = p.reshape(widen(x), (*leading, *sizes, *counts))
    return p.cast(_add_patches(patches, windows, lengths), x.dtype)
