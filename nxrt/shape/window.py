"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape
from nxrt.shape.guards import require


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    """The padding that the op asks for. With `ceil_mode` the last window may pass it."""
    count: Dim
    """How many positions it takes."""

    @property
    def reach(self) -> int:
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
    padding = dim.maximum(padding, 0)
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def slide(
    lengths: Sequence[Dim],
    sizes: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """One window for each spatial axis, from ONNX's attributes."""
    rank = len(lengths)
    strides, dilations, pads = _completed(rank, sizes, strides, dilations, pads, auto_pad)
    windows = []
    for axis, (length, size, stride, dilation) in enumerate(
        zip(lengths, sizes, strides, dilations, strict=True)
    ):
        reach = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = dim.ceil_divide(length, stride)
            before, after = _shared_out((count - 1) * stride + reach - length, auto_pad)
        else:
            before, after = pads[axis], pads[rank + axis]
            room = length + before + after - reach
            count = (dim.ceil_divide(room, stride) if ceil_mode else room // stride) + 1
            if ceil_mode:
                # The last window must start inside the input or its leading padding.
                count = dim.minimum(count, dim.ceil_divide(length + before, stride))
            require(
                dim.either(dim.less(0, count), dim.both(dim.equal(length, 0), dim.equal(count, 0))),
                "a window of {} does not fit a length of {} padded by {} and {}",
                *(reach, length, before, after),
            )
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
    """The reverse of `slide`: windows that take `counts` positions, and the lengths they cover.

    `extra` lengthens each axis at its end. `wanted` sets the lengths, and so the padding.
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
