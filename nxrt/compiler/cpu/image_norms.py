"""Keeps a norm over channels-last images in that layout, however the norm is spelled.

GroupNorm and InstanceNorm reduce rows that are contiguous only with the channels first, and the
former reshapes its input so. Between convolutions, that would transpose the image twice. Instead:

    mean, variance = one pass over the image, with the channels in the lanes  kernels/cpu/moments.py
    y = (image - mean[channel]) * factor[channel] + ...                       in the image's shape
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from nxrt import primitives as p
from nxrt.compiler.cpu.image_layouts import has_channels_last
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered, unrepeated
from nxrt.shape import dim
from nxrt.shape.dim import Shape
from nxrt.shape.guards import assume

_FEWEST_CHANNELS = 4
_MOST_DEPTH = 6
_PART_ELEMENTS, _PART_PIXELS = 1 << 14, 64
"""The least that one item sums. The parts follow from the sizes alone, never from the threads."""


class ChannelSums(NamedTuple):
    """`x -> sums`: the first stage of `kernels/cpu/moments.py`."""


class GroupMoments(NamedTuple):
    """`x, sums -> mean, means, variance, variances`: its second stage."""


def _moments(image: Tensor, by_group: Shape) -> dict[Tensor, Tensor]:
    """The mean and the variance of each group, each with a copy for each channel."""
    (images, channels, *space), x = image.shape, p.move_axis(image, 1, -1)
    part = max(_PART_ELEMENTS // cast(int, channels), _PART_PIXELS)
    shape = images, dim.maximum(dim.product(space) // part, 1), 2, channels
    [sums] = p.call(ChannelSums(), [x], [(DType.float64, shape)])
    kinds = [(image.dtype, by_group), (image.dtype, (images, channels))] * 2
    results = p.call(GroupMoments(), [x, sums], kinds)
    return dict(zip(results[::2], results[1::2], strict=True))


def _mean_of(x: Tensor) -> t.Reduce | None:
    """The sum in `x`, if `x` is a sum divided by its number of terms."""
    if not (isinstance(x, t.Map) and x.op == "divide"):
        return None
    total, count = x.inputs
    if not (isinstance(total, t.Reduce) and total.op == "add" and isinstance(count, t.Fill)):
        return None
    length = dim.product(total.source.shape[axis] for axis in total.axes)
    counts = (cast(t.Fill, p.full((), n, x.dtype)).value for n in (length, dim.maximum(length, 1)))
    return total if count.value in counts else None


def _is_broadcast(x: Tensor) -> bool:
    """Whether `x` only repeats its source along the axes where that has size 1."""
    if not isinstance(x, t.View) or x.rank != x.source.rank:
        return False
    steps = tuple(() if size == 1 else ((d, 1),) for d, size in enumerate(x.source.shape))
    is_whole = all(old in (1, new) for old, new in zip(x.source.shape, x.shape, strict=True))
    return is_whole and x.steps == steps and all(offset == 0 for offset in x.offsets)


@dataclass(frozen=True)
class _Grouped:
    """A tensor of shape `[images, groups, ...]`, which is a reshape of `image`."""

    image: Tensor
    groups: int
    tables: Mapping[Tensor, Tensor]
    """The norm's statistics, each with its `[images, channels]` form."""

    @property
    def _members(self) -> int:
        return cast(int, self.image.shape[1]) // self.groups

    def over_image(self, x: Tensor) -> Tensor | None:
        """An operand of the grouped shape in the image's, if it is the same for every pixel."""
        # The axes that may vary: the images, the groups, and the members of a group.
        leading = 1 if x.shape[1] != self.groups else 2 if x.shape[2] != self._members else 3
        if isinstance(x, t.Fill):
            return replace(x, shape=self.image.shape)
        if any(size != 1 for size in unrepeated(x).shape[leading:]):
            return None
        table = buffered(self._table(x, _MOST_DEPTH), dense_axes=1)
        return p.broadcast_to(p.unsqueeze(table, range(2, self.image.rank)), self.image.shape)

    def _table(self, x: Tensor, depth: int) -> Tensor:
        """`x` as `[images or 1, channels]`. Its maps move there too, and so need one kernel."""
        x = unrepeated(x)
        shape = x.shape[0], self.image.shape[1]
        if x in self.tables:
            return self.tables[x]
        if isinstance(x, t.Map) and depth:
            operands = (p.broadcast_to(self._table(y, depth - 1), shape) for y in x.inputs)
            return replace(x, shape=shape, inputs=tuple(operands))
        by_member = p.broadcast_to(
            p.reshape(x, x.shape[:3]), (shape[0], self.groups, self._members)
        )
        return p.reshape(by_member, shape)


class _Norms:
    """A rule for `rewrite`. It notes what each tensor is, for the tensor's readers."""

    def __init__(self) -> None:
        self._channels_last: set[Tensor] = set()
        self._grouped: dict[Tensor, _Grouped] = {}
        self._centred: dict[Tensor, Tensor] = {}
        self._squared: dict[Tensor, Tensor] = {}
        """These two give the variance, for `x - mean` and for its square."""

    def __call__(self, x: Tensor) -> Tensor | None:
        y = x
        if isinstance(x, t.Reshape) and x.source in self._grouped:
            y = p.reshape(self._grouped[x.source].image, x.shape)
        elif (total := _mean_of(x)) is not None and total.source in self._squared:
            variance = self._squared[total.source]
            y = variance if variance.shape == x.shape else x
        elif isinstance(x, t.Map):
            y = self._centre(x) if x.op == "subtract" else x
            y = self._ungroup(x) if y is x else y
            if x.op == "multiply" and x.source is x.inputs[1] and x.source in self._centred:
                self._squared[y] = self._centred[x.source]
        if has_channels_last(x, self._channels_last):
            self._channels_last.add(y)
        return y

    def _centre(self, x: t.Map) -> Tensor:
        """Replaces the mean, if `x` is an image minus the mean of each group of its channels."""
        rows, spread = x.inputs
        total = _mean_of(spread.source) if _is_broadcast(spread) else None
        image = rows.source if isinstance(rows, t.Reshape) else rows
        if total is None or total.source is not rows or not {rows, image} <= self._channels_last:
            return x
        (images, groups, *rest), channels = total.shape, image.shape[1]
        if not (isinstance(groups, int) and isinstance(channels, int) and groups > 0):
            return x
        fits = images == image.shape[0] and channels % groups == 0 and all(n == 1 for n in rest)
        if not fits or channels < _FEWEST_CHANNELS or x.dtype is not DType.float32:
            return x
        if not assume(dim.less(0, dim.product(image.shape[2:]))):
            return x
        mean, variance = tables = _moments(image, total.shape)
        if rows is not image:
            self._grouped[rows] = _Grouped(image, groups, tables)
        y = self._ungroup(cast(t.Map, rows - mean))
        self._centred[y] = variance
        return y

    def _ungroup(self, x: t.Map) -> Tensor:
        """Moves a map from after the reshape into groups to before it, if its operands allow."""
        first = next((self._grouped[y] for y in x.inputs if y in self._grouped), None)
        if first is None:
            return x
        operands = []
        for y in x.inputs:
            operand = self._grouped[y].image if y in self._grouped else first.over_image(y)
            if operand is None or operand.shape != first.image.shape:
                return x
            operands.append(operand)
        image = replace(x, shape=first.image.shape, inputs=tuple(operands))
        self._channels_last.add(image)
        grouped = p.reshape(image, x.shape)
        self._grouped[grouped] = replace(first, image=image)
        return grouped


def fuse_image_norms(outputs: Sequence[Tensor]) -> list[Tensor]:
    order = walk(outputs)
    convolves = any(isinstance(x, t.Conv) for x in order)
    applies = convolves and any(_mean_of(x) is not None for x in order)
    return rewrite(outputs, _Norms()) if applies else list(outputs)
