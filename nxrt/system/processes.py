"""Has children die with their parent, and says how one ended."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from nxrt.system import IS_LINUX, IS_WINDOWS, libc, windows_function

if TYPE_CHECKING:
    from subprocess import Popen


_Word = ctypes.c_size_t
_PR_SET_PDEATHSIG = 1
_EXTENDED_LIMITS, _BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 9, 0x800, 0x2000
_CRASHES = 0x8, 0xC, 0xE
"""The first hexadecimal digit of an exit code that is an NTSTATUS or an exception's code."""
_NTSTATUS_NAMES = {
    0xC0000005: "Access violation",
    0xC0000017: "Out of memory",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Integer division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000135: "DLL not found",
    0xC000013A: "Ctrl-C",
    0xC0000374: "Heap corruption",
    0xC0000409: "Aborted",
    0xE06D7363: "Uncaught C++ exception",
}


def can_start_python() -> bool:
    """In a frozen or an embedding program, `sys.executable` would start that program again."""
    name = os.path.basename(sys.executable or "").lower()
    return not hasattr(sys, "frozen") and bool(re.match("pythonw?(?![a-z])", name))


def die_with_parent(parent: int) -> None:
    """On Windows, the parent sees to that, with `tie_to_this_process`."""
    if IS_WINDOWS:
        return
    if not IS_LINUX:
        threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()
        return
    # A stopped process notices no closed pipe and handles no signal: only SIGKILL ends it.
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if parent != os.getppid():  # It died before that.
        os._exit(1)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def tie_to_this_process(child: Popen[bytes]) -> int:
    """Has Windows end `child` and its children when this process ends. Gives the child's handle."""
    handle = int(child._handle)  # type: ignore[attr-defined]
    # It fails if the child has ended already.
    windows_function("kernel32", "AssignProcessToJobObject", None, _Word, _Word)(_job(), handle)
    return handle


def untie_all() -> None:
    _limit(_job(), _BREAKAWAY_OK)


@functools.cache
def _job() -> int:
    """A job object, which Windows closes when this process ends, however that happens."""
    job: int = windows_function("kernel32", "CreateJobObjectW", _Word, _Word, _Word)(0, 0)
    _limit(job, _BREAKAWAY_OK | _KILL_ON_JOB_CLOSE)
    return job


def _limit(job: int, flags: int) -> None:
    limits = (ctypes.c_uint32 * 36)()  # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
    limits[4] = flags
    change = windows_function("kernel32", "SetInformationJobObject", ctypes.c_int, *[_Word] * 4)
    if not change(job, _EXTENDED_LIMITS, ctypes.addressof(limits), ctypes.sizeof(limits)):
        raise OSError(errno.ENOTSUP, "Windows gave no job object")


def describe_exit(code: int) -> str:
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    if code >> 28 in _CRASHES:
        name = f" ({_NTSTATUS_NAMES[code]})" if code in _NTSTATUS_NAMES else ""
        return f"killed by exception 0x{code:08X}{name}"
    return f"exited with status {code}"
