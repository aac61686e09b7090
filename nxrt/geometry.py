"""What the planner knows of a GPU."""

from __future__ import annotations

from typing import NamedTuple


class Tiling(NamedTuple):
    """One way for a block to work on a product."""

    side: int
    """Of a square of threads. A block that has several shares out the depth among them."""
    slab_depth: int


class Geometry(NamedTuple):
    threads: int
    """In every block: an even power of two, so that they form squares."""
    warp: int
    tilings: tuple[Tiling, ...]
    """The largest first."""
    processors: int
    """How many blocks it takes to give the whole GPU work."""


def of_hardware(processors: int) -> Geometry:
    return Geometry(256, 32, (Tiling(16, 16), Tiling(8, 64), Tiling(4, 128)), processors)


SIMULATED = Geometry(4, 2, (Tiling(2, 2), Tiling(1, 4)), 4)
"""Each thread is one of Python's. Small tensors then span several blocks, too."""
