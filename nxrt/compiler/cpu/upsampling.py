"""Lets the two ways to enlarge an image between convolutions fuse with their neighbours.

Nearest-neighbour upsampling is a reshape of a broadcast. Its reader can inline that only if it can
split its own loops, which free sizes prevent. An indexed load always fuses:

    y[n, c, i, j] = x[n, c, i >> 1, j >> 1]

A transposed convolution is assembled from one product for each phase of its stride. The bias, norm
and activation that follow would take another pass, so they move into each product's epilogue:

    f(assemble(a, b), scale[c]) = assemble(f(a, scale[c]), f(b, scale[c]))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from nxrt import primitives as p
from nxrt.compiler.cpu.image_layouts import has_channels_last
from nxrt.compiler.fusion.materialize import find_consumers
from nxrt.compiler.rewrite.rules import rewrite
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import buffered, unrepeated

_FEWEST_CHANNELS = 8


def _before_repeats(x: Tensor) -> Tensor | None:
    """The image whose pixels `x` repeats, each a power of two times along each axis."""
    if not (isinstance(x, t.Reshape) and isinstance(pairs := x.source, t.View)):
        return None
    sizes, factors = pairs.shape[::2], pairs.shape[1::2]
    if pairs.rank != 2 * x.rank or factors[:2] != (1, 1):
        return None
    if not all(isinstance(n, int) and n > 0 and n.bit_count() == 1 for n in factors):
        return None
    if any(axis % 2 for terms in pairs.steps for axis, _ in terms):
        return None
    if x.shape != tuple(size * n for size, n in zip(sizes, factors, strict=True)):
        return None
    return p.view(pairs, sizes, [{} if d % 2 else {d // 2: 1} for d in range(pairs.rank)])


def _as_indexed_load(x: Tensor) -> Tensor:
    image = _before_repeats(x)
    assert image is not None
    factors = cast(tuple[int, ...], x.source.shape[1::2])
    shifts = {d: n.bit_length() - 1 for d, n in enumerate(factors) if n != 1}
    indices = {d: p.apply("right_shift", p.iota(x.shape[d], d, x.rank), shifts[d]) for d in shifts}
    return p.take_along(image, indices)


def _repeats_between_convolutions(order: list[Tensor]) -> set[Tensor]:
    """With the channels first, or few of them, an indexed load would have to gather."""
    convolved = set(walk(x for x in order if isinstance(x, t.Conv)))
    channels_last: set[Tensor] = set()
    found = set()
    for x in order:
        image = _before_repeats(x) if x in convolved else None
        if image is None:
            is_last = has_channels_last(x, channels_last)
        else:
            is_last = image in channels_last or has_channels_last(image, channels_last)
            if is_last and isinstance(x.shape[1], int) and x.shape[1] >= _FEWEST_CHANNELS:
                found.add(x)
        if is_last:
            channels_last.add(x)
    return found


def _phases_of(x: Tensor) -> t.Assemble | None:
    """What `x` is a view of, if its channels are the last axis there and whole in every piece."""
    if not isinstance(x, t.View) or x.rank < 3 or x.steps[-1:] != (((1, 1),),):
        return None
    whole = x.source.source if isinstance(x.source, t.Reshape) else x.source
    if not (isinstance(whole, t.Assemble) and whole.dense and whole.rank >= 4):
        return None
    lengths = {y.shape[-1] for y in (x.source, whole, *whole.inputs)}
    return whole if lengths == {x.shape[1]} else None


def _is_by_channel(x: Tensor) -> bool:
    varying = [d for d, size in enumerate(unrepeated(x).shape) if size != 1]
    return isinstance(x, t.Fill) or (isinstance(x, t.View) and varying in ([], [1]))


def _ends_of_epilogues(order: list[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """For each assembly of phases, the last map that all its readers lead to."""
    roots = {x: x for x in order if _phases_of(x) is not None and not _is_by_channel(x)}
    if not roots:
        return set()
    for x in order:
        if isinstance(x, t.Map) and x.op != "check":
            found = {roots.get(y) for y in x.inputs if not _is_by_channel(y)}
            if len(found) == 1 and (root := found.pop()) is not None:
                roots[x] = root
    consumers, ends = find_consumers(order), dict[Tensor, Tensor]()
    for x in reversed([x for x in order if x in roots]):
        further = {ends[y] if roots.get(y) is roots[x] else x for y in consumers[x]}
        ends[x] = further.pop() if len(further) == 1 and x not in outputs else x

    def is_private(x: Tensor) -> bool:
        is_sole = len(consumers[x.source]) == 1 and x.source not in outputs
        return is_sole and (isinstance(x.source, t.Assemble) or is_private(x.source))

    return {ends[x] for x in set(roots.values()) if ends[x] is not x and is_private(x)}


def _over_piece(operand: Tensor, piece: Tensor) -> Tensor:
    """The table repeats for each phase of the last axis, so that the columns stay one loop."""
    if isinstance(operand, t.Fill):
        return replace(operand, shape=piece.shape)
    table = unrepeated(operand)
    table = p.reshape(table, [table.size])
    if table.size != 1:
        table = buffered(p.broadcast_to(table, piece.shape[-2:]), dense_axes=2)
    return p.broadcast_to(table, piece.shape)


def _into_phases(end: Tensor) -> Tensor:
    maps = walk([end], stop=lambda x: not isinstance(x, t.Map))
    [root] = {
        y for x in maps for y in x.inputs if _phases_of(y) is not None and not _is_by_channel(y)
    }
    whole = _phases_of(root)
    assert whole is not None
    pieces = []
    for piece in whole.inputs:
        moved = {root: piece}
        for x in maps:
            inputs = (moved[y] if y in moved else _over_piece(y, piece) for y in x.inputs)
            moved[x] = replace(x, shape=piece.shape, inputs=tuple(inputs))
        pieces.append(moved[end])
    y = p.reshape(replace(whole, dtype=end.dtype, inputs=tuple(pieces)), root.source.shape)
    return replace(root, dtype=end.dtype, inputs=(y,))


def fuse_upsampling(outputs: Sequence[Tensor]) -> list[Tensor]:
    order = walk(outputs)
    if not any(isinstance(x, t.Conv) for x in order):
        return list(outputs)
    if repeats := _repeats_between_convolutions(order):
        outputs = rewrite(outputs, _as_indexed_load, only=repeats)
        order = walk(outputs)
    ends = _ends_of_epilogues(order, outputs)
    return rewrite(outputs, _into_phases, only=ends) if ends else list(outputs)
