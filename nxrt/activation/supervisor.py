"""Runs a command, and then prints the report of `nxrt exec --report`.

    python -I -S supervisor.py RECORDS COMMAND...

It is a script that imports no part of nxrt, because it must have a single thread: only then does
every signal reach `sigwaitinfo`. The command stays in this process group, and so keeps the
terminal. A signal for the group reaches it directly, and any other is passed on.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4


class _Witness:
    """A process in this group that nobody signals by its id, and that blocks every signal.

    If it too has a signal pending, that was sent to the whole group, by the terminal or `killpg`.
    Linux signals a group's newest members first, so the witness has it before this process does.
    """

    def __init__(self) -> None:
        (questions, self._questions), (self._answers, answers) = os.pipe(), os.pipe()
        if os.fork() == 0:
            try:
                os.close(self._questions)
                while number := os.read(questions, 1):
                    os.write(answers, bytes([signal.sigtimedwait(number, 0) is not None]))
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._questions, bytes([number]))
        return os.read(self._answers, 1) == b"\1"


def run(command: list[str]) -> int:
    """Gives the command's exit status, or minus the signal that ended it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Job control stops this process along with the rest of its group.
    awaited = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        # SIGKILL cannot be passed on, so Linux is to do that.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    witness, child = _Witness(), subprocess.Popen(command, close_fds=False, preexec_fn=prepare)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        number = received.si_signo
        has_arrived = witness.also_got(number) and os.getpgid(child.pid) == os.getpgrp()
        if not (
            has_arrived or received.si_pid in (child.pid, os.getpid()) or number == signal.SIGCHLD
        ):
            child.send_signal(number)
    return child.returncode


def report(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    by_model = defaultdict(list)
    for record in records:
        by_model[record["model"]].append(record)
    if not by_model:
        yield "nxrt: no Python process created a session while nxrt was on"
        return
    yield f"{'On nxrt':>7}  {'Nodes':>15}  {'Load':>8}  {'Sessions':>8}  Model"
    for model, group in by_model.items():
        loads = [record for record in group if "seconds" in record]
        causes = dict.fromkeys(record["cause"] for record in group if "cause" in record)
        # The worst session counts.
        counts = [(x.get("claimed", 0), x.get("nodes", 0)) for x in group]
        share, claimed, nodes = min((100 * a // max(b, 1), a, b) for a, b in counts)
        ratio = f"{claimed:,} of {nodes:,}" if nodes else "-"
        seconds = max((record["seconds"] for record in loads), default=0)
        yield f"{share:>6}%  {ratio:>15}  {seconds:>6.2f} s  {len(loads):>8}  {printable(model)}"
        yield from (f"{'':>9}left to ORT: {printable(cause)}" for cause in causes)


def printable(text: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _read(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):  # A full disk may have cut it short.
            yield json.loads(line)


def _end_as(status: int) -> None:
    """A shell stops a loop only if its child died of SIGINT, and not if that exited with 130."""
    if status < 0:
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))  # The command dumped its core.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status if status >= 0 else 128 - status)


def main(path: str, *command: str) -> None:
    with open(path, "rb") as records:
        try:
            status, lines = run(list(command)), list(report(_read(records)))
        except OSError as error:
            status, lines = 126, [f"nxrt: cannot run {command[0]!r}: {error.strerror}"]
    with contextlib.suppress(OSError):
        os.unlink(path)
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        os.write(2, "\n".join([*lines, ""]).encode())
    _end_as(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
