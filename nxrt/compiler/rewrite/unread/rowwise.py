"""Row-wise primitives: those that give some rows of their result from the same rows of an input."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nxrt import primitives as p
from nxrt.compiler.rewrite.unread.picks import Rows
from nxrt.primitives import tensor as t
from nxrt.primitives.blocks import BlockMatMul, Dequantized
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import before_views
from nxrt.shape import dim
from nxrt.shape.rules import with_size

Needs = list[Rows | None]
"""The rows of each input. None stands for all of them."""

_FEW_COLUMNS = 8
"""A product picks at most this fraction of its columns, since those weights are packed apart."""


def _of_view(x: t.View, rows: Rows) -> Needs | None:
    found = [(d, terms) for d, terms in enumerate(x.steps) if any(a in rows.axes for a, _ in terms)]
    if not found:
        return [None]
    axes = [axis for axis in rows.axes if x.shape[axis] != 1]
    source_axes = range(found[0][0], found[-1][0] + 1)
    whole = [(0, ((axis, 1),), x.shape[axis]) for axis in axes]
    read = [(x.offsets[d], x.steps[d], x.source.shape[d]) for d in source_axes]
    if [each for each in read if each[2] != 1] != whole:
        return None
    return [dataclasses.replace(rows, axes=source_axes)]


def _of_matmul(x: t.MatMul, rows: Rows) -> Needs | None:
    if x.batch_rank <= rows.axes.start and rows.axes.stop < x.rank:
        return [rows, None]
    weights, pick = x.inputs[1], rows.pick
    numbers = pick.start, pick.step, pick.count, pick.total
    indexing = [] if pick.indices is None else walk([pick.indices])
    if (
        type(x) is t.MatMul
        and rows.axes.start == x.rank - 1
        and isinstance(before_views(weights), t.Constant)
        and all(isinstance(number, int) for number in numbers)
        and dim.known_at_most(_FEW_COLUMNS * pick.count, pick.total)
        and not any(isinstance(y, t.Input) for y in indexing)
    ):
        return [None, rows.moved_to(weights.rank - 1)]
    return None


def needs_of(x: Tensor, rows: Rows) -> Needs | None:
    """What `rows` of `x` need of its inputs. None if `x` must be computed whole."""
    if 0 in x.shape or (isinstance(x, t.Map) and x.op == "check"):
        return None
    if type(x) in (t.Map, Dequantized, t.Buffered, t.Fill):
        return [rows] * len(x.inputs)
    if type(x) is t.Reduce:
        return [rows] if set(x.axes).isdisjoint(rows.axes) else None
    if type(x) is t.View:
        return _of_view(x, rows)
    if type(x) is t.Reshape:
        return [moved] if (moved := rows.before_reshape(x)) else None
    if type(x) is t.Assemble:
        span = slice(rows.axes.start, rows.axes.stop)
        pieces = zip(x.inputs, x.corners, strict=True)
        spans = all(y.shape[span] == x.shape[span] and set(at[span]) == {0} for y, at in pieces)
        return [rows] * len(x.inputs) if spans else None
    if isinstance(x, t.MatMul) and type(x) in (t.MatMul, BlockMatMul) and x.depth_rank == 1:
        return _of_matmul(x, rows)
    # Its masks are read through strides, which only a slice of the queries keeps.
    queries = Rows(rows.pick, range(x.rank - 2, x.rank - 1))
    if type(x) is t.Attention and rows == queries and rows.pick.indices is None:
        return [rows, None, None, None]
    return None


def _logits_of(logits: Tensor, rows: Rows) -> Tensor:
    """What depends on the scores is a map, or regroups the batch. The rest is sliced."""
    pick = rows.pick
    narrowed: dict[Tensor, Tensor] = {}

    def of(x: Tensor) -> Tensor:
        return narrowed[x] if x in narrowed else p.narrow(x, -2, pick.start, pick.count, pick.step)

    for x in walk([logits], stop=lambda x: isinstance(x, t.Buffered)):
        if isinstance(x, t.Scores) or any(source in narrowed for source in x.inputs):
            shape, inputs = with_size(x.shape, x.rank - 2, pick.count), tuple(map(of, x.inputs))
            if isinstance(x, t.View):
                narrowed[x] = p.view(inputs[0], shape, [dict(terms) for terms in x.steps])
            else:
                narrowed[x] = dataclasses.replace(x, shape=shape, inputs=inputs)
    return of(logits)


def narrowed(x: Tensor, rows: Rows, needs: Needs, inputs: Sequence[Tensor]) -> Tensor:
    """Only `rows` of `x`, from inputs that hold only the rows in `needs`."""
    shape = rows.shape_of(x)
    if isinstance(x, t.View):
        steps = [dict(terms) for terms in x.steps]
        if (need := needs[0]) is not None:
            steps[need.axes.start : need.axes.stop] = [{} for _ in need.axes]
            steps[need.axes[-1]] = {rows.axes[-1]: 1}
        return p.view(inputs[0], shape, steps, x.offsets)
    if isinstance(x, t.Reshape):
        return p.reshape(inputs[0], shape)
    if isinstance(x, Dequantized):
        return t.Map(x.dtype, shape, tuple(inputs), x.op, x.detail)
    if isinstance(x, t.Attention):
        inputs = *inputs[:3], _logits_of(inputs[3], rows)
    return dataclasses.replace(x, shape=shape, inputs=tuple(inputs))
