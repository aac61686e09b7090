"""Starting, pausing and ending other processes."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from nxrt.system import libc

if TYPE_CHECKING:
    from subprocess import Popen


_PR_SET_PDEATHSIG = 1


def replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Runs `command` in place of this process, with the signals that Python ignores restored."""
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def become_worker(parent: int | None = None) -> None:
    """This process is to ignore Ctrl-C, which its parent gets too, and to die with that parent."""
    # A stopped process notices no closed pipe and handles no signal: only SIGKILL ends it.
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if parent not in (None, os.getppid()):  # It died before that.
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def fork_workers(count: int) -> int:
    """Makes `count` workers of this one, which has no other thread. Each gets its own number."""
    parent = os.getpid()
    for number in range(1, count):
        if not os.fork():
            become_worker(parent)
            return number
    return 0


def suspend(child: Popen[bytes]) -> None:
    # Polls, since job control may resume the whole process group before a wait sees the stop.
    while child.poll() is None:
        os.kill(child.pid, signal.SIGSTOP)
        if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return
        time.sleep(0.0005)


def resume(child: Popen[bytes]) -> None:
    child.send_signal(signal.SIGCONT)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
