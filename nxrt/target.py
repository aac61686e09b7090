"""The CPU that kernels are built for: its instruction sets, registers and tile sizes."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field, replace

from nxrt.dtypes import DType
from nxrt.errors import NxrtError
from nxrt.system.machine import arm_features, physical_cores, require_supported
from nxrt.system.native import ABIS, ARM_TRIPLE, X86_TRIPLE, Abi

_X86, _ARM = X86_TRIPLE, ARM_TRIPLE
_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_V4_VNNI = (*_V4, "avx512vnni")
_V4_BF16 = (*_V4_VNNI, "avx512bf16")

# The variable, defined by the loader, with the key of each thread's scratch memory.
SCRATCH_KEY_SYMBOL = "nxrt_scratch_key"
# Attention keeps a panel of queries and one of results there.
MAX_HEAD_SIZE = 512
# By the side of a Winograd tile. These points lose fewer digits than 1 and 2 would.
WINOGRAD_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


def core_count() -> int:
    """The size of ORT's pool of threads, in a session that does not choose one."""
    wanted = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "")
    return (int(wanted) if wanted.isdecimal() else 0) or physical_cores()


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    """LLVM's name for the instruction set level."""
    features: tuple[str, ...]
    """Every extension that the code may use."""
    vector_bytes: int
    tile_vectors: int
    tile_heights: tuple[int, ...]
    """How many rows of sums fit in the registers, for a matmul tile of 1, 2... vectors."""
    panel_bytes: int
    """The bytes of a packed weight panel in one block of K: a safe share of the L2 cache."""
    dot_types: tuple[DType, ...] = ()
    """The left operands, besides int16, for which it has a dot product instruction."""
    precision: str = field(default="f32", repr=False)
    """What float32 products may round their operands to. It picks kernels, but shapes none."""
    zeroes_padding: bool = field(default=False, repr=False)
    """Whether a model's outputs may hold zeros for masked tokens. It shapes no kernel either."""
    has_spare_adders: bool = field(default=False, repr=False)
    """Whether vector additions have units of their own. It picks kernels, but shapes none."""
    cores: int = field(default_factory=core_count, repr=False)
    """How many threads to divide work for. No kernel depends on it, and any number can run it."""

    @property
    def abi(self) -> Abi:
        return ABIS[self.triple]

    @property
    def tile_rows(self) -> int:
        return self.tile_heights[self.tile_vectors - 1]

    @property
    def sums_byte_pairs(self) -> bool:
        """Whether its only int8 product is `pmaddubsw`, which sums pairs in a saturating int16."""
        return "ssse3" in self.features and all(x.itemsize > 1 for x in self.dot_types)

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features

    @property
    def int16_speed(self) -> float:
        """How many times faster float32 products run in int16. 1 if they stay in float32.

        NEON's widening multiply sums no more terms than its FMA. With AVX-512, `vpmaddwd` and
        its add take the same two ports as two FMAs.
        """
        if self.precision != "i16" or self.triple != _X86:
            return 1
        return 2 if self.has_vnni else 1 if "avx512f" in self.features else 1.5

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.compute.itemsize

    def tile_columns(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)

    def with_tile(self, vectors: int) -> Target:
        return replace(self, tile_vectors=vectors)


def depth_group(left: DType) -> int:
    """How many consecutive elements along K one 32-bit lane of a dot product instruction sums."""
    return max(4 // left.itemsize, 1)


_AVX512 = Target("x86-64-v4", _X86, "x86-64-v4", _V4, 64, 4, (8, 8, 8, 6), 192 << 10)
_AVX2 = Target("x86-64-v3", _X86, "x86-64-v3", _V3, 32, 2, (8, 6, 4), 64 << 10)
_NEON = Target("armv8-a", _ARM, "generic", ("neon",), 16, 4, (8, 8, 8, 6), 64 << 10)


def _extended(base: Target, suffix: str, features: tuple[str, ...], *dots: DType) -> Target:
    return replace(base, name=f"{base.name}-{suffix}", features=features, dot_types=dots)


# Best first within each architecture.
LEVELS = {
    target.name: target
    for target in (
        _extended(_AVX512, "bf16", _V4_BF16, DType.uint8, DType.bfloat16),
        _extended(_AVX512, "vnni", _V4_VNNI, DType.uint8),
        _AVX512,
        _extended(_AVX2, "vnni", (*_V3, "avxvnni"), DType.uint8),
        _AVX2,
        Target("x86-64-v2", _X86, "x86-64-v2", _V2, 16, 2, (8, 4), 64 << 10),
        _extended(_NEON, "dotprod", ("neon", "dotprod"), DType.int8),
        _NEON,
    )
}


@functools.cache
def runnable() -> tuple[Target, ...]:
    """The levels whose code this machine can execute, best first."""
    import llvmlite.binding as llvm

    require_supported()
    triple, present = _ARM, arm_features()
    if present is None:
        triple = _X86
        present = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    return tuple(
        target
        for target in LEVELS.values()
        if target.triple == triple and present.issuperset(target.features)
    )


def host_has_spare_adders() -> bool:
    """True from Zen 3 on. `NXRT_CPU` asks for a level alone, whatever CPU runs it."""
    import llvmlite.binding as llvm

    name = llvm.get_host_cpu_name()
    is_recent_zen = name.startswith("znver") and name not in ("znver1", "znver2")
    return is_recent_zen and not os.environ.get("NXRT_CPU")


def host() -> Target:
    """The best level for this machine, or the lesser one that `NXRT_CPU` names."""
    levels = {target.name: target for target in runnable()}
    if not levels:
        raise NxrtError("nxrt needs an x86-64-v2 or aarch64 CPU")
    name = os.environ.get("NXRT_CPU") or next(iter(levels))
    if name not in levels:
        raise NxrtError(f"NXRT_CPU={name!r} cannot run here; choose from {', '.join(levels)}")
    return levels[name]
