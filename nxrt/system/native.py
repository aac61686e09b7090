"""What machine code assumes of its system: the calling convention, and the C functions it calls.

Kernels and the executor call POSIX's functions on every system. Windows gets stand-ins.
"""

from __future__ import annotations

import ctypes
import mmap
from dataclasses import dataclass

from nxrt.errors import NxrtError
from nxrt.system import IS_MACOS, IS_WINDOWS, libc, windows_function


@dataclass(frozen=True)
class Abi:
    """The facts about a system that are compiled into code. The defaults are Linux's."""

    system: str = "linux"
    entry_attributes: tuple[str, ...] = ('"probe-stack"="inline-asm"',)
    """They make a frame of over a page touch each page in turn, and not skip the guard page."""
    far_data_model: str = "small"
    """The code model in which code reaches another library's variables, however far away."""
    private_pages: int = 0x22
    """`MAP_PRIVATE | MAP_ANONYMOUS`."""
    use_huge_pages: int = 14
    """`MADV_HUGEPAGE`."""
    monotonic_clock: int = 1
    """The clock that `time.perf_counter` reads."""


_LINUX_X86, _LINUX_ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_WINDOWS_X86, _MACOS_ARM = "x86_64-pc-windows-msvc-elf", "aarch64-apple-macosx11.0-elf"
"""Those systems' calling conventions in an ELF object, so that one linker serves all three."""
ABIS = {
    _LINUX_X86: Abi(),
    _LINUX_ARM: Abi(),
    # There, LLVM probes the stack unasked, with `__chkstk`, and uses no global offset table.
    _WINDOWS_X86: Abi("windows", entry_attributes=(), far_data_model="large"),
    # It has no huge pages, so the advice is `MADV_NORMAL`. The clock is `CLOCK_UPTIME_RAW`.
    _MACOS_ARM: Abi("macos", private_pages=0x1002, use_huge_pages=0, monotonic_clock=8),
}
X86_TRIPLE = _WINDOWS_X86 if IS_WINDOWS else _LINUX_X86
ARM_TRIPLE = _MACOS_ARM if IS_MACOS else _LINUX_ARM
"""Code for the architecture that this machine lacks is built for Linux."""
LINKER_DROPS_UNDERSCORE = IS_MACOS
"""Whether LLVM looks an import up without its first underscore, which Mach-O would have added."""

PAGE_BYTES, HUGE_PAGE_BYTES = mmap.PAGESIZE, 2 << 20
NO_ACCESS, READ_WRITE = 0, 3

_WINDOWS_STAND_INS = """
declare ptr @VirtualAlloc(ptr, i64, i32, i32)
declare i32 @VirtualFree(ptr, i64, i32)
declare i32 @VirtualProtect(ptr, i64, i32, ptr)
declare i32 @FlsSetValue(i32, ptr)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

define i64 @nxrt_mmap(ptr %hint, i64 %size) {
    ; MEM_COMMIT | MEM_RESERVE, and PAGE_READWRITE
    %pages = call ptr @VirtualAlloc(ptr null, i64 %size, i32 u0x3000, i32 4)
    %address = ptrtoint ptr %pages to i64
    %failed = icmp eq i64 %address, 0
    %result = select i1 %failed, i64 -1, i64 %address
    ret i64 %result
}

define i64 @nxrt_munmap(ptr %pages) {
    call i32 @VirtualFree(ptr %pages, i64 0, i32 u0x8000)  ; MEM_RELEASE
    ret i64 0
}

define i64 @nxrt_madvise() {  ; Large pages need a privilege that users lack.
    ret i64 0
}

define i64 @nxrt_mprotect(ptr %pages, i64 %size, i64 %access) {
    %old = alloca i32
    %is_closed = icmp eq i64 %access, 0
    %protection = select i1 %is_closed, i32 1, i32 4  ; PAGE_NOACCESS, or PAGE_READWRITE
    call i32 @VirtualProtect(ptr %pages, i64 %size, i32 %protection, ptr %old)
    ret i64 0
}

define i64 @nxrt_pthread_setspecific(i32 %key, ptr %value) {
    %done = call i32 @FlsSetValue(i32 %key, ptr %value)
    %failed = icmp eq i32 %done, 0
    %result = zext i1 %failed to i64
    ret i64 %result
}

define i64 @nxrt_clock_gettime(i64 %clock, ptr %seconds) {
    %nanoseconds = getelementptr i64, ptr %seconds, i64 1
    call i32 @QueryPerformanceCounter(ptr %seconds)
    call i32 @QueryPerformanceFrequency(ptr %nanoseconds)
    %ticks = load i64, ptr %seconds
    %rate = load i64, ptr %nanoseconds
    %whole = udiv i64 %ticks, %rate
    %rest = urem i64 %ticks, %rate
    %scaled = mul i64 %rest, 1000000000
    %part = udiv i64 %scaled, %rate
    store i64 %whole, ptr %seconds
    store i64 %part, ptr %nanoseconds
    ret i64 0
}
"""
STAND_INS = _WINDOWS_STAND_INS if IS_WINDOWS else ""
"""LLVM IR with `nxrt_f` for each function `f` that this system lacks, as far as nxrt uses it."""

_WINDOWS_TWINS = {"pthread_getspecific": "FlsGetValue", "sched_yield": "SwitchToThread"}
_C_IMPORTS = "malloc", "free", "memcpy", "memmove", "memset", "fmod", "fmodf"


def function_address(name: str) -> int:
    """A function of the C library, unless it is among the `STAND_INS`."""
    if IS_WINDOWS and name in _WINDOWS_TWINS:
        return _address(windows_function("kernel32", _WINDOWS_TWINS[name], None))
    return _address(libc[name])


def pinned_imports() -> dict[str, int]:
    """Kernels' imports that a search by name would get wrong: Windows has several C libraries."""
    if not IS_WINDOWS:
        return {}
    found = {name: function_address(name) for name in (*_C_IMPORTS, "pthread_getspecific")}
    return found | {"__chkstk": _address(windows_function("ntdll", "__chkstk", None))}


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def create_thread_key() -> ctypes.c_int64:
    """A key for thread-local storage. A thread's value is passed to `free` when it exits."""
    key = ctypes.c_int64()
    if IS_WINDOWS:
        allocate = windows_function("kernel32", "FlsAlloc", ctypes.c_int, ctypes.c_void_p)
        key.value = allocate(libc.free)
    elif libc.pthread_key_create(ctypes.byref(key), libc.free):
        key.value = -1
    if key.value < 0:
        raise NxrtError("this process has no key left for thread-specific data")
    return key
