"""Finds a kernel's machine code for one kind of GPU: on disk, or by compiling it."""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Iterable, Mapping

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


def listings(kernel: Kernel, target: GpuTarget) -> tuple[str, str]:
    """No IR, and the kernel's PTX, unless it is for the simulator."""
    return "", ptx(kernel, target.capability) if target.capability else ""


def symbol_of(kernel: Kernel, target: GpuTarget) -> str:
    return _symbol(kernel, target.capability)


def prepare(kernels: Iterable[Kernel | str], target: GpuTarget) -> bool:
    """They are compiled in this process, so nothing can start early."""
    return False


def object_codes(kernels: Mapping[str, Kernel], target: GpuTarget) -> dict[str, bytes]:
    assert target.capability
    return {symbol: images[obtain(x, target.capability)] for symbol, x in kernels.items()}


def is_loaded(symbol: str) -> bool:
    return symbol in images


def load_all(codes: Mapping[str, bytes]) -> None:
    for symbol, image in codes.items():
        images.setdefault(symbol, image)


def _compile(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    text = ptx(kernel, capability)
    from nxrt.jit.cuda import assembler

    image = assembler.assemble(text, capability)
    # Numba leaves cycles that hold its callers' frames, and so would hold a session's GPU memory.
    gc.collect()
    return image
