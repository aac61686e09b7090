"""Finds and runs a user's command, as if the user's shell had.

The command keeps the terminal, gets each signal once, and dies with this process.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import NoReturn

from nxrt.system import IS_LINUX, IS_WINDOWS, libc, windows_function
from nxrt.system.processes import tie_to_this_process, untie_all

_PR_SET_DUMPABLE = 4
_CREATE_SUSPENDED = 4
_BATCH_FILES = ".bat", ".cmd"
_PROGRAMS = ".com", ".exe", *_BATCH_FILES


def find(name: str) -> str | None:
    """The file that a command's first word stands for."""
    if not IS_WINDOWS:
        return shutil.which(name)
    # `which` looks in the working folder first, and gives files that only a shell can open.
    listed = (os.environ.get("PATHEXT") or ";".join(_PROGRAMS)).lower().split(";")
    suffixes = [""] if name.lower().endswith(_PROGRAMS) else [x for x in listed if x in _PROGRAMS]
    folders = [] if os.path.dirname(name) else [x.strip('"') for x in os.get_exec_path() if x]
    paths = (os.path.join(folder, name + x) for folder in [*folders, ""] for x in suffixes)
    return next(map(os.path.abspath, filter(os.path.isfile, paths)), None)


def replace_process(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Runs `command` in place of this process, with the signals that Python ignores restored."""
    if IS_WINDOWS:  # Its `exec` would end this process at once, and the shell would not wait.
        end_as(_run_on_windows(command, environment))
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def supervise(command: list[str]) -> int:
    """Gives the command's exit status, or minus the signal that ended it.

    This process must have one thread: only then does every signal reach the wait. The command stays
    in this process group. A signal for the group reaches it directly, and any other is passed on.
    """
    if IS_WINDOWS:
        return _run_on_windows(command, os.environ)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Without a handler, macOS would discard it.
    # Job control stops this process along with the rest of its group.
    awaited = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = subprocess.Popen(
        command,
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    )
    with contextlib.closing(_Witness(child.pid)) as witness:
        while child.poll() is None:
            number, sender = _next_signal(awaited)
            if number == signal.SIGCHLD:
                continue
            with contextlib.suppress(ProcessLookupError):  # On macOS, a zombie is in no group.
                has_arrived = witness.also_got(number) and os.getpgid(child.pid) == os.getpgrp()
                if not (has_arrived or sender in (child.pid, os.getpid())):
                    child.send_signal(number)
    return child.returncode


def _next_signal(awaited: set[signal.Signals]) -> tuple[int, int | None]:
    """Its number and its sender, once the rest of the group has it too, if it was theirs."""
    if IS_LINUX:  # It signals a group's newest members first.
        received = signal.sigwaitinfo(awaited)
        return received.si_signo, received.si_pid
    number = signal.sigwait(awaited)
    time.sleep(0.02)
    return number, None


class _Witness:
    """A process in this group that nobody signals by its id, and that blocks every signal.

    If it too has a signal pending, that was sent to the whole group, by the terminal or `killpg`.
    SIGKILL cannot be passed on, so it also kills the command if this process dies.
    """

    def __init__(self, command: int) -> None:
        (questions, self._questions), (self._answers, answers) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._questions)
                while number := os.read(questions, 1):
                    if is_pending := number[0] in signal.sigpending():
                        signal.sigwait(number)
                    os.write(answers, bytes([is_pending]))
            finally:
                with contextlib.suppress(OSError):
                    os.kill(command, signal.SIGKILL)
                os._exit(0)
        os.close(questions)
        os.close(answers)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._questions, bytes([number]))
        return os.read(self._answers, 1) == b"\1"

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _run_on_windows(command: list[str], environment: Mapping[str, str]) -> int:
    if (program := find(command[0])) is None:
        raise FileNotFoundError(errno.ENOENT, "no such command")
    line = subprocess.list2cmdline(words := [program, *command[1:]])
    if program.lower().endswith(_BATCH_FILES):
        program = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
        line = f'cmd.exe /d /v:off /s /c "{" ".join(map(_for_batch_file, words))}"'
    # The console sends these to all of its processes. The command does not inherit the setting.
    for number in signal.SIGINT, signal.Signals["SIGBREAK"]:
        signal.signal(number, signal.SIG_IGN)
    child = subprocess.Popen(
        line, executable=program, env=environment, close_fds=False, creationflags=_CREATE_SUSPENDED
    )
    resume = windows_function("ntdll", "NtResumeProcess", None, ctypes.c_size_t)
    resume(tie_to_this_process(child))  # Only now may it start processes, which are tied too.
    status = child.wait()
    untie_all()  # It may have started a server on purpose.
    return status


def _for_batch_file(word: str) -> str:
    """cmd.exe knows no `\\"`, and takes `&`, `|`, `<`, `>` and `^` as text only within quotes."""
    if re.search(r"[%\r\n]", word):  # No quoting protects these, least of all from a `call`.
        raise OSError(errno.EINVAL, f"a batch file takes no % and no line break, as in {word!r}")
    if re.fullmatch(r"[\w+\-./:@\\]+", word):
        return word
    # For the program that gets them next, backslashes before a quote count in pairs.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def end_as(status: int) -> NoReturn:
    """A shell stops a loop only if its child died of SIGINT, and not if that exited with 130."""
    if status < 0:
        if IS_LINUX:
            libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))  # The command has dumped its core.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(ctypes.c_int(status).value if status >= 0 else 128 - status)
