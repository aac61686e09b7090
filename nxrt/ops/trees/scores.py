"""Asks for an ensemble's kernel, and tells which targets any leaf has given a value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nxrt import primitives as p
from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, Malformed
from nxrt.ops.trees import tables
from nxrt.ops.trees.nodes import Layout, Nodes, distinct, lay_out
from nxrt.ops.trees.tables import Weights
from nxrt.primitives import Tensor, calls
from nxrt.shape import dim
from nxrt.shape.guards import require

_MOST_TARGETS = 1 << 24


class Scores(NamedTuple):
    totals: Tensor
    """`[rows, targets]`. Where no leaf gave a value, it holds the identity of the operation."""
    given: Tensor | Array
    """Where a leaf did give one: as `totals`, or a NumPy vector if all rows are alike."""

    def given_tensor(self) -> Tensor:
        return self.given if isinstance(self.given, Tensor) else p.constant(self.given[None])

    def or_else(self, values: Tensor, missing: float) -> Tensor:
        if not isinstance(self.given, Tensor) and self.given.all():
            return values
        return p.where(self.given_tensor(), values, missing)


def _reached(weights: Weights, nodes: Nodes, layout: Layout, targets: int) -> Weights:
    """Old converters put weights on branches too, which ORT ignores."""
    if not 0 < targets <= _MOST_TARGETS:
        raise Decline(f"it has {targets} targets")
    is_used = nodes.is_leaf[weights.leaf] & (layout.tree[weights.leaf] >= 0)
    weights = Weights(*(x[is_used] for x in weights))
    if (is_bad := (weights.target < 0) | (weights.target >= targets)).any():
        raise Malformed(f"a leaf names target {weights.target[is_bad][0]}, but there are {targets}")
    if targets == 1 and np.bincount(weights.leaf).max(initial=0) > 1:
        raise Decline("runtimes disagree on a leaf with several weights for the only target")
    return weights


def _always_given(weights: Weights, nodes: Nodes, layout: Layout, targets: int) -> Array | None:
    """For each target, whether all leaves of some tree name it. None if only some leaves do."""
    leaf, target = np.divmod(distinct(weights.leaf * targets + weights.target), targets)
    pairs, counts = np.unique(layout.tree[leaf] * targets + target, return_counts=True)
    leaf_counts = np.bincount(layout.tree[nodes.is_leaf & (layout.tree >= 0)])
    always = np.zeros(targets, bool)
    always[pairs[counts == leaf_counts[pairs // targets]] % targets] = True
    return always if always[target].all() else None


def _check_features(x: Tensor, features: Array) -> None:
    lowest, highest, count = int(features[0]), int(features[-1]), x.shape[1]
    if lowest < 0 or highest >= (count if isinstance(count, int) else 2**31):
        feature = lowest if lowest < 0 else highest
        raise Malformed(f"a branch tests feature {feature}, but the input has {count}")
    require(
        dim.less(highest, count), "a branch tests feature {}, but the input has {}", highest, count
    )


def _totals(
    x: Tensor, nodes: Nodes, layout: Layout, weights: Weights, targets: int, combine: str
) -> Tensor:
    _check_features(x, features := tables.tested_features(nodes, layout))
    first, values = tables.leaf_table(layout, weights, combine)
    unused, ranked = np.zeros(1, nodes.low.dtype), tables.ranking_tables(nodes, layout)
    columns, bounds, tests, across, ends, rank_tables = ranked or tables.Ranked(
        unused, unused, unused, unused, np.stack([tables.record_ends(nodes, layout)] * 2, 1), 0
    )
    records = unused if rank_tables else tables.walking_table(nodes, layout, features)
    trees = np.column_stack([first, layout.chain[nodes.roots], ends])
    inputs = [
        *(x, p.constant(features, DType.int32), p.constant(records)),
        *(p.constant(trees, DType.int32), p.constant(values)),
        *(p.constant(columns, DType.int32), p.constant(bounds)),
        *(p.constant(tests, DType.int32), p.constant(across, DType.int8)),
    ]
    operation = calls.Forest(combine, ranked is not None, rank_tables)
    return p.call(operation, inputs, [(x.dtype, (x.shape[0], targets))])[0]


def scores_of(x: Tensor, nodes: Nodes, weights: Weights, targets: int, combine: str) -> Scores:
    """`combine` is "add", "minimum" or "maximum"."""
    layout = lay_out(nodes)
    weights = _reached(weights, nodes, layout, targets)
    always = _always_given(weights, nodes, layout, targets)
    if always is not None:
        return Scores(_totals(x, nodes, layout, weights, targets, combine), always)
    # Each target gets a neighbour, which is positive (for a minimum, negative) once it is named.
    mark = -1 if combine == "minimum" else 1
    marked = Weights(
        np.tile(weights.leaf, 2),
        np.append(2 * weights.target, 2 * weights.target + 1),
        np.append(weights.value, np.full_like(weights.value, mark)),
    )
    both = _totals(x, nodes, layout, marked, 2 * targets, combine)
    totals, marks = (p.narrow(both, 1, start, targets, 2) for start in (0, 1))
    return Scores(totals, marks * mark > 0)
