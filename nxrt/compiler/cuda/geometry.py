"""How many threads work together."""

from __future__ import annotations

from typing import NamedTuple


class Geometry(NamedTuple):
    threads: int
    """In every block: an even power of two, so that they form a square."""
    warp: int


HARDWARE = Geometry(256, 32)
SIMULATED = Geometry(4, 2)
"""Each is a Python thread. Small tensors then span several blocks, too."""
