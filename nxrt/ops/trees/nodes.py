"""Turns the branches of any ensemble into one kind, and checks that they form trees.

A float's *key* is an integer that sorts as the float does. Both zeros have the key 0, and every
NaN has the least integer. Each branch then asks whether a key lies in an interval:

    x <= t           least + 1 <= key < key(t) + 1
    x <= t, or NaN   least     <= key < key(t) + 1
    x > t            the line above, with the children exchanged
    x in {a, b}      key(a) <= key < key(a) + 1, or else a second branch for b
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nxrt.dtypes import Array
from nxrt.errors import Decline, Malformed


class Mode(IntEnum):
    """With the numbers that `TreeEnsemble` gives them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass
class Nodes:
    """Each array but `roots` has an element for each node. Children and roots are positions."""

    roots: Array
    is_leaf: Array
    feature: Array
    low: Array
    end: Array
    inside: Array
    """The child for `low <= key < end`."""
    outside: Array


@dataclass
class Layout:
    order: Array
    """The nodes that a root leads to, tree by tree, each after all of its parents."""
    tree: Array
    """For each node, its tree's number, or -1."""
    chain: Array
    """For each node, the number of its chain. Chains are numbered in `order`.

    A node is in its parent's chain if it is the `outside` child, and has no other parent. So a
    chain holds at most one leaf, and its number serves as the leaf's.
    """


def distinct(values: Array) -> Array:
    """`np.unique`, whose hash table is many times slower than sorting for a million integers."""
    return np.unique(values, return_counts=True)[0]


def keys_of(values: Array) -> Array:
    bits = values.view(f"i{values.itemsize}")
    limits = np.iinfo(bits.dtype)
    return np.where(np.isnan(values), limits.min, np.where(bits < 0, -(bits & limits.max), bits))


def as_intervals(
    roots: Array,
    mode: Array,
    feature: Array,
    threshold: Array,
    tracks_true: Array,
    children: tuple[Array, Array],
    members: tuple[Array, Array, Array] | None = None,
) -> Nodes:
    """`children` are the true ones, then the false.

    `members` has further ranges that lead to a true child: the node, the first value and the last.
    """
    key = keys_of(threshold)
    limits, is_nan = np.iinfo(key.dtype), np.isnan(threshold)
    is_above = (mode == Mode.BRANCH_GT) | (mode == Mode.BRANCH_GTE)
    is_equality = mode >= Mode.BRANCH_EQ
    low = np.where(is_equality, key, limits.min + (tracks_true == is_above).astype(key.dtype))
    end = key + ((mode != Mode.BRANCH_LT) & (mode != Mode.BRANCH_GTE))
    # No number compares with NaN. No float has the second least key, or the greatest.
    low[is_nan & is_equality] = limits.min + 1
    end[is_nan] = np.where(is_above[is_nan], limits.max, limits.min + 2)
    is_negated = is_above | (mode == Mode.BRANCH_NEQ)
    inside, outside = np.where(is_negated, children[::-1], children)
    nodes = Nodes(roots, mode == Mode.LEAF, feature, low, end, inside, outside)

    owners = np.flatnonzero(tracks_true & ((mode == Mode.BRANCH_EQ) | (mode == Mode.BRANCH_MEMBER)))
    first = last = np.full(owners.size, np.nan, threshold.dtype)
    if members is not None:
        owners, first, last = map(np.append, (owners, first, last), members)
    return _with_members(nodes, owners, keys_of(first), keys_of(last)) if owners.size else nodes


def _with_members(nodes: Nodes, owners: Array, first: Array, last: Array) -> Nodes:
    """Appends a branch for each range of keys, between its owner and the `outside` child."""
    order = np.argsort(owners, kind="stable")
    owners, first, last = owners[order], first[order], last[order]
    added = nodes.feature.size + np.arange(owners.size)
    continues = np.append(owners[1:] == owners[:-1], False)
    outside = np.append(nodes.outside, np.where(continues, added + 1, nodes.outside[owners]))
    is_first = ~np.roll(continues, 1)
    outside[owners[is_first]] = added[is_first]
    is_leaf, feature, inside = (
        np.append(x, x[owners]) for x in (nodes.is_leaf, nodes.feature, nodes.inside)
    )
    low, end = np.append(nodes.low, first), np.append(nodes.end, last + 1)
    return Nodes(nodes.roots, is_leaf, feature, low, end, inside, outside)


def _children(nodes: Nodes, parents: Array) -> Array:
    return np.append(nodes.outside[parents], nodes.inside[parents])


def _trees(nodes: Nodes) -> Array:
    """For each node, the number of the root that leads to it, or -1."""
    tree = np.full(nodes.feature.size, -1, np.int64)
    level, numbers = nodes.roots, np.arange(nodes.roots.size)
    while level.size:
        is_new = tree[level] < 0
        tree[level[is_new]] = numbers[is_new]
        if (tree[level] != numbers).any():
            raise Decline("two of its trees share a node: give each tree its own")
        parents = distinct(level[is_new & ~nodes.is_leaf[level]])
        level, numbers = _children(nodes, parents), np.tile(tree[parents], 2)
    return tree


def lay_out(nodes: Nodes) -> Layout:
    """Sorts the nodes topologically, a level of all trees at a time. That finds any cycle."""
    tree = _trees(nodes)
    edges = _children(nodes, np.flatnonzero((tree >= 0) & ~nodes.is_leaf))
    parent_count = np.bincount(edges, minlength=tree.size)
    waiting, head = parent_count.copy(), np.arange(tree.size)
    levels = [nodes.roots[waiting[nodes.roots] == 0]]
    while levels[-1].size:
        parents = levels[-1][~nodes.is_leaf[levels[-1]]]
        heirs = parents[parent_count[nodes.outside[parents]] == 1]
        head[nodes.outside[heirs]] = head[heirs]
        children, counts = np.unique(_children(nodes, parents), return_counts=True)
        waiting[children] -= counts
        levels.append(children[waiting[children] == 0])
    if waiting.any():
        raise Malformed(f"tree {tree[waiting.argmax()]} has a cycle")
    order = np.concatenate(levels)
    order = order[np.argsort(tree[order], kind="stable")]
    numbers = np.zeros(tree.size, np.int64)
    numbers[order] = np.cumsum(head[order] == order) - 1
    return Layout(order, tree, numbers[head])
