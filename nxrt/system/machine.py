"""The system, the CPU, and how much of the machine this process may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from nxrt.errors import NxrtError
from nxrt.system import IS_LINUX, IS_MACOS, libc

_CPU_FOLDER = Path("/sys/devices/system/cpu")
_AT_HWCAP, _HWCAP_DOTPROD = 16, 1 << 20
_UNTRIED = {("darwin", "arm64")}
_SUPPORTED = {("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), *_UNTRIED}


def host() -> tuple[str, str]:
    """The system and this Python's architecture, such as ("linux", "x86_64")."""
    if sys.platform == "win32":  # There, `platform` is slow, and looks through an emulator.
        return sys.platform, sysconfig.get_platform().removeprefix("win-").upper()
    return sys.platform, platform.machine()


def require_supported() -> None:
    system, architecture = host()
    if (system, architecture) not in _SUPPORTED or sys.maxsize < 2**32:
        raise NxrtError(
            "nxrt runs on 64-bit Linux (x86_64, aarch64), Windows (AMD64) and macOS (arm64), "
            f"and this is {sys.maxsize.bit_length() + 1}-bit {system} ({architecture})"
        )


def is_untried() -> bool:
    """Whether nxrt was written for this system, but has never been tested on it."""
    return host() in _UNTRIED


@functools.cache
def physical_cores() -> int:
    """Counts the whole machine's cores: ORT pins a thread to each, whatever the affinity."""
    if IS_MACOS:  # There, ORT guesses two CPUs to a core. That leaves about the performance cores.
        return max((os.cpu_count() or 1) // 2, 1)
    if not IS_LINUX:
        import psutil

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    siblings = _CPU_FOLDER.glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({each.read_text() for each in siblings}) or os.cpu_count() or 1


def arm_features() -> set[str] | None:
    """An Arm CPU's extensions, of which LLVM reports only some. None on another architecture."""
    if host()[1] not in ("aarch64", "arm64"):
        return None
    if IS_MACOS:
        has_dotprod = _sysctl(b"hw.optional.arm.FEAT_DotProd")
    else:
        has_dotprod = libc.getauxval(_AT_HWCAP) & _HWCAP_DOTPROD
    return {"neon", "dotprod"} if has_dotprod else {"neon"}


def _sysctl(name: bytes) -> int:
    """One of macOS's numbers. 0 if this release lacks it."""
    value, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    libc.sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroup_numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those files, for each control group that this process is in and has them."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            group = Path(place.lstrip("/"))
            # A container sees its own group at the root.
            for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                    yield [int(x) for name in files for x in (folder / name).read_text().split()]


def usable_cpus() -> int:
    """How many CPUs this process may keep busy, by its affinity and its container's quota."""
    import psutil

    quotas = (
        *_cgroup_numbers("cpu", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    shares = (-(-quota // period) for quota, period in quotas if quota > 0)
    allowed = (os.cpu_count() or 1) if IS_MACOS else len(psutil.Process().cpu_affinity())
    return min([allowed, *shares])


def spare_bytes() -> int:
    """The memory that the machine and the container can still give."""
    import psutil

    limits = (
        *_cgroup_numbers("memory", "memory.max", "memory.current"),
        *_cgroup_numbers("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    )
    free: int = psutil.virtual_memory().available
    return max(min([free, *(limit - used for limit, used in limits)]), 0)
