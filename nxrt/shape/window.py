"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nxrt.errors import ShapeError
from nxrt.shape import dim
from nxrt.shape.dim import Dim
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
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * (2 * rank)
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the kernel shape, strides, dilations and pads must suit {rank} axes")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError("window sizes, strides and dilations must be positive, pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""):
        raise ShapeError(f"auto_pad={auto_pad!r} is not defined")

    windows = []
    for axis, (length, size, stride, dilation) in enumerate(
        zip(lengths, sizes, strides, dilations, strict=True)
    ):
        reach = (size - 1) * dilation + 1
        before: Dim
        after: Dim
        if auto_pad.startswith("SAME"):
            count = dim.ceil_divide(length, stride)
            total = dim.maximum((count - 1) * stride + reach - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[rank + axis])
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
