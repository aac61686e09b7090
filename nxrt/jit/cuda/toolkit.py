"""Which of NVIDIA's packages are installed, whether they fit together, and the remedy if not."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping

from nxrt.errors import NxrtError

INSTALL = "run `pip install '.[cuda]'` in a clone of nxrt"
_OLDEST_MAJOR = 12
_PACKAGES = (
    *("numba-cuda", "cuda-bindings", "cuda-core", "nvidia-nvvm", "nvidia-nvjitlink"),
    *("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"),
)


def is_installed() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


@functools.cache
def releases() -> Mapping[str, str]:
    """The version of each package that is installed. None of them is imported."""
    from importlib.metadata import distributions

    return {name: x.version for name in _PACKAGES for x in list(distributions(name=name))[:1]}


def _named(package: str) -> str:
    return f"{package} {releases().get(package, '(not installed)')}"


def _major(package: str = "cuda-bindings") -> int:
    return int(releases().get(package, str(_OLDEST_MAJOR)).partition(".")[0])


def require_driver(major: int, minor: int) -> None:
    """Machine code runs on any driver of its assembler's major version, or of a later one.

    Where the nvJitLinks of two CUDAs are installed, NVIDIA's loader takes the newer.
    """
    newer = [name for name in ("cuda-bindings", "nvidia-nvjitlink") if _major(name) > major]
    if newer:
        remedy = f", or run `pip uninstall {' '.join(newer)}` and then {INSTALL}"
        raise NxrtError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, which is too old for "
            f"{' and '.join(map(_named, newer))}: upgrade the driver"
            + remedy
            * (major >= _OLDEST_MAJOR)
        )


def require_core() -> None:
    """numba-cuda imports cuda-core, but lets pip install one that refuses its cuda-bindings."""
    try:
        importlib.import_module("cuda.core")
    except Exception as error:
        # PyTorch pins cuda-bindings, so the remedy lets pip choose the other.
        bindings = releases().get("cuda-bindings", f"{_major()}.*")
        raise NxrtError(
            f"{_named('cuda-core')} does not work with {_named('cuda-bindings')}: run "
            f"`pip install 'cuda-core[cu{_major()}]' 'cuda-bindings=={bindings}'`. "
            f"Its import failed with {type(error).__name__}: {error}"
        ) from None


def require_compiler() -> dict[str, str | None]:
    """Loads the libraries that compile a kernel, and gives their paths."""
    require_core()
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    paths = {}
    for library in "nvvm", "nvrtc", "nvJitLink":
        try:
            paths[library] = load_nvidia_dynamic_lib(library).abs_path
        except DynamicLibNotFoundError:
            raise lack_of(f"lib{library}") from None
    return paths


def lack_of(part: str) -> NxrtError:
    return NxrtError(
        f"NVIDIA's compiler lacks {part}: run `pip install 'numba-cuda[cu{_major()}]'`, "
        "or set CUDA_HOME to a CUDA toolkit"
    )
