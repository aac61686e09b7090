"""This process's memory: mappings, the heap, and its size."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from nxrt.system import IS_LINUX, IS_MACOS, IS_WINDOWS, libc, windows_function
from nxrt.system.native import NO_ACCESS

if sys.platform != "win32":
    import resource

_Word = ctypes.c_size_t
_MEM_RELEASE, _PAGE_NOACCESS, _THIS_PROCESS = 0x8000, 1, -1
_stale_record = 0


def map_huge_pages(size: int) -> mmap.mmap:
    """Zeros, which lie on huge pages where a user may ask for those."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if IS_WINDOWS else mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may lack transparent huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def reserve_addresses(size: int) -> mmap.mmap:
    """Pages that can be neither read nor written."""
    if sys.platform != "win32":
        return mmap.mmap(-1, size, prot=NO_ACCESS)
    pages, old = mmap.mmap(-1, size), _Word()
    protect = windows_function("kernel32", "VirtualProtect", ctypes.c_int, *[_Word] * 4)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    protect(start, size, _PAGE_NOACCESS, ctypes.addressof(old))
    return pages


def unmap(address: int, size: int) -> None:
    """Frees all the pages of one call of the executor's `mmap`."""
    if IS_WINDOWS:
        windows_function("kernel32", "VirtualFree", None, *[_Word] * 3)(address, 0, _MEM_RELEASE)
    else:
        libc.munmap(_Word(address), _Word(size))


def trim_heap() -> None:
    """Returns freed pages, which glibc would keep resident. Other C libraries cannot."""
    if trim := getattr(libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def heap_block(address: int) -> bytes:
    """A copy of the block that `malloc` or `new` returned."""
    name = "_msize" if IS_WINDOWS else "malloc_size" if IS_MACOS else "malloc_usable_size"
    return ctypes.string_at(address, ctypes.CFUNCTYPE(_Word, _Word)((name, libc))(address))


def peek(address: int, size: int) -> bytes:
    """Reads a few bytes from an address that may be invalid. Empty if it is."""
    if IS_WINDOWS:
        read = windows_function("kernel32", "ReadProcessMemory", ctypes.c_int, *[_Word] * 5)
        copy = ctypes.create_string_buffer(size)
        return copy.raw if read(_THIS_PROCESS, address, ctypes.addressof(copy), size, 0) else b""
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


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def _record_bytes() -> int:
    """The system's record of the most resident memory."""
    if IS_LINUX:
        return int(Path("/proc/self/status").read_text().partition("\nVmHWM:")[2].split()[0]) * 1024
    if IS_WINDOWS:
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives bytes.


def reset_peak() -> None:
    global _stale_record
    if IS_LINUX:
        Path("/proc/self/clear_refs").write_text("5")
    else:
        _stale_record = _record_bytes()


def peak_bytes(work: Callable[[], object]) -> int:
    """The most resident memory since `reset_peak`, after which `work` has been run.

    Only Linux can reset its record. If an older one stands, this runs `work` again and watches.
    """
    if (record := _record_bytes()) > _stale_record:
        return record
    samples, is_over = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not is_over.is_set():
            time.sleep(0.0005)  # A wait on the event would take Windows' whole tick of 16 ms.
            samples.append(resident_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        _result = work()  # It counts, so it lives until the last sample.
    finally:
        is_over.set()
        watcher.join()
    return max(*samples, resident_bytes())
