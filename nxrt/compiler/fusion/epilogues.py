"""Fuses a product with its epilogue: the elementwise work that runs on each tile of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from nxrt.compiler.fusion.indexing import Affine, Axis, Loop, count, flatten, leaves, merge_axes
from nxrt.compiler.fusion.nest import make_nest, positions, reject_repeats
from nxrt.compiler.fusion.scalars import Load, MustStore, Scalar, Tile, folds_in, reachable
from nxrt.compiler.fusion.steps import AttentionStep, Epilogue, MatMulStep, Padded, Store
from nxrt.compiler.weights import Packing
from nxrt.dtypes import Array
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor
from nxrt.shape import dim
from nxrt.shape.dim import Shape

Expand = Callable[[Sequence[tuple[Tensor, Sequence[Axis]]]], list[Scalar]]
"""Gives each tensor's element at the given axes, which it may split."""


def _covering_axes(position: Affine, shape: Shape) -> list[Axis] | None:
    """The axes, outermost first, if `position` visits each element of `shape` exactly once."""
    remaining = dict(position.terms)
    axes: list[Axis] = []
    while remaining:
        covered = count(axes)
        axis = next((axis for axis, step in remaining.items() if step == covered), None)
        if axis is None:
            return None
        axes.insert(0, axis)
        del remaining[axis]
    is_whole = position.offset == 0 and count(axes) == dim.product(shape)
    return axes if is_whole else None


def fit_epilogue(store: Store) -> tuple[Tensor, Epilogue] | None:
    """Makes `store` the epilogue of the product that it reads, if any, or raises `MustStore`."""
    tiles = [node for node in reachable([store.value]) if isinstance(node, Tile)]
    if not tiles:
        return None
    if len(tiles) > 1:
        raise MustStore(tiles[0].product, "its reader is already the epilogue of another product")
    if folds_in(store.value):
        raise MustStore(tiles[0].product, "its reader reduces, which an epilogue cannot")
    product, index = tiles[0].product, tiles[0].index
    batch_rank = product.batch_rank if isinstance(product, t.MatMul) else product.rank - 2
    parts: list[list[Loop]] = []
    for part in (slice(batch_rank), slice(batch_rank, -1), slice(-1, None)):
        axes = _covering_axes(flatten(index[part], product.shape[part]), product.shape[part])
        if axes is None:
            raise MustStore(product, "its reader does not take each element exactly once")
        parts.append(merge_axes(axes, [store.position, *positions(store.value)]))
    covered = [axis for loops in parts for loop in loops for axis in loop.axes]
    if len(parts[2]) > 1 or len(covered) != len(store.axes) or set(covered) != set(store.axes):
        raise MustStore(product, "its reader's loops do not follow its rows and columns")
    batch, rows, columns = parts[0], parts[1], parts[2][0] if parts[2] else Loop((Axis(1),))
    reject_repeats(make_nest(store.value, store.position, batch, rows, [columns], columns, 1))
    return product, Epilogue(store, tuple(batch), tuple(rows), columns)


def matmul_step(
    product: t.MatMul,
    epilogue: Epilogue,
    expand: Expand,
    packer: Callable[[Tensor], Callable[[Packing], Array] | None],
) -> MatMulStep:
    """`packer` gives the function that packs a tensor, if it is a constant."""
    a, b, *rest = product.inputs
    constant, tables = packer(b), tuple(filter(None, map(packer, rest)))
    axes = [Axis(size) for size in a.shape]
    batch, depth = axes[: product.batch_rank], axes[a.rank - product.depth_rank :]
    rows = axes[len(batch) : a.rank - len(depth)]
    b_axes = Axis(b.shape[-2]), Axis(b.shape[-1])
    operands = [(a, axes)] if constant else [(a, axes), (b, [*batch, *b_axes])]
    loads = cast(list[Load], expand(operands))
    parts = tuple(leaves(batch)), tuple(leaves(rows)), tuple(leaves(depth))
    return MatMulStep(product, loads[0], constant or loads[1], *parts, b_axes, epilogue, tables)


def attention_step(product: t.Attention, epilogue: Epilogue, expand: Expand) -> AttentionStep:
    query, key, value, logits = product.inputs[:4]
    *batch, queries, depth = (Axis(size) for size in query.shape)
    keys, width = (Axis(size) for size in value.shape[-2:])
    sides = (query, queries, depth), (key, depth, keys), (value, keys, width)
    elements: list[tuple[Tensor, list[Axis]]] = [(x, [*batch, *own]) for x, *own in sides]
    if isinstance(product, t.PackedAttention):
        # A span ends anywhere, so its loops must not rely on what divides the padded length.
        length = dim.select(dim.less(0, queries.size), logits.shape[-1], 0)
        own, spans = (
            [Axis(size) for size in (*logits.shape[:-2], length, length)],
            product.inputs[4],
        )
        elements += [(logits, own), (spans, [Axis(size) for size in spans.shape])]
    else:
        elements.append((logits, [*batch, queries, keys]))
    q, k, v, scaled, *table = cast(list[Load], expand(elements))
    assert not any(x.operands for x in (q, k, v)), "the kernel reads its operands by strides"
    padded = Padded(tuple(leaves(own[:-2])), own[-2], own[-1], table[0]) if table else None
    axes = tuple(leaves(batch)), queries, keys, depth, width
    return AttentionStep(product, q, k, v, scaled, *axes, epilogue, padded)
