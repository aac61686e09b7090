"""Puts the loader stub where it can be loaded, and loads it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
import zlib

from nxrt.abi import elf
from nxrt.abi.api import POINTER_SIZE
from nxrt.errors import NxrtError
from nxrt.folders import cache_folder


class Stub:
    """The loaded stub. ctypes never unloads it, so ORT finds it with its slot filled."""

    def __init__(self, path: str) -> None:
        self.path = path
        library = ctypes.CDLL(path)
        self.slot = ctypes.c_size_t.in_dll(library, elf.SLOT_SYMBOL)
        """Holds the address of the function behind `CreateEpFactories`."""
        self.no_op = ctypes.addressof(ctypes.c_char.in_dll(library, "ReleaseEpFactory"))
        """The address of a native function that ignores its arguments and returns 0."""


def load_stub() -> Stub:
    image = elf.build_stub(_host_architecture())
    failures = []
    for store in (_store_in_cache, _store_in_memory):
        try:
            return Stub(store(image))
        except OSError as error:
            failures.append(str(error))
    raise NxrtError(
        f"nxrt cannot load its loader stub ({'; '.join(failures)}). "
        "Set NXRT_CACHE_DIR to a private, writable folder that allows execution."
    )


def _host_architecture() -> elf.Architecture:
    machine = platform.machine()
    if sys.platform != "linux" or machine not in elf.ARCHITECTURES or POINTER_SIZE != 8:
        raise NxrtError(
            f"nxrt runs on 64-bit Linux ({', '.join(elf.ARCHITECTURES)}), "
            f"and this is {8 * POINTER_SIZE}-bit {sys.platform} ({machine})"
        )
    return elf.ARCHITECTURES[machine]


def _store_in_cache(image: bytes) -> str:
    path = cache_folder() / f"libnxrt-{zlib.crc32(image):08x}.so"
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == image:
            return str(path)
    # Renaming is atomic: processes that start together never see half a file.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.touch(0o700)
        draft.write_bytes(image)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return str(path)


def _store_in_memory(image: bytes) -> str:
    """For a cache folder that is read-only, full or mounted noexec."""
    descriptor = os.memfd_create("libnxrt.so")
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"
