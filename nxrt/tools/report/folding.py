"""Cuts a large graph, in topological order, into a few groups for an overview picture."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from nxrt.graph import Node

MAX_GROUPS = 28
_GROUP_SIZE = 64


@dataclass(frozen=True, eq=False)
class Placed:
    """A node, and who runs it."""

    node: Node
    partition: int | None
    """None for a node that ORT runs."""
    reason: str = ""


def edges(groups: Sequence[Sequence[Placed]]) -> list[tuple[int, int]]:
    """The pairs of groups between which a value flows."""
    made_in = {x: i for i, group in enumerate(groups) for y in group for x in y.node.outputs}
    read_in = ((x, i) for i, group in enumerate(groups) for y in group for x in y.node.reads)
    return sorted({(made_in[x], i) for x, i in read_in if made_in.get(x, i) != i})


def in_running_order(placed: Sequence[Placed]) -> list[Placed]:
    """A topological order that keeps each partition in one piece, and ORT's nodes together."""
    members: dict[Hashable, list[Placed]] = defaultdict(list)
    for each in placed:
        members[each if each.partition is None else each.partition].append(each)
    units = list(members.values())
    readers: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(units)
    for source, reader in edges(units):
        readers[source].append(reader)
        waiting[reader] += 1

    def priority(unit: int) -> tuple[bool, int]:
        return units[unit][0].partition is not None, unit

    ready = sorted(priority(unit) for unit, count in enumerate(waiting) if not count)
    order: list[Placed] = []
    while ready:
        _, unit = heapq.heappop(ready)
        order += units[unit]
        for reader in readers[unit]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, priority(reader))
    return order


def _shared_modules(a: Placed, b: Placed) -> int:
    """How many leading parts two names such as `/encoder/layer.0/Add` share."""
    pairs = zip(a.node.name.split("/")[:-1], b.node.name.split("/")[:-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def fold(order: Sequence[Placed]) -> list[list[Placed]]:
    """Cuts between partitions, then splits the largest group again and again near its middle.

    A cut goes where the fewest values cross it, and on a tie between the least related modules.
    """
    costs = _cut_costs(order)
    cuts = [i for i in range(1, len(order)) if order[i - 1].partition != order[i].partition]
    cuts = [0, *(cuts if len(cuts) < MAX_GROUPS else ()), len(order)]
    while len(cuts) <= MAX_GROUPS:
        start, stop = max(itertools.pairwise(cuts), key=lambda run: run[1] - run[0])
        if stop - start <= _GROUP_SIZE and len(cuts) > 2:
            break
        margin = max((stop - start) // 4, 1)
        middle = range(start + margin, stop - margin + 1)
        cut = min(middle, key=lambda i: (*costs[i], abs(2 * i - start - stop)))
        cuts = sorted([*cuts, cut])
    return [list(order[start:stop]) for start, stop in itertools.pairwise(cuts)]


def _cut_costs(order: Sequence[Placed]) -> dict[int, tuple[bool, int, int]]:
    changes = [0] * (len(order) + 1)
    for source, last in dict(edges([[each] for each in order])).items():
        changes[source + 1] += 1
        changes[last + 1] -= 1
    crossing = list(itertools.accumulate(changes))
    return {
        i: (a.partition == b.partition, crossing[i], _shared_modules(a, b))
        for i, (a, b) in enumerate(itertools.pairwise(order), 1)
    }
