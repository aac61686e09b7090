"""Picks the cache of machine code for a target: the CPU's, or the GPU's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from nxrt.geometry import AnyTarget, GpuTarget
from nxrt.jit import cache
from nxrt.jit.cuda import cache as cuda_cache
from nxrt.program import Kernel


class CodeCache(Protocol):
    """Each keeps its loaded code apart, so neither can run the other's."""

    def symbol_of(self, kernel: Kernel, target: Any) -> str: ...
    def prepare(self, kernels: Iterable[Kernel | str], target: Any) -> bool: ...
    def object_codes(self, kernels: Mapping[str, Kernel], target: Any) -> dict[str, bytes]: ...
    def listings(self, kernel: Kernel, target: Any) -> tuple[str, str]: ...
    def is_loaded(self, symbol: str) -> bool: ...
    def load_all(self, codes: Mapping[str, bytes]) -> None: ...


def cache_for(target: AnyTarget) -> CodeCache:
    return cuda_cache if isinstance(target, GpuTarget) else cache
