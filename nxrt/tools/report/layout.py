"""Sugiyama's layered layout of a directed acyclic graph, top to bottom.

    put each box in a row, and a dummy point in every row that an edge skips
    sweep down and up a few times: move each spot to the mean x of its neighbours

Each row keeps its spots from overlapping.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_GAP = 10
_SWEEPS = 4


@dataclass(eq=False)
class Spot:
    """A box, or a dummy point of no width through which long edges pass."""

    row: int
    width: float
    x: float = 0
    """The position of its centre."""
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)


def arrange(widths: Sequence[float], edges: Sequence[tuple[int, int]]) -> list[Spot]:
    """The boxes, in order, then the passing points. Every edge must point to a later box."""
    boxes = [Spot(row, width) for row, width in zip(_rows(len(widths), edges), widths, strict=True)]
    passing: dict[tuple[int, int], Spot] = {}
    for source, reader in edges:
        # Edges from one box share their way down.
        rows = range(boxes[source].row + 1, boxes[reader].row)
        way = [passing.setdefault((source, row), Spot(row, 0)) for row in rows]
        for upper, lower in zip([boxes[source], *way], [*way, boxes[reader]], strict=True):
            if lower not in upper.below:
                upper.below.append(lower)
                lower.above.append(upper)
    spots = [*boxes, *passing.values()]
    by_row: dict[int, list[Spot]] = defaultdict(list)
    for spot in spots:
        by_row[spot.row].append(spot)
    lines = [by_row[row] for row in sorted(by_row)]
    for _ in range(_SWEEPS):
        for line in lines:
            _settle(line, "above")
        for line in reversed(lines):
            _settle(line, "below")
    for line in lines:
        _settle(line, "above")
    left = min(spot.x - spot.width / 2 for spot in spots)
    for spot in spots:
        spot.x -= left
    return spots


def _rows(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """Each box goes as far down as its readers allow, which keeps side branches short."""
    rows = [0] * count
    for source, reader in sorted(edges):
        rows[reader] = max(rows[reader], rows[source] + 1)
    readers: dict[int, list[int]] = defaultdict(list)
    for source, reader in edges:
        readers[source].append(reader)
    for source in sorted(readers, reverse=True):
        rows[source] = min(rows[reader] for reader in readers[source]) - 1
    return rows


def _wish(spot: Spot, neighbours: list[Spot]) -> float:
    """The mean x of the neighbours. A box ignores dummy points if it can, to straighten chains."""
    boxes = [other for other in neighbours if other.width and spot.width]
    return statistics.fmean(other.x for other in boxes or neighbours or [spot])


def _settle(line: list[Spot], side: str) -> None:
    """Moves each spot as near to its neighbours on one side as the others in its row allow."""
    wanted = {spot: _wish(spot, getattr(spot, side)) for spot in line}
    line.sort(key=lambda spot: (round(wanted[spot]), spot.x))
    offsets, end = [], 0.0
    for spot in line:
        offsets.append(end + spot.width / 2)
        end += spot.width + _GAP
    # Spots that would overlap move as one block, to the weighted mean of their wishes.
    blocks: list[tuple[float, float, int]] = []
    for spot, offset in zip(line, offsets, strict=True):
        shift, weight, count = wanted[spot] - offset, 1 + spot.width**2, 1
        while blocks and blocks[-1][0] >= shift:
            other_shift, other_weight, other_count = blocks.pop()
            shift = (shift * weight + other_shift * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        blocks.append((shift, weight, count))
    shifts = (shift for shift, _, count in blocks for _ in range(count))
    for spot, offset, shift in zip(line, offsets, shifts, strict=True):
        spot.x = offset + shift
