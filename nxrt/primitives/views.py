"""Ways to rearrange a tensor. Views copy nothing: they end up as strides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from nxrt.errors import ShapeError
from nxrt.primitives.tensor import Assemble, Buffered, Fill, Reshape, Tensor, View
from nxrt.shape.dim import Dim, bounds, clamp, either, equal, maximum, minimum
from nxrt.shape.guards import require
from nxrt.shape.rules import normalize_axes, normalize_axis, same_size, with_size
from nxrt.shape.window import Window


def view(
    x: Tensor,
    shape: Sequence[Dim],
    steps: Sequence[Mapping[int, Dim]],
    offsets: Sequence[Dim] | None = None,
) -> Tensor:
    """A strided view. Its element at the index `i` is `x[j]`, where for each axis `d` of `x`:

        j[d] = offsets[d] + sum(step * i[axis] for axis, step in steps[d].items())

    So the steps `[{1: 1}, {0: 1}]` transpose a matrix. The caller keeps `j` in range.
    """
    shape, offsets = tuple(shape), tuple(offsets or (0,) * x.rank)
    if isinstance(x, Fill):
        return Fill(x.dtype, shape, (), x.value)
    if isinstance(x, View):
        composed: list[dict[int, Dim]] = [{} for _ in x.steps]
        for total, terms in zip(composed, x.steps, strict=True):
            for middle, outer_step in terms:
                for axis, step in steps[middle].items():
                    total[axis] = total.get(axis, 0) + outer_step * step
        offsets = tuple(
            offset + sum(step * offsets[middle] for middle, step in terms)
            for offset, terms in zip(x.offsets, x.steps, strict=True)
        )
        x, steps = x.source, composed
    kept = tuple(
        tuple((axis, step) for axis, step in sorted(row.items()) if step != 0 and shape[axis] != 1)
        for row in steps
    )
    unmoved = tuple(() if size == 1 else ((axis, 1),) for axis, size in enumerate(shape))
    if shape == x.shape and kept == unmoved and all(offset == 0 for offset in offsets):
        return x
    return View(x.dtype, shape, (x,), offsets, kept)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = normalize_axes(order, x.rank)
    if len(order) != x.rank:
        raise ShapeError(f"{list(order)} is no permutation of {x.rank} axes")
    return view(x, [x.shape[d] for d in order], [{order.index(d): 1} for d in range(x.rank)])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape, added = tuple(shape), len(shape) - x.rank
    if x.shape == shape:
        return x
    require(int(added >= 0), "cannot broadcast {} to {}", x.shape, shape)
    steps: list[dict[int, Dim]] = []
    for axis, size in enumerate(x.shape, added):
        if size not in (1, shape[axis]):
            legal = either(equal(size, shape[axis]), equal(size, 1))
            require(legal, "cannot broadcast {} to {}", x.shape, shape)
        # Whether a symbolic size is 1, and so repeats, shows only at run time.
        steps.append({axis: 1 if size == shape[axis] else 1 - equal(size, 1)})
    return view(x, shape, steps)


def with_shape(x: Tensor, shape: Sequence[Dim], what: str = "an input") -> Tensor:
    """Requires `x` to have this shape, and returns it with its sizes written as in `shape`."""
    details = what, x.shape, tuple(shape)
    require(int(x.rank == len(shape)), "{} has shape {} but must have {}", *details)
    for size, wanted in zip(x.shape, shape, strict=True):
        require(equal(size, wanted), "{} has shape {} but must have {}", *details)
    return crop(x, shape)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Reshapes without a check: `shape` must hold as many elements as `x`."""
    shape = tuple(shape)
    if isinstance(x, Reshape):
        x = x.source
    before, after = ([d for d, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    if isinstance(x, Fill) or [x.shape[d] for d in before] == [shape[d] for d in after]:
        moved = dict(zip(before, after, strict=False))
        return view(x, shape, [{moved[d]: 1} if d in moved else {} for d in range(x.rank)])
    return Reshape(x.dtype, shape, (x,))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank = x.rank + len(axes)
    new, sizes = normalize_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    gone = normalize_axes(axes, x.rank)
    x = with_shape(x, [1 if d in gone else size for d, size in enumerate(x.shape)])
    return reshape(x, [size for d, size in enumerate(x.shape) if d not in gone])


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped so as to broadcast along `axis` of a tensor of this rank."""
    return reshape(x, [x.size if d == axis % rank else 1 for d in range(rank)])


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Tensor:
    """A slice of `length` elements along `axis`. The caller keeps it in range."""
    axis = normalize_axis(axis, x.rank)
    steps = [{d: step if d == axis else 1} for d in range(x.rank)]
    return view(x, with_size(x.shape, axis, length), steps, with_size((0,) * x.rank, axis, start))


def select(x: Tensor, axis: int, index: Dim) -> Tensor:
    """The slice at one index of `axis`, without that axis."""
    return squeeze(narrow(x, axis, index, 1), [axis])


def crop(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The block of this shape that starts at the first element of `x`."""
    return view(x, shape, [{axis: 1} for axis in range(x.rank)])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = normalize_axis(axis, parts[0].rank)
    shape, problem = list(parts[0].shape), f"cannot join shapes {{}} along axis {axis}"
    shapes = [part.shape for part in parts]
    for part in parts:
        require(int(part.rank == len(shape)), problem, shapes)
        for d, size in enumerate(part.shape):
            shape[d] = 0 if d == axis else same_size(shape[d], size, problem, shapes)
    pieces, corners = [], []
    for part in parts:
        if part.shape[axis] != 0:
            pieces.append(with_shape(part, with_size(shape, axis, part.shape[axis])))
            corners.append(tuple(shape[axis] if d == axis else 0 for d in range(len(shape))))
            shape[axis] += part.shape[axis]
    if len(pieces) < 2:
        return pieces[0] if pieces else Fill(parts[0].dtype, tuple(shape), (), 0)
    return Assemble(parts[0].dtype, tuple(shape), tuple(pieces), tuple(corners))


def pad(
    x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | float = 0, dense: bool = False
) -> Tensor:
    """Pads each axis by `(before, after)`, neither negative. `dense` makes it row-major."""
    if all(width == (0, 0) for width in widths):
        return buffered(x, dense_axes=1) if dense else x
    filler = value if isinstance(value, Tensor) else Fill(x.dtype, (), (), value)
    shape = tuple(size + a + b for size, (a, b) in zip(x.shape, widths, strict=True))
    start = tuple(before for before, _ in widths)
    pieces, corners = [x], [start]
    for axis, (before, after) in enumerate(widths):
        for offset, width in ((0, before), (before + x.shape[axis], after)):
            if width != 0:
                pieces.append(broadcast_to(filler, (*x.shape[:axis], width, *shape[axis + 1 :])))
                corners.append((*start[:axis], offset, *(0,) * (x.rank - axis - 1)))
    return Assemble(x.dtype, shape, tuple(pieces), tuple(corners), dense)


def pad_or_crop(
    x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Tensor | float = 0, dense: bool = False
) -> Tensor:
    """`pad`, where a negative count removes elements. No size may end up negative."""
    margins = []
    for axis, (before, after) in enumerate(widths):
        length, total = x.shape[axis], x.shape[axis] + before + after
        if bounds(before)[0] < 0 or bounds(after)[0] < 0:
            first = clamp(-before, 0, length)
            kept = maximum(length + minimum(before, 0) + minimum(after, 0), 0)
            x, before = narrow(x, axis, first, kept), clamp(before, 0, total)
        margins.append((before, total - before - x.shape[axis]))
    return pad(x, margins, value, dense)


def join_blocks(
    lengths: Sequence[Sequence[Dim]],
    block: Callable[[tuple[int, ...]], Tensor],
    dense: bool = False,
) -> Tensor:
    """Like `np.block`. Axis `d` is cut into `lengths[d]`, and `block(cell)` gives each cell."""
    pieces, corners = [], []
    for cell in itertools.product(*(range(len(row)) for row in lengths)):
        pieces.append(block(cell))
        corners.append(tuple(sum(row[:i]) for row, i in zip(lengths, cell, strict=True)))
    if len(pieces) == 1 and not dense:
        return pieces[0]
    shape = tuple(sum(row) for row in lengths)
    return Assemble(pieces[0].dtype, shape, tuple(pieces), tuple(corners), dense)


def sliding_windows(
    x: Tensor,
    first_axis: int,
    windows: Sequence[Window],
    value: Tensor | float = 0,
    dense: bool = False,
) -> Tensor:
    """From `[*outer, *space, *inner]` to `[*outer, *positions, *window, *inner]`, with padding."""
    count, end = len(windows), first_axis + len(windows)
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    steps: list[dict[int, Dim]] = [{d if d < end else d + count: 1} for d in range(x.rank)]
    for axis, window in enumerate(windows, first_axis):
        widths[axis] = maximum(window.before, 0), window.overhang(x.shape[axis])
        # Only where needed: a producer cannot write through a view into the padded buffer.
        if bounds(window.before)[0] < 0:
            skipped = clamp(-window.before, 0, x.shape[axis])
            x = narrow(x, axis, skipped, x.shape[axis] - skipped)
        steps[axis] = {axis: window.stride, axis + count: window.dilation}
    positions, sizes = [w.count for w in windows], [w.size for w in windows]
    shape = (*x.shape[:first_axis], *positions, *sizes, *x.shape[end:])
    return view(pad(x, widths, value, dense), shape, steps)


def buffered(x: Tensor, whole_axes: int = 0, dense_axes: int = 0) -> Tensor:
    """`x`, stored in memory and not fused into its reader. `Buffered` explains the counts."""
    return Buffered(x.dtype, x.shape, (x,), max(whole_axes, dense_axes), dense_axes)


def permutation(x: Tensor) -> tuple[int, ...] | None:
    """If `x` is a transpose: its source's axes in their new order, less those of size 1."""
    if not isinstance(x, View):
        return None
    sources: dict[int, int] = {}
    for d, (size, offset, terms) in enumerate(zip(x.source.shape, x.offsets, x.steps, strict=True)):
        if size != 1:
            if offset != 0 or len(terms) != 1 or terms[0][1] != 1 or x.shape[terms[0][0]] != size:
                return None
            sources[terms[0][0]] = d
    order = tuple(sources[axis] for axis in sorted(sources))
    counts = {len(order), *(sum(size != 1 for size in t.shape) for t in (x, x.source))}
    return order if len(counts) == 1 else None


def is_rearrangement(x: Tensor) -> bool:
    """Whether `x` holds each element of its source exactly once."""
    return isinstance(x, Reshape | Buffered) or permutation(x) is not None


def fixed_shape(x: Tensor) -> tuple[int, ...] | None:
    return cast(tuple[int, ...], x.shape) if all(isinstance(n, int) for n in x.shape) else None


def is_fixed(x: Tensor) -> bool:
    """Whether its shape and all its own numbers are the same in every run."""
    numbers: list[object] = list(x.shape)
    if isinstance(x, View):
        numbers += [*x.offsets, *(step for terms in x.steps for _, step in terms)]
    elif isinstance(x, Assemble):
        numbers += [start for corner in x.corners for start in corner]
    elif isinstance(x, Fill):
        numbers.append(x.value)
    return all(isinstance(number, int | float) for number in numbers)


def before_views(x: Tensor) -> Tensor:
    """The tensor that a chain of views and reshapes starts from."""
    while isinstance(x, View | Reshape):
        x = x.source
    return x


def unrepeated(x: Tensor) -> Tensor:
    """`x` with a size of 1 on each axis along which it is plainly broadcast."""
    if not isinstance(x, View):
        return x
    varying = {axis for terms in x.steps for axis, _ in terms}
    return crop(x, [size if d in varying or size == 0 else 1 for d, size in enumerate(x.shape)])
