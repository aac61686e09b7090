"""Runs code that could crash, or that changes the process, in a fresh interpreter."""

import contextlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


def start(code, stdin=None, **environment):
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The process's output, once it has ended cleanly."""
    try:
        output, errors = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    assert "Exception ignored" not in errors, errors
    return output.strip()


def run(code, **environment):
    return finish(start(code, **environment))


def without_noise(errors):
    """On Windows ORT logs in UTF-16, and under Wine it complains that it finds no display."""
    return re.sub(r"\0|Failed to create DXGI factory.\r?\n", "", errors)


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def children_of(parent, least):
    """Waits for so many workers of `parent`. Only on Linux are some its grandchildren."""
    found, this = [], psutil.Process(parent.pid)
    if psutil.WINDOWS and sys.prefix != sys.base_prefix:
        this = until(this.children)[0]  # A venv's python.exe launches the interpreter.

    def look():
        found[:] = this.children(recursive=psutil.LINUX)
        return len(found) >= least

    until(look)
    return found


def have_ended(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def isolated(test):
    """Runs a test that takes no fixtures in a process of its own."""
    path = Path(inspect.getfile(test)).relative_to(ROOT)
    module = ".".join(path.with_suffix("").parts)

    def launch():
        run(f"import {module}; {module}.{test.__name__}.body()")

    launch.body = test
    return launch
