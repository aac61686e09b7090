"""Reads the two ways in which ONNX lists an ensemble's nodes and leaves, and checks the lists."""

from __future__ import annotations

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.errors import Decline, Malformed
from nxrt.graph import Initializer, LongList
from nxrt.ops.trees.nodes import Mode, Nodes, as_intervals
from nxrt.ops.trees.tables import Weights

Integers = tuple[int, ...] | LongList
Floats = tuple[float, ...] | LongList

_MASK_BITS = 31


def integers(values: Integers) -> Array:
    return np.asarray(values, np.int64)


def floats(listed: Floats, tensor: Initializer | None, dtype: DType, name: str) -> Array:
    """An attribute that is either a list of float32 or a tensor, which may be of float64."""
    if tensor is None:
        return np.asarray(listed, np.float32).astype(dtype.storage)
    if len(listed) or tensor.dtype.compute is not dtype or tensor.dtype.is_raw_bits:
        raise Decline(f"{name} must be given once, and as a tensor only in the input's type")
    return tensor.read().astype(dtype.storage).ravel()


def _check_lengths(what: str, *lists: Array) -> None:
    if len({x.size for x in lists}) > 1:
        raise Malformed(f"the lists of its {what} differ in length: {[x.size for x in lists]}")


def _tracks_true(flags: Integers, count: int) -> Array:
    """ORT reads a list that ends early as if zeros followed."""
    return np.pad(integers(flags)[:count] == 1, (0, max(count - len(flags), 0)))


def _modes(names: tuple[str, ...] | LongList) -> Array:
    words, codes = (
        (names.words or (), names.values.read())
        if isinstance(names, LongList)
        else (names, np.arange(len(names)))
    )
    if unknown := set(words) - (Mode.__members__.keys() - {"BRANCH_MEMBER"}):
        raise Decline(f"it has the unknown mode {min(unknown)!r}")
    modes: Array = np.array([Mode[word] for word in words], np.uint8)[codes]
    return modes


class NodeIds:
    """Finds nodes by their tree's id and their own."""

    def __init__(self, trees: Array, nodes: Array, thresholds: Array) -> None:
        self._thresholds, joined = thresholds, self._joined(trees, nodes)
        self._order = np.argsort(joined, kind="stable")
        self._sorted = joined[self._order]
        if (twice := self._order[1:][np.diff(self._sorted) == 0]).size:
            raise Malformed(f"tree {trees[twice[0]]} has two nodes with the id {nodes[twice[0]]}")

    @staticmethod
    def _joined(trees: Array, nodes: Array) -> Array:
        if max(np.abs(x).max(initial=0) for x in (trees, nodes)) >= 2**31:
            raise Malformed("the id of a tree or of a node does not fit 32 bits")
        joined: Array = (trees << 32) + nodes
        return joined

    def positions(self, trees: Array, nodes: Array) -> Array:
        wanted = self._joined(trees, nodes)
        found = np.minimum(self._sorted.searchsorted(wanted), self._sorted.size - 1)
        if (missing := np.flatnonzero(self._sorted[found] != wanted)).size:
            raise Malformed(f"tree {trees[missing[0]]} has no node {nodes[missing[0]]}")
        return self._order[found]

    def weights(
        self, count: int, trees: Integers, nodes: Integers, targets: Integers, values: Array
    ) -> Weights:
        """With a `count` of one target, ORT takes the threshold of a leaf that has no weight."""
        tree, node, target = map(integers, (trees, nodes, targets))
        _check_lengths("weights", tree, node, target, values)
        weights = Weights(self.positions(tree, node), target, values)
        if count != 1:
            return weights
        bare = np.flatnonzero(np.bincount(weights.leaf, minlength=self._order.size) == 0)
        return Weights(*map(np.append, weights, (bare, 0 * bare, self._thresholds[bare])))


def nodes_by_id(
    dtype: DType,
    *,
    nodes_treeids: Integers,
    nodes_nodeids: Integers,
    nodes_modes: tuple[str, ...] | LongList,
    nodes_featureids: Integers,
    nodes_truenodeids: Integers,
    nodes_falsenodeids: Integers,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Initializer | None = None,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Initializer | None = None,
) -> tuple[Nodes, NodeIds]:
    """The form of the classifier and the regressor. A tree's first node is its root."""
    tree, node, feature = map(integers, (nodes_treeids, nodes_nodeids, nodes_featureids))
    true, false, mode = (
        integers(nodes_truenodeids),
        integers(nodes_falsenodeids),
        _modes(nodes_modes),
    )
    threshold = floats(nodes_values, nodes_values_as_tensor, dtype, "nodes_values")
    _check_lengths("nodes", tree, node, mode, feature, true, false, threshold)
    if not tree.size:
        raise Decline("it has no tree")
    ids, is_leaf = NodeIds(tree, node, threshold), mode == Mode.LEAF
    true, false = (ids.positions(tree, np.where(is_leaf, node, x)) for x in (true, false))
    roots = np.flatnonzero(np.diff(tree, prepend=tree[0] - 1))
    tracks_true = _tracks_true(nodes_missing_value_tracks_true, tree.size)
    return as_intervals(roots, mode, feature, threshold, tracks_true, (true, false)), ids


def _check_within(positions: Array, count: int, what: str) -> None:
    if (bad := positions[(positions < 0) | (positions >= count)]).size:
        raise Malformed(f"it has no {what} {bad[0]}")


def _members(mode: Array, threshold: Array, values: Array) -> tuple[Array, Array, Array]:
    """The ranges of each set, for `as_intervals`. A set's first value becomes its threshold.

    ORT truncates a feature before it looks in a set of integers that is no mask of 31 bits.
    """
    owners, is_end = np.flatnonzero(mode == Mode.BRANCH_MEMBER), np.isnan(values)
    number = np.cumsum(is_end) - is_end
    if owners.size > (number[-1] + 1 if values.size else 0):
        raise Malformed(f"membership_values lacks some of its {owners.size} sets")
    is_first, is_used = np.append(True, is_end)[:-1], number < owners.size
    threshold[owners] = values[is_first & is_used]
    is_first, number, values = (x[is_used & ~is_end] for x in (is_first, number, values))
    is_whole = (values == np.trunc(values)) & (abs(values) < 2**31)
    is_wide = (values < 0) | (values >= _MASK_BITS)
    truncates = np.isin(number, number[is_wide]) & ~np.isin(number, number[~is_whole])
    with np.errstate(over="ignore"):
        first = np.where(truncates & (values <= 0), np.nextafter(values - 1, values), values)
        last = np.where(truncates & (values >= 0), np.nextafter(values + 1, values), values)
    is_further = truncates | ~is_first
    return owners[number[is_further]], first[is_further], last[is_further]


def nodes_by_position(
    dtype: DType,
    *,
    tree_roots: Integers,
    nodes_modes: Initializer,
    nodes_featureids: Integers,
    nodes_splits: Initializer,
    nodes_truenodeids: Integers,
    nodes_trueleafs: Integers,
    nodes_falsenodeids: Integers,
    nodes_falseleafs: Integers,
    leaf_targetids: Integers,
    leaf_weights: Initializer,
    membership_values: Initializer | None = None,
    nodes_missing_value_tracks_true: Integers = (),
    nodes_hitrates: Initializer | None = None,
) -> tuple[Nodes, Weights]:
    """The form of `TreeEnsemble`. Its trees may share a leaf, so each edge to one gets a copy."""
    roots, feature, target = map(integers, (tree_roots, nodes_featureids, leaf_targetids))
    mode, threshold = nodes_modes.read().ravel(), floats((), nodes_splits, dtype, "nodes_splits")
    value = floats((), leaf_weights, dtype, "leaf_weights")
    edges = nodes_truenodeids, nodes_falsenodeids, nodes_trueleafs, nodes_falseleafs
    _check_lengths("nodes", mode, feature, threshold, *map(integers, edges))
    _check_lengths("leaves", target, value)
    if not roots.size:
        raise Decline("it has no tree")
    if mode.dtype != np.uint8 or (mode > Mode.BRANCH_MEMBER).any():
        raise Decline("nodes_modes must hold bytes from 0 to 6")
    children, flags = np.stack(list(map(integers, edges))).reshape(2, 2, -1)
    to_leaf, count = flags != 0, mode.size
    leaves = children[to_leaf]
    _check_within(np.append(roots, children[~to_leaf]), count, "node")
    _check_within(leaves, value.size, "leaf")
    children[to_leaf] = added = count + np.arange(leaves.size)
    members = _members(mode, threshold, floats((), membership_values, dtype, "membership_values"))
    tracks_true = _tracks_true(nodes_missing_value_tracks_true, count)
    feature, threshold, tracks_true, true, false = (
        np.pad(x, (0, leaves.size)) for x in (feature, threshold, tracks_true, *children)
    )
    mode = np.pad(mode, (0, leaves.size), constant_values=Mode.LEAF)
    nodes = as_intervals(roots, mode, feature, threshold, tracks_true, (true, false), members)
    return nodes, Weights(added, target[leaves], value[leaves])
