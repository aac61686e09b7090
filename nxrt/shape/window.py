"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.guards import assume, require


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    """0 if it is free, which only `ops/free_kernels.py` allows."""
    stride: int
    dilation: int
    before: Dim
    after: Dim
    """Padding. A negative `before` skips elements, and the last window may reach past `after`."""
    count: Dim = 0
    """How many positions the window takes: the length of the output."""

    @property
    def reach(self) -> int:
        """The window's extent with its dilation, from its first element to its last."""
        return (self.size - 1) * self.dilation + 1

    def overhang(self, length: Dim) -> Dim:
        """How far the last window passes the end of an axis of this length."""
        return dim.maximum((self.count - 1) * self.stride + self.reach - self.before - length, 0)


def _declared(
    rank: int,
    sizes: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> list[Window]:
    """Checks ONNX's attributes, and gives each axis's window as they declare it, with no count."""
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * rank)
    if rank < 1:
        raise ShapeError("the input needs a batch, a channel and at least one spatial axis")
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the kernel shape, strides, dilations and pads must suit {rank} axes")
    problem = "window sizes, strides and dilations must be positive, pads not negative"
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError(problem)
    require(dim.both(*(dim.less(0, size) for size in sizes)), problem)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""):
        raise ShapeError(f"auto_pad={auto_pad!r} is not defined")
    fixed = (size if isinstance(size, int) else 0 for size in sizes)
    return list(map(Window, fixed, strides, dilations, pads[:rank], pads[rank:]))


def _require_fit(fits: Dim, window: Window, reach: Dim, length: Dim) -> None:
    problem = "a window of {} does not fit a length of {} padded by {} and {}"
    require(fits, problem, reach, length, window.before, window.after)


def _with_padding(window: Window, total: Dim, auto_pad: str) -> Window:
    """Splits a total padding between the ends. `auto_pad` says which gets an odd element."""
    total = dim.maximum(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def _same_padding(window: Window, length: Dim, reach: Dim, auto_pad: str, spare: int = 0) -> Window:
    """Pads as `auto_pad="SAME_*"` does, which makes `ceil(length / stride)` outputs.

    With a stride longer than the window, that may take negative padding. As in ORT, the first
    window then starts further in, by half of the elements left over beyond `spare`.
    """
    total = (dim.ceil_divide(length, window.stride) - 1) * window.stride + reach - length
    window = _with_padding(window, total, auto_pad)
    spare += auto_pad == "SAME_LOWER"
    if dim.less(window.stride - reach - spare, 2) == 1:
        return window
    return replace(window, before=window.before - dim.maximum(-total - spare, 0) // 2)


def slide(
    lengths: Sequence[Dim],
    sizes: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> tuple[Window, ...]:
    """A convolution's window on each spatial axis, from ONNX's attributes."""
    declared = _declared(len(lengths), sizes, strides, dilations, pads, auto_pad)
    windows = []
    for length, size, w in zip(lengths, sizes, declared, strict=True):
        reach = (size - 1) * w.dilation + 1
        if auto_pad.startswith("SAME"):
            count = dim.ceil_divide(length, w.stride)
            w = _same_padding(w, length, reach, auto_pad, spare=1)
        else:
            count = (length + w.before + w.after - reach) // w.stride + 1
            is_empty = dim.both(dim.equal(length, 0), dim.equal(count, 0))
            _require_fit(dim.either(dim.less(0, count), is_empty), w, reach, length)
        windows.append(replace(w, count=count))
    return tuple(windows)


def _loose_count(room: Dim, stride: int) -> Dim:
    """`room / stride + 1`, rounded toward zero. `room` is the padded length less the window's."""
    fits = dim.at_most(0, room)
    # The plain form is worth a variant: it is known to equal the size that a convolution gives.
    if stride == 1 or (not dim.varies(fits) and assume(fits)):
        return room // stride + 1
    return dim.maximum(room, 0) // stride - dim.maximum(-room, 0) // stride + 1


def slide_loosely(
    lengths: Sequence[Dim],
    sizes: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pads_dilation: bool = False,
) -> tuple[Window, ...]:
    """`slide` by the rules of ORT's pooling.

    A window that is too long by less than a stride takes one position, and one that is too long by
    less than two takes none. Automatic padding ignores the dilation, unless `pads_dilation`.
    """
    declared = _declared(len(lengths), sizes, strides, dilations, pads, auto_pad)
    windows = []
    for length, size, w in zip(lengths, sizes, declared, strict=True):
        reach = (size - 1) * w.dilation + 1
        if auto_pad.startswith("SAME"):
            covered = reach if pads_dilation else size
            w = _same_padding(w, length, covered, auto_pad)
            room = (dim.ceil_divide(length, w.stride) - 1) * w.stride + covered - reach
        else:
            room = length + w.before + w.after - reach
        if ceil_mode == 1:
            count = dim.ceil_divide(room, w.stride) + 1
            # The last window must start inside the input or its leading padding.
            count = dim.minimum(count, dim.ceil_divide(length + w.before, w.stride))
        else:
            count = _loose_count(room, w.stride)
        _require_fit(dim.at_most(0, count), w, reach, length)
        windows.append(replace(w, count=count))
    return tuple(windows)


def unslide(
    counts: Sequence[Dim],
    sizes: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    extra: Sequence[int] = (),
    wanted: Sequence[int] = (),
) -> tuple[tuple[Window, ...], Shape]:
    """A transposed convolution's windows, and its output's lengths, from its input's (`counts`).

    `extra` is `output_padding`. `wanted` is `output_shape`, which overrides the padding.
    """
    rank = len(counts)
    declared = _declared(rank, sizes, strides, dilations, pads, auto_pad)
    extra = extra or (0,) * rank
    if len(extra) != rank or min(extra) < 0 or len(wanted) not in (0, rank):
        raise ShapeError(f"output_padding and output_shape must suit {rank} axes")
    windows, lengths = [], []
    for axis, (count, w) in enumerate(zip(counts, declared, strict=True)):
        covered = (count - 1) * w.stride + (sizes[axis] - 1) * w.dilation + 1 + extra[axis]
        if wanted or auto_pad.startswith("SAME"):
            w = _with_padding(w, covered - (wanted[axis] if wanted else count * w.stride), auto_pad)
        length = wanted[axis] if wanted else covered - w.before - w.after
        require(dim.at_most(0, length), "the output would have a length of {}", length)
        windows.append(replace(w, count=count))
        lengths.append(length)
    return tuple(windows), tuple(lengths)
