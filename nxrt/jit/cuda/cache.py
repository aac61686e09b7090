"""Finds a kernel's machine code for one kind of GPU: on disk, or by compiling it."""

from __future__ import annotations

import hashlib

from nxrt.geometry import GpuTarget
from nxrt.jit import sources, store
from nxrt.jit.cuda import toolkit
from nxrt.program import Kernel

images: dict[str, bytes] = {}
"""The machine code at hand, by symbol. The driver may load a module lazily, so the bytes stay."""


def entry_name(kernel: Kernel) -> str:
    return f"nxrt_{kernel.name}"


def entry_in(symbol: str) -> str:
    """The name of the kernel in the code that has this symbol."""
    return symbol.rpartition("_")[0]


def _modules(kernel: Kernel) -> tuple[str, ...]:
    return "nxrt.kernels.cuda.build", "nxrt.jit.cuda.assembler", kernel.module


def _symbol(kernel: Kernel, capability: tuple[int, int] | None) -> str:
    recipe = repr((kernel, capability, sources.digest(*_modules(kernel)), toolkit.releases()))
    return f"{entry_name(kernel)}_{hashlib.sha256(recipe.encode()).hexdigest()[:40]}"


def obtain(kernel: Kernel, capability: tuple[int, int]) -> str:
    """Adds a kernel to `images`, and gives its symbol. Not as PTX, which older drivers refuse."""
    symbol = _symbol(kernel, capability)
    if symbol not in images:
        if (image := store.read(symbol)) is None:
            image = _compile(kernel, capability)
            if sources.are_unchanged(*_modules(kernel)):
                store.write(symbol, image)
        images.setdefault(symbol, image)
    return symbol


def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    toolkit.require_compiler()
    from nxrt import numba_private
    from nxrt.kernels.cuda import build

    if not numba_private.cuda_has_libdevice():
        raise toolkit.lack_of("libdevice")
    return build.ptx(kernel, entry_name(kernel), capability)


def listings(kernel: Kernel, target: GpuTarget) -> list[str]:
    """The kernel's PTX, unless it is for the simulator."""
    return [ptx(kernel, target.capability)] if target.capability else []


def _compile(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    text = ptx(kernel, capability)
    from nxrt.jit.cuda import assembler

    return assembler.assemble(text, capability)
