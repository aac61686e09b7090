"""Finds a kernel's machine code for one kind of GPU: on disk, or by compiling it."""

from __future__ import annotations

import hashlib

from nxrt.jit import sources, store
from nxrt.jit.cuda import toolkit
from nxrt.program import Kernel


def entry_name(kernel: Kernel) -> str:
    return f"nxrt_{kernel.name}"


def cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """The kernel's machine code. Not PTX, which a driver older than the compiler refuses."""
    modules = "nxrt.kernels.cuda.build", "nxrt.jit.cuda.assembler", kernel.module
    recipe = repr((kernel, capability, sources.digest(*modules), toolkit.releases()))
    name = f"{entry_name(kernel)}_{hashlib.sha256(recipe.encode()).hexdigest()[:40]}"
    image = store.read(name)
    if image is None:
        image = _compile(kernel, capability)
        if sources.are_unchanged(*modules):
            store.write(name, image)
    return image


def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    toolkit.require_compiler()
    from nxrt import numba_private
    from nxrt.kernels.cuda import build

    if not numba_private.cuda_has_libdevice():
        raise toolkit.lack_of("libdevice")
    return build.ptx(kernel, entry_name(kernel), capability)


def _compile(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    text = ptx(kernel, capability)
    from nxrt.jit.cuda import assembler

    return assembler.assemble(text, capability)
