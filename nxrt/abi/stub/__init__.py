"""Writes and loads the stub, the smallest native library that ORT accepts as a plugin."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from nxrt.abi.stub import code, elf, macho, pe
from nxrt.errors import NxrtError
from nxrt.system.libraries import library_places, narrow_path
from nxrt.system.machine import host, require_supported

_BUILDERS: dict[tuple[str, str], Callable[[], bytes]] = {
    ("linux", "x86_64"): functools.partial(elf.build, "x86_64"),
    ("linux", "aarch64"): functools.partial(elf.build, "aarch64"),
    ("win32", "AMD64"): pe.build,
    ("darwin", "arm64"): macho.build,
}


class Stub:
    """The loaded stub. ctypes never unloads it, so ORT finds it with its slot filled."""

    def __init__(self, path: str) -> None:
        self.path = narrow_path(path)
        self._library = library = ctypes.CDLL(self.path)
        self.slot = ctypes.c_size_t.in_dll(library, code.SLOT_SYMBOL)
        """Holds the address of the function behind `CreateEpFactories`."""
        self.no_op = ctypes.addressof(ctypes.c_char.in_dll(library, code.RELEASE_SYMBOL))
        """The address of a native function that ignores its arguments and returns 0."""

    @property
    def custom_ops_slot(self) -> ctypes.c_size_t:
        """Holds the address of the function behind `RegisterCustomOps`."""
        return ctypes.c_size_t.in_dll(self._library, code.CUSTOM_OPS_SLOT_SYMBOL)


def load_stub() -> Stub:
    require_supported()
    image, failures = _BUILDERS[host()](), []
    for store in library_places():
        try:
            return Stub(store(image))
        except OSError as error:
            failures.append(str(error))
    raise NxrtError(
        f"nxrt cannot load its loader stub ({'; '.join(failures)}). "
        "Set NXRT_CACHE_DIR to a private, writable folder that allows execution."
    )
