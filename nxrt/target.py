"""The CPU that kernels are built for: its instruction sets, registers and tile sizes."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass

from nxrt.dtypes import DType
from nxrt.errors import NxrtError

_X86_TRIPLE = "x86_64-unknown-linux-gnu"
_ARM_TRIPLE = "aarch64-unknown-linux-gnu"
_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# A matmul keeps one block of sums, and a copy of one panel of a run-time operand, on the stack.
MAX_BLOCK_ROWS = 144
MAX_BLOCK_BYTES = 72 << 10
COPIED_PANEL_BYTES = 32 << 10
# Attention keeps a panel of queries and one of results there.
MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    """LLVM's name for the instruction set level."""
    features: tuple[str, ...]
    """Every extension that the code may use."""
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    """A matmul tile keeps `tile_rows * tile_vectors` sums in registers."""
    panel_bytes: int
    """How much of one packed weight panel to keep hot: a safe share of the L2 cache."""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.compute.itemsize

    def tile_columns(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)


# Best first within each architecture.
LEVELS = {
    target.name: target
    for target in (
        Target("x86-64-v4", _X86_TRIPLE, "x86-64-v4", _V4, 64, 6, 4, 192 << 10),
        Target("x86-64-v3", _X86_TRIPLE, "x86-64-v3", _V3, 32, 6, 2, 64 << 10),
        Target("x86-64-v2", _X86_TRIPLE, "x86-64-v2", _V2, 16, 4, 2, 64 << 10),
        Target("armv8-a", _ARM_TRIPLE, "generic", ("neon",), 16, 6, 4, 64 << 10),
    )
}


@functools.cache
def runnable() -> tuple[Target, ...]:
    """The levels whose code this machine can execute, best first."""
    import llvmlite.binding as llvm

    if platform.machine() == "aarch64":
        return (LEVELS["armv8-a"],)
    present = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    return tuple(
        target
        for target in LEVELS.values()
        if target.triple == _X86_TRIPLE and present.issuperset(target.features)
    )


def host() -> Target:
    """The best level for this machine, or the lesser one that `NXRT_CPU` names."""
    levels = {target.name: target for target in runnable()}
    if not levels:
        raise NxrtError("nxrt needs an x86-64-v2 or aarch64 CPU")
    name = os.environ.get("NXRT_CPU") or next(iter(levels))
    if name not in levels:
        raise NxrtError(f"NXRT_CPU={name!r} cannot run here; choose from {', '.join(levels)}")
    return levels[name]


def core_count() -> int:
    return len(os.sched_getaffinity(0))
