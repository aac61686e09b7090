"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.guards import assume, require

_MISFIT = "a window of {} does not fit a length of {} padded by {} and {}"


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    """Padding. A negative `before` skips elements, and the last window may reach past `after`."""
    count: Dim
    """How many positions the window takes: the length of the output."""

    @property
    def reach(self) -> int:
        """The window's extent with its dilation, from its first element to its last."""
        return (self.size - 1) * self.dilation + 1

    def overhang(self, length: Dim) -> Dim:
        """How far the last window passes the end of an axis of this length."""
        return dim.maximum((self.count - 1) * self.stride + self.reach - self.before - length, 0)


def _completed(
    rank: int,
    sizes: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, dilations and pads, checked and with their defaults."""
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad != "VALID" else (0,) * (2 * rank)
    if rank < 1:
        raise ShapeError("the input needs a batch, a channel and at least one spatial axis")
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the kernel shape, strides, dilations and pads must suit {rank} axes")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError("window sizes, strides and dilations must be positive, pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""):
        raise ShapeError(f"auto_pad={auto_pad!r} is not defined")
    return strides, dilations, pads


def _shared_out(padding: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """A total padding as `(before, after)`. `auto_pad` says which end gets an odd element."""
    padding = dim.maximum(padding, 0)
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def _truncated(a: Dim, b: int) -> Dim:
    """The quotient as C gives it, rounded toward zero."""
    return dim.maximum(a, 0) // b - dim.maximum(-a, 0) // b


def _same_padding(
    length: Dim, reach: int, stride: int, auto_pad: str, spare: int = 0
) -> tuple[Dim, Dim]:
    """`(before, after)` for `auto_pad="SAME_*"`, which makes `ceil(length / stride)` outputs.

    With a stride longer than the window, that may take negative padding. As in ORT, the first
    window then starts further in, by half of the elements left over beyond `spare`.
    """
    padding = (dim.ceil_divide(length, stride) - 1) * stride + reach - length
    before, after = _shared_out(padding, auto_pad)
    spare += auto_pad == "SAME_LOWER"
    if stride - reach - spare < 2:
        return before, after
    return before - dim.maximum(-padding - spare, 0) // 2, after


def slide(
    lengths: Sequence[Dim],
    sizes: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> tuple[Window, ...]:
    """A convolution's window on each spatial axis, from ONNX's attributes."""
    rank = len(lengths)
    strides, dilations, pads = _completed(rank, sizes, strides, dilations, pads, auto_pad)
    windows = []
    for axis, (length, size, stride, dilation) in enumerate(
        zip(lengths, sizes, strides, dilations, strict=True)
    ):
        reach = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = dim.ceil_divide(length, stride)
            before, after = _same_padding(length, reach, stride, auto_pad, spare=1)
        else:
            before, after = pads[axis], pads[rank + axis]
            count = (length + before + after - reach) // stride + 1
            require(
                dim.either(dim.less(0, count), dim.both(dim.equal(length, 0), dim.equal(count, 0))),
                *(_MISFIT, reach, length, before, after),
            )
        windows.append(Window(size, stride, dilation, before, after, count))
    return tuple(windows)


def _loose_count(room: Dim, stride: int) -> Dim:
    """`room / stride + 1`, rounded toward zero. `room` is the padded length less the window's."""
    fits = dim.at_most(0, room)
    # The plain form is worth a variant: it is known to equal the size that a convolution gives.
    is_plain = stride == 1 or (not dim.varies(fits) and assume(fits))
    return (room // stride if is_plain else _truncated(room, stride)) + 1


def slide_loosely(
    lengths: Sequence[Dim],
    sizes: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pads_dilation: bool = False,
) -> tuple[Window, ...]:
    """`slide` by the rules of ORT's pooling.

    A window that is too long by less than a stride takes one position, and one that is too long by
    less than two takes none. Automatic padding ignores the dilation, unless `pads_dilation`.
    """
    rank = len(lengths)
    strides, dilations, pads = _completed(rank, sizes, strides, dilations, pads, auto_pad)
    windows = []
    for axis, (length, size, stride, dilation) in enumerate(
        zip(lengths, sizes, strides, dilations, strict=True)
    ):
        reach = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            covered = reach if pads_dilation else size
            before, after = _same_padding(length, covered, stride, auto_pad)
            room = (dim.ceil_divide(length, stride) - 1) * stride + covered - reach
        else:
            before, after = pads[axis], pads[rank + axis]
            room = length + before + after - reach
        if ceil_mode == 1:
            # The last window must start inside the input or its leading padding.
            count = dim.minimum(
                dim.ceil_divide(room, stride) + 1, dim.ceil_divide(length + before, stride)
            )
        else:
            count = _loose_count(room, stride)
        require(dim.at_most(0, count), _MISFIT, reach, length, before, after)
        windows.append(Window(size, stride, dilation, before, after, count))
    return tuple(windows)


def unslide(
    counts: Sequence[Dim],
    sizes: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    extra: Sequence[int] = (),
    wanted: Sequence[int] = (),
) -> tuple[tuple[Window, ...], Shape]:
    """A transposed convolution's windows, and its output's lengths, from its input's (`counts`).

    `extra` is `output_padding`. `wanted` is `output_shape`, which overrides the padding.
    """
    rank = len(counts)
    strides, dilations, pads = _completed(rank, sizes, strides, dilations, pads, auto_pad)
    extra = extra or (0,) * rank
    if len(extra) != rank or min(extra) < 0 or len(wanted) not in (0, rank):
        raise ShapeError(f"output_padding and output_shape must suit {rank} axes")
    windows, lengths = [], []
    for axis, (count, size, stride) in enumerate(zip(counts, sizes, strides, strict=True)):
        covered = (count - 1) * stride + (size - 1) * dilations[axis] + 1 + extra[axis]
        if wanted:
            before, after = _shared_out(covered - wanted[axis], auto_pad)
        elif auto_pad.startswith("SAME"):
            before, after = _shared_out(covered - count * stride, auto_pad)
        else:
            before, after = pads[axis], pads[rank + axis]
        length = wanted[axis] if wanted else covered - before - after
        require(dim.at_most(0, length), "the output would have a length of {}", length)
        windows.append(Window(size, stride, dilations[axis], before, after, count))
        lengths.append(length)
    return tuple(windows), tuple(lengths)
