"""Packs an ensemble into the tables that `kernels/specs/forests.py` describes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.errors import Decline
from nxrt.kernels.specs.forests import BUCKET, RANKED_ROWS, STREAMS, TABLE, TREE_LANES, leaf_lanes
from nxrt.ops.trees.nodes import Layout, Nodes
from nxrt.primitives.operations import identity_of

_MOST_ELEMENTS = 1 << 28
"""Of any one table, so that an int32 holds its offsets."""
_BYTE = 256
_RANK_TABLES = 2, 4
"""With more tables of ranks to look in, one row is faster if it walks."""


class Weights(NamedTuple):
    """What the leaves give: three arrays of one length."""

    leaf: Array
    target: Array
    value: Array


class Ranked(NamedTuple):
    columns: Array
    bounds: Array
    tests: Array
    across: Array
    ends: Array
    """For each tree, where its tests end in `tests` and in `across`."""
    rank_tables: int


def _check_size(elements: int) -> None:
    if elements > _MOST_ELEMENTS:
        raise Decline(f"a table of its nodes or leaves would hold {elements:,} numbers")


def tested_features(nodes: Nodes, layout: Layout) -> Array:
    """In order. ORT wants the first feature even where there is no branch."""
    features = np.unique(nodes.feature[layout.order[~nodes.is_leaf[layout.order]]])
    return features if features.size else np.zeros(1, np.int64)


def walking_table(nodes: Nodes, layout: Layout, features: Array) -> Array:
    """The records of the roots, then those of each branch's two children.

    A record is a copy of its node, so a node with several parents needs nothing special.
    """
    branches = layout.order[~nodes.is_leaf[layout.order]]
    pairs = np.stack([nodes.outside[branches], nodes.inside[branches]], 1)
    held = np.append(nodes.roots, pairs)
    _check_size(4 * held.size)
    records = np.zeros((nodes.feature.size, 4), nodes.low.dtype)
    records[:, 1] = np.where(nodes.is_leaf, layout.chain, nodes.low)
    records[branches, 0] = features.searchsorted(nodes.feature[branches]) * STREAMS
    records[branches, 2] = nodes.end[branches] - nodes.low[branches]
    records[branches, 3] = 4 * (nodes.roots.size + 2 * np.arange(branches.size))
    table: Array = records[held]
    leaves = np.flatnonzero(nodes.is_leaf[held])
    table[leaves, 3] = 4 * leaves
    return table


def record_ends(nodes: Nodes, layout: Layout) -> Array:
    """For each tree, where the records of its branches' children end."""
    branches = layout.order[~nodes.is_leaf[layout.order]]
    counts = np.bincount(layout.tree[branches], minlength=nodes.roots.size)
    ends: Array = 4 * (nodes.roots.size + 2 * counts.cumsum())
    return ends


def leaf_table(layout: Layout, weights: Weights, combine: str) -> tuple[Array, Array]:
    """Each tree's first target, and each chain's values for as many targets as any tree spans."""
    tree = layout.tree[weights.leaf]
    first = np.full(layout.tree.max() + 1, weights.target.max(initial=0))
    np.minimum.at(first, tree, weights.target)
    column = weights.target - first[tree]
    width = int(column.max(initial=0)) + 1
    lanes = leaf_lanes(width)
    shape = int(layout.chain.max()) + 1, -(-width // lanes) * lanes
    _check_size(shape[0] * shape[1])
    values = np.full(shape, identity_of(combine, DType.float64), weights.value.dtype)
    with np.errstate(all="ignore"):
        getattr(np, combine).at(values, (layout.chain[weights.leaf], column), weights.value)
    return first, values


def _search_table(bounds: Array) -> Array:
    """The last bound of each bucket, then the buckets. The greatest key pads both."""
    padded = np.full(_BYTE, np.iinfo(bounds.dtype).max)
    padded[: bounds.size] = bounds
    buckets = padded[: (bounds.size // BUCKET + 1) * BUCKET]
    return np.append(padded[BUCKET - 1 :: BUCKET], buckets).astype(bounds.dtype)


def _columns_of(low: Array, end: Array) -> Array:
    """Numbers groups of intervals, so that each group has fewer than 256 different ends."""
    # Only an equality or a set has a lower end of its own. The others share one bound, for NaN.
    own_low = np.maximum(low, np.iinfo(low.dtype).min + 1)
    order = np.lexsort((own_low, end))
    own_low, end = own_low[order], end[order]
    is_new = np.append(True, (own_low[1:] != own_low[:-1]) | (end[1:] != end[:-1]))
    room = (_BYTE - 2) // (1 if (own_low == own_low[0]).all() else 2)
    part = np.empty_like(order)
    part[order] = (np.cumsum(is_new) - 1) // room
    return part


def _rank_intervals(nodes: Nodes, branches: Array) -> tuple[Array, Array, Array]:
    """Divides the ends of each feature's intervals among columns, of under 256 bounds each.

    Gives the columns, their bounds, and for each branch its column and its two ends as ranks.
    """
    least = np.iinfo(nodes.low.dtype).min
    feature, low, end = nodes.feature[branches], nodes.low[branches], nodes.end[branches]
    ranked, tables = np.zeros((branches.size, 3), np.int64), list[Array]()
    columns, offset = list[tuple[int, int]](), 0
    order = np.argsort(feature, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(feature[order])) + 1):
        part = _columns_of(low[same], end[same])
        for group in (same[part == number] for number in range(part.max() + 1)):
            ends = np.stack([low[group], end[group]], 1)
            bounds = np.unique(ends[ends != least])
            ranked[group, 0], ranked[group, 1:] = len(columns), bounds.searchsorted(ends, "right")
            columns.append((feature[group[0]], offset))
            tables.append(_search_table(bounds))
            offset += tables[-1].size
    return np.array(columns), np.concatenate(tables), ranked


def _across(tests: Array, tree: Array, counts: Array) -> tuple[Array, Array]:
    """The tests with a tree in each lane, and where each tree's group ends. Zeros do nothing."""
    steps = np.maximum.reduceat(counts, np.arange(0, counts.size, TREE_LANES))
    _check_size(int(steps.sum()) * tests.shape[1] * TREE_LANES)
    across = np.zeros((steps.sum(), tests.shape[1], TREE_LANES), np.int8)
    within = np.arange(tree.size) - (counts.cumsum() - counts)[tree]
    across[(steps.cumsum() - steps)[tree // TREE_LANES] + within, :, tree % TREE_LANES] = tests
    return across, steps.cumsum()[np.arange(counts.size) // TREE_LANES]


def ranking_tables(nodes: Nodes, layout: Layout) -> Ranked | None:
    """None if a tree has more chains than a byte can number, or no tree has a branch."""
    local = layout.chain - layout.chain[nodes.roots][layout.tree]
    branches = layout.order[~nodes.is_leaf[layout.order]]
    if not branches.size or local[layout.order].max() >= _BYTE:
        return None
    columns, bounds, ranked = _rank_intervals(nodes, branches)
    column, low, end = ranked.T
    here = local[branches]
    inside, outside = local[nodes.inside[branches]], local[nodes.outside[branches]]
    # Adding 128 lets a signed comparison, the only one of x86, stand for an unsigned one.
    test = [column, here, inside, _BYTE // 2 - low, end - low - 1 - _BYTE // 2]
    # Where a chain ends in a branch, a test that always holds sends the other rows on.
    jump = [column, here, outside, np.zeros_like(low), np.full_like(low, _BYTE // 2 - 1)]
    is_needed = np.stack([np.ones(branches.size, bool), outside != here], 1)
    fields = np.stack([np.stack(test, 1), np.stack(jump, 1)], 1)[is_needed]
    _check_size(len(columns) * RANKED_ROWS)
    packed = np.ascontiguousarray(fields[:, 1:].astype(np.uint8)).view(np.int32)
    tree = np.repeat(layout.tree[branches], is_needed.sum(1))
    counts = np.bincount(tree, minlength=nodes.roots.size)
    tests = np.hstack([fields[:, :1] * RANKED_ROWS, packed])
    rank_tables = next((n for n in _RANK_TABLES if len(columns) <= n * TABLE), 0)
    across, ends = _across(fields, tree, counts) if rank_tables else (np.zeros(1), 0 * counts)
    return Ranked(columns, bounds, tests, across, np.stack([counts.cumsum(), ends], 1), rank_tables)
