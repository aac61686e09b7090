"""Holds tied embeddings once: a lookup reads the panels of the product that has the same weights.

A decoder's last product is often with its table of embeddings, transposed. ORT folds the Transpose
before nxrt sees the graph, so the two are compared by value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from nxrt import primitives as p
from nxrt.compiler.cpu.gemm.blocking import fitting_tile
from nxrt.compiler.cpu.gemm.blockwise import Blockwise, panel_width
from nxrt.compiler.cpu.gemm.experts import in_panels
from nxrt.compiler.rewrite.rules import rewrite, with_inputs
from nxrt.compiler.weights import constant_keys
from nxrt.dtypes import DType
from nxrt.primitives import tensor as t
from nxrt.primitives.tensor import Tensor, walk
from nxrt.primitives.views import is_rearrangement
from nxrt.target import Target

FEWEST_ELEMENTS = 1 << 20
"""A smaller table is not worth the slower lookup."""
_PIECE_ROWS = 64


def _initializer(x: Tensor) -> t.Constant | None:
    while is_rearrangement(x):
        x = x.source
    return x if isinstance(x, t.Constant) else None


def _is_lookup(x: Tensor) -> bool:
    """In a large table that would be copied. A mapped one takes no memory until it is read."""
    table = _initializer(x.source) if isinstance(x, t.Take) and x.source.rank == 2 else None
    if table is None or table.data.share or cast(int, table.size) < FEWEST_ELEMENTS:
        return False
    return x not in constant_keys(walk([x]))


def _layout(x: Tensor, target: Target) -> tuple[int, int] | None:
    """The width and the group of the panels that a product's weights will be in."""
    if isinstance(x, Blockwise):
        return panel_width(x.source.dtype, target), 4
    is_plain = isinstance(x, t.MatMul) and type(x) is t.MatMul and target.precision == "f32"
    if is_plain and all(operand.dtype is DType.float32 for operand in x.inputs):
        return fitting_tile(target, x.dtype, x.shape[-1], x.dtype).tile_columns(x.dtype), 1
    return None


def _are_tied(weights: Tensor, table: Tensor) -> bool:
    if (weights.dtype, weights.shape) != (table.dtype, table.shape[::-1]):
        return False
    if _initializer(weights) is None:
        return False
    ours, theirs = (p.value_of(x).view(x.dtype.unsigned.storage) for x in (weights, table))
    pieces = (slice(at, at + _PIECE_ROWS) for at in range(0, len(theirs), _PIECE_ROWS))
    return all(np.array_equal(ours[:, rows].T, theirs[rows]) for rows in pieces)


def _from_panels(lookup: Tensor, weights: Tensor, width: int, group: int) -> Tensor:
    column, k = lookup.inputs[1:]
    lines = [k / group, p.apply("fmod", k, group)] if group > 1 else [k, p.full((), 0, k.dtype)]
    indices = [column / width, lines[0], p.apply("fmod", column, width), lines[1]]
    return p.cast(p.take(in_panels(weights, width, group), indices), lookup.dtype)


def tie_embeddings(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    order = walk(outputs)
    tied: dict[Tensor, tuple[t.Tied, int, int]] = {}
    """By the lookup's table, and by the product's weights."""
    for table in (x.source for x in order if _is_lookup(x)):
        for x in order:
            if (layout := _layout(x, target)) and _are_tied(weights := x.inputs[1], table):
                both = weights, p.transpose(table, (1, 0))
                new = t.Tied(weights.dtype, weights.shape, both), *layout
                tied[table] = tied.setdefault(weights, new)
                break

    def rule(x: Tensor) -> Tensor | None:
        if isinstance(x, t.MatMul) and x.inputs[1] in tied:
            return with_inputs(x, (x.source, tied[x.inputs[1]][0], *x.inputs[2:]))
        return _from_panels(x, *tied[x.source]) if _is_lookup(x) and x.source in tied else None

    return rewrite(outputs, rule) if tied else list(outputs)
