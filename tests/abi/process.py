"""Runs code that could crash, or that changes the process, in a fresh interpreter."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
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


def isolated(test):
    """Runs a test that takes no fixtures in a process of its own."""
    path = Path(inspect.getfile(test)).relative_to(ROOT)
    module = ".".join(path.with_suffix("").parts)

    def launch():
        run(f"import {module}; {module}.{test.__name__}.body()")

    launch.body = test
    return launch
