"""Loading shared libraries."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import platformdirs

from nxrt.system import IS_LINUX, IS_WINDOWS, windows_function
from nxrt.system.files import cache_folder, holds, own_folder, write_atomically
from nxrt.system.permissions import account

LIBRARY_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
CUDA_DRIVER = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"


def narrow_path(path: str) -> str:
    """A path that ORT can load: on Windows, it fails on characters outside the code page."""
    if not IS_WINDOWS or path.isascii():
        return path
    short = _short_path(path)
    if short.encode("mbcs", "replace").decode("mbcs") != short:  # The drive keeps no short names.
        raise OSError(f"ORT cannot load {path}, since the system's code page cannot spell it")
    return short


def _short_path(path: str) -> str:
    text, short = ctypes.c_wchar_p, ctypes.create_unicode_buffer(1 << 15)
    shorten = windows_function(
        "kernel32", "GetShortPathNameW", ctypes.c_int, text, text, ctypes.c_int
    )
    return short.value if shorten(path, short, len(short)) else path


def library_places() -> list[Callable[[bytes], str]]:
    """Ways to give a library's image a path that it can be loaded from, best first.

    The later ones serve where the cache folder is read-only, full or mounted noexec.
    """
    if IS_LINUX:
        return [_file_in_cache, _file_in_memory]
    # On Windows the last one is ProgramData, whose path is free of the user's name.
    shared = [tempfile.gettempdir, *[platformdirs.site_data_dir] * IS_WINDOWS]
    return [_file_in_cache, *(functools.partial(_file_below, each) for each in shared)]


def _file_in_cache(image: bytes) -> str:
    return _file_in(cache_folder(), image)


def _file_below(shared: Callable[[], str], image: bytes) -> str:
    """Each start takes the same folder, since a loaded library cannot be deleted on Windows."""
    name = f"nxrt-{zlib.crc32(account().encode()):08x}"
    return _file_in(own_folder(os.path.join(shared(), name)), image)


def _file_in(folder: Path, image: bytes) -> str:
    path = folder / f"libnxrt-{zlib.crc32(image):08x}.{LIBRARY_SUFFIX}"
    if not holds(path, image):
        write_atomically(path, image, 0o700)
    return str(path)


def _file_in_memory(image: bytes) -> str:
    descriptor = os.memfd_create("libnxrt.so")
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"


def close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)
