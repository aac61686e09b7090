"""Python processes that work for this one. They get no Ctrl-C, show no window, and die with it.

`multiprocessing` would import the user's main module again, and gives a daemon no children.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import connection
from typing import IO, Any

from nxrt.system import IS_LINUX, IS_WINDOWS
from nxrt.system.processes import die_with_parent, tie_to_this_process

_SHARE_ONE_START = IS_LINUX
"""Windows has no fork, and on macOS it is unsafe once NumPy has loaded Apple's frameworks."""


class Workers:
    """Runs `python ARGUMENTS` behind each of `count` pipes. That program calls `become_worker`.

    Create and close them on one thread: Linux kills them when that thread ends.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        count: int,
        environment: Mapping[str, str],
        log: IO[bytes] | int = subprocess.DEVNULL,
        folder: str | None = None,
    ) -> None:
        self.pipes: list[Any] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as far_ends:
            files = []
            for _ in range(count):
                ours, theirs = connection.Pipe()
                self.pipes.append(cleanup.enter_context(ours))
                files.append(far_ends.enter_context(theirs).fileno())
            for group in [files] if _SHARE_ONE_START else [[each] for each in files]:
                process = subprocess.Popen(
                    [sys.executable, *arguments, str(os.getpid()), ",".join(map(str, group))],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    **_start_options(group, dict(environment)),
                )
                self.processes.append(cleanup.enter_context(process))
                cleanup.callback(process.kill)
                if IS_WINDOWS:
                    tie_to_this_process(process)
            self.close = cleanup.pop_all().close

    def suspend(self) -> None:
        import psutil

        for process in self.processes:
            with contextlib.suppress(psutil.Error):  # It has died, which its pipe will tell.
                (handle := psutil.Process(process.pid)).suspend()
                while not IS_WINDOWS and handle.status() != psutil.STATUS_STOPPED:
                    if process.poll() is not None:
                        break
                    handle.suspend()
                    time.sleep(0.0005)

    def resume(self) -> None:
        import psutil

        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    psutil.Process(process.pid).resume()


def _start_options(files: list[int], environment: dict[str, str]) -> dict[str, Any]:
    if sys.platform != "win32":
        # Ctrl-C goes to the terminal's group. And the system wakes a group that is orphaned.
        return {"pass_fds": files, "process_group": 0, "env": environment}
    for handle in files:
        os.set_handle_inheritable(handle, True)
    # A venv's python.exe only launches the interpreter. Go around it, as `multiprocessing` does.
    if (interpreter := sys._base_executable) != sys.executable:
        environment["__PYVENV_LAUNCHER__"] = sys.executable
    return {
        "executable": interpreter,
        "env": environment,
        "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": files}),
        "creationflags": subprocess.CREATE_NO_WINDOW,  # Ctrl-C stays in the parent's console.
    }


def become_worker() -> None:
    die_with_parent(int(sys.argv[-2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def own_pipe() -> Any:
    """A worker calls this after its imports, and before it has a thread: it may fork the others."""
    kind = getattr(connection, "PipeConnection" if IS_WINDOWS else "Connection")
    pipes, first = [kind(int(each)) for each in sys.argv[-1].split(",")], os.getpid()
    own = pipes[0]
    for pipe in pipes[1:]:
        if not os.fork():
            die_with_parent(first)
            own = pipe
            break
    for pipe in pipes:
        if pipe is not own:
            pipe.close()
    return own
