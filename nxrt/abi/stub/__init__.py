"""Writes and loads the stub, the smallest native library that ORT accepts as a plugin."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
import zlib
from collections.abc import Callable

from nxrt.abi.api import POINTER_SIZE
from nxrt.abi.stub import code, elf, macho, pe
from nxrt.errors import NxrtError, unsupported_platform
from nxrt.folders import cache_folder, write_atomically

_BUILDERS: dict[tuple[str, str], Callable[[], bytes]] = {
    ("linux", "x86_64"): functools.partial(elf.build, "x86_64"),
    ("linux", "aarch64"): functools.partial(elf.build, "aarch64"),
    ("win32", "AMD64"): pe.build,
    ("darwin", "arm64"): macho.build,
}
_SUFFIXES = {"linux": "so", "win32": "dll", "darwin": "dylib"}


class Stub:
    """The loaded stub. ctypes never unloads it, so ORT finds it with its slot filled."""

    def __init__(self, path: str) -> None:
        self.path = _narrowed(path)
        self._library = library = ctypes.CDLL(self.path)
        self.slot = ctypes.c_size_t.in_dll(library, code.SLOT_SYMBOL)
        """Holds the address of the function behind `CreateEpFactories`."""
        self.no_op = ctypes.addressof(ctypes.c_char.in_dll(library, code.RELEASE_SYMBOL))
        """The address of a native function that ignores its arguments and returns 0."""

    @property
    def custom_ops_slot(self) -> ctypes.c_size_t:
        """Holds the address of the function behind `RegisterCustomOps`. Only Linux has it."""
        return ctypes.c_size_t.in_dll(self._library, code.CUSTOM_OPS_SLOT_SYMBOL)


def load_stub() -> Stub:
    image = _host_image()
    failures = []
    stores = [_store_in_cache, _store_in_memory] if sys.platform == "linux" else [_store_in_cache]
    for store in stores:
        try:
            return Stub(store(image))
        except OSError as error:
            failures.append(str(error))
    raise NxrtError(
        f"nxrt cannot load its loader stub ({'; '.join(failures)}). "
        "Set NXRT_CACHE_DIR to a private, writable folder that allows execution."
    )


def _host_image() -> bytes:
    build = _BUILDERS.get((sys.platform, platform.machine()))
    if build is None or POINTER_SIZE != 8:
        raise unsupported_platform()
    return build()


def _narrowed(path: str) -> str:
    """ORT for Windows fails on a library's path that the system's code page cannot spell."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short)):
            return short.value
    return path


def _store_in_cache(image: bytes) -> str:
    path = cache_folder() / f"libnxrt-{zlib.crc32(image):08x}.{_SUFFIXES[sys.platform]}"
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == image:
            return str(path)
    write_atomically(path, image, 0o700)
    return str(path)


def _store_in_memory(image: bytes) -> str:
    """For a cache folder that is read-only, full or mounted noexec."""
    descriptor = os.memfd_create("libnxrt.so")
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"
