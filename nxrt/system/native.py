"""What native code calls. The executor finds these functions by `function_address`."""

from __future__ import annotations

import ctypes
import mmap
import sys
import time

from nxrt.errors import NxrtError
from nxrt.system import libc

X86_TRIPLE, ARM_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
MALLOC, FREE = "malloc", "free"
GET_THREAD_VALUE, SET_THREAD_VALUE = "pthread_getspecific", "pthread_setspecific"
PAGE_BYTES, HUGE_PAGE_BYTES = mmap.PAGESIZE, 2 << 20
NO_ACCESS = 0
if sys.platform == "linux":
    READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
    PRIVATE_PAGES = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    USE_HUGE_PAGES = mmap.MADV_HUGEPAGE
    MONOTONIC_CLOCK = time.CLOCK_MONOTONIC


def function_address(name: str) -> int:
    return ctypes.cast(libc[name], ctypes.c_void_p).value or 0


def create_thread_key() -> ctypes.c_int64:
    """A key for thread-local storage. A thread's value is passed to `free` when it exits."""
    key = ctypes.c_int64()
    if libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise NxrtError("this process has no key left for thread-specific data")
    return key
