"""This process's memory: mappings, the heap, and its size."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

from nxrt.system import IS_LINUX, libc
from nxrt.system.native import NO_ACCESS, PRIVATE_PAGES, USE_HUGE_PAGES


def map_huge_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=PRIVATE_PAGES)
    with contextlib.suppress(OSError):  # The kernel may lack transparent huge pages.
        pages.madvise(USE_HUGE_PAGES)
    return pages


def reserve_addresses(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, prot=NO_ACCESS)


def unmap(address: int, size: int) -> None:
    libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))


def trim_heap() -> None:
    """Returns freed pages, which glibc would keep resident. Other C libraries cannot."""
    if trim := getattr(libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def heap_block(address: int) -> bytes:
    """A copy of the block that `malloc` or `new` returned. Empty where its size is unknown."""
    if not IS_LINUX:
        return b""
    usable_size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc_usable_size", libc))
    return ctypes.string_at(address, usable_size(address))


def peek(address: int, size: int) -> bytes:
    """Reads a few bytes from an address that may be invalid. Empty if it is."""
    reader, writer = os.pipe()
    try:
        # The system reads them for us, and answers a bad address with an error and no crash.
        count = os.write(writer, (ctypes.c_char * size).from_address(address))
        return os.read(reader, size) if count == size else b""
    except OSError:
        return b""
    finally:
        os.close(reader)
        os.close(writer)


def resident_bytes(peak: bool = False) -> int:
    """This process's resident memory: now, or at its most since `reset_peak`."""
    key = "\nVmHWM:" if peak else "\nVmRSS:"
    return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
