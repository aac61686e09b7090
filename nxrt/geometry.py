"""The GPU's counterpart of `target.py`: the sizes of blocks and tiles that kernels use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nxrt.target import Target


class Tiling(NamedTuple):
    """How a block of threads computes one tile of a matrix product."""

    side: int
    """Threads form squares of this side. The squares of one block split the depth (split-K)."""
    slab_depth: int
    """How much of the depth is in shared memory at a time."""


class Geometry(NamedTuple):
    threads: int
    """In every block: an even power of two, so that they form squares."""
    warp: int
    tilings: tuple[Tiling, ...]
    """The largest first."""
    processors: int
    """How many blocks it takes to give the whole GPU work."""

    @property
    def resident(self) -> int:
        """About how many blocks run at once. Work that is cut into more gains nothing."""
        return 8 * self.processors


def of_hardware(processors: int) -> Geometry:
    return Geometry(256, 32, (Tiling(16, 16), Tiling(8, 64), Tiling(4, 128)), processors)


SIMULATED = Geometry(4, 2, (Tiling(2, 2), Tiling(1, 4)), 4)
"""Tiny, since each thread is a Python thread. Small tensors then span several blocks, too."""


def architecture(capability: tuple[int, int] | None) -> str:
    """As NVIDIA's compiler names a compute capability."""
    return "sm_{}{}".format(*capability) if capability else "simulator"


@dataclass(frozen=True)
class GpuTarget:
    """The GPU that kernels are built for."""

    capability: tuple[int, int] | None
    """None for the simulator, which has no machine code."""
    geometry: Geometry
    host: Target
    """The CPU level of the executor, which launches the kernels."""
    toolkit: Mapping[str, str] = field(hash=False)
    """The releases of the packages that compile them."""

    @property
    def name(self) -> str:
        return architecture(self.capability)

    @property
    def cores(self) -> int:
        """How many threads may pack and hash weights."""
        return self.host.cores


AnyTarget = Target | GpuTarget
