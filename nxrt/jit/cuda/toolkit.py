"""Which releases of numba-cuda and NVIDIA's compiler are installed. It imports neither."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path

OLDEST_MAJOR = 12
_PACKAGES = "numba_cuda-*", "cuda_bindings-*", "nvidia_*nvcc*", "nvidia_nvvm*", "nvidia_nvjitlink*"
INSTALL = "run `pip install '.[cuda]'` in a clone of nxrt"


@functools.cache
def folder() -> Path | None:
    """Where numba-cuda is installed, if it is."""
    spec = importlib.util.find_spec("numba_cuda")
    return None if spec is None or spec.origin is None else Path(spec.origin).parents[1]


@functools.cache
def releases() -> tuple[str, ...]:
    """The names of the packages' metadata folders: importlib.metadata is slow to import."""
    if (packages := folder()) is None:
        return ()
    return tuple(sorted(path.name for pattern in _PACKAGES for path in packages.glob(pattern)))


def major() -> int:
    """The installed CUDA's major version. The driver must support it or a later one."""
    names = (name.removeprefix("cuda_bindings-") for name in releases() if "bindings" in name)
    return max((int(name.partition(".")[0]) for name in names), default=OLDEST_MAJOR)
