"""Loading shared libraries."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import sys

from nxrt.system import IS_LINUX, IS_WINDOWS

LIBRARY_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
CUDA_DRIVER = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"


def narrow_path(path: str) -> str:
    """A path that ORT can load: on Windows, it fails on characters outside the code page."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short)):
            return short.value
    return path


def file_in_memory(image: bytes) -> str:
    """A path from which this process can load `image` as a library, though no disk holds it."""
    if not IS_LINUX:
        raise OSError("this system loads libraries only from a disk")
    descriptor = os.memfd_create("libnxrt.so")
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"


def close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)
