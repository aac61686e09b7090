"""Finds a kernel's machine code for one kind of GPU: on disk, or by compiling it."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
from pathlib import Path

from nxrt.compiler.steps import Kernel
from nxrt.runtime import sources, store


def entry_name(kernel: Kernel) -> str:
    return f"nxrt_{kernel.name.rpartition(':')[2]}"


@functools.cache
def _toolchain() -> list[str]:
    """The releases of numba-cuda and of the NVIDIA packages beside it."""
    spec = importlib.util.find_spec("numba_cuda")
    assert spec is not None and spec.origin is not None
    packages = Path(spec.origin).parents[1]
    patterns = "numba_cuda-*", "nvidia_*nvcc*", "nvidia_*nvvm*", "nvidia_*nvjitlink*"
    return sorted(path.name for pattern in patterns for path in packages.glob(pattern))


def cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Not PTX, which a driver refuses if it is older than the compiler."""
    modules = "nxrt.kernels.cuda.build", f"nxrt.kernels.{kernel.name.partition(':')[0]}"
    recipe = repr((kernel, capability, sources.digest(*modules), _toolchain()))
    name = f"{entry_name(kernel)}_{hashlib.sha256(recipe.encode()).hexdigest()[:40]}"
    image = store.read(name)
    if image is None:
        from nxrt.kernels.cuda import build

        image = build.assemble(ptx(kernel, capability), capability)
        if sources.are_unchanged(*modules):
            store.write(name, image)
    return image


def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    from nxrt.kernels.cuda import build

    function = build.instantiate(kernel.name, kernel.source, dict(kernel.options))
    return build.ptx(function, kernel.parameters, entry_name(kernel), capability)
