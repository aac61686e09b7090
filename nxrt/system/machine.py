"""The system, the CPU, and how much of the machine this process may use."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from nxrt.errors import NxrtError
from nxrt.system import libc

_CPU_FOLDER = Path("/sys/devices/system/cpu")
_AT_HWCAP, _HWCAP_DOTPROD = 16, 1 << 20


def host() -> tuple[str, str]:
    """The system and the architecture, such as ("linux", "x86_64")."""
    return sys.platform, platform.machine()


def unsupported() -> NxrtError:
    return NxrtError(
        "nxrt runs on 64-bit Linux (x86_64, aarch64), "
        f"and this is {sys.maxsize.bit_length() + 1}-bit {sys.platform} ({platform.machine()})"
    )


def require_linux() -> None:
    """Refuses other systems: kernels use Linux's calling convention and C library."""
    if sys.platform != "linux":
        raise unsupported()


@functools.cache
def physical_cores() -> int:
    """Counts the whole machine's cores: ORT pins a thread to each, whatever the affinity."""
    siblings = _CPU_FOLDER.glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({each.read_text() for each in siblings}) or os.cpu_count() or 1


def arm_features() -> set[str] | None:
    """An Arm CPU's extensions, of which LLVM reports only some. None on another architecture."""
    if platform.machine() != "aarch64":
        return None
    return {"neon", "dotprod"} if libc.getauxval(_AT_HWCAP) & _HWCAP_DOTPROD else {"neon"}


_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY = Path("/proc/meminfo")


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
    quotas = (
        *_cgroup_numbers("cpu", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    shares = (-(-quota // period) for quota, period in quotas if quota > 0)
    return min([len(os.sched_getaffinity(0)), *shares])


def spare_bytes() -> int:
    """The memory that the machine and the container can still give."""
    limits = (
        *_cgroup_numbers("memory", "memory.max", "memory.current"),
        *_cgroup_numbers("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    )
    free = sys.maxsize
    with contextlib.suppress(OSError, IndexError):
        free = int(_MEMORY.read_text().partition("MemAvailable:")[2].split()[0]) << 10
    return max(min([free, *(limit - used for limit, used in limits)]), 0)
