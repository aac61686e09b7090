"""Runs `self_test` in a child process, for a system that nxrt has never been tested on.

A pass is remembered by an empty file, and a failure until this process ends.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import subprocess
import sys
import threading

import numpy as np
import onnxruntime as ort

from nxrt.errors import NxrtError
from nxrt.jit import sources, store
from nxrt.system.files import state_folder
from nxrt.system.permissions import make_private_folder
from nxrt.system.processes import can_start_python, describe_exit
from nxrt.system.threads import undisturbed

LIMIT_SECONDS = 300
PASSED = "The self-test passed."
is_self_test = False
"""Set by the child, which must not start another."""

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from nxrt.tools.self_test import main; main()"
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INHERITED = "NXRT_CACHE_DIR", "NXRT_COMPILE_WORKERS", "NXRT_CPU"
_lock = threading.Lock()


def require_self_test() -> None:
    if is_self_test:
        return
    with undisturbed(), _lock:
        failure = _failure(_entry_name())
    if failure:
        raise NxrtError(
            f"nxrt has never been tested on {platform.system()} {platform.machine()}, "
            f"and its self-test {failure}"
        )


def _entry_name() -> str:
    """A hash of what could change the outcome. A Python's signature may forbid generated code."""
    system = platform.system(), platform.release(), platform.version(), platform.machine()
    software = sys.executable, sys.version, np.__version__, ort.__version__
    facts = repr((system, software, os.environ.get("NXRT_CPU", ""), sources.package_digest("")))
    return f"self_test_{hashlib.sha256(facts.encode()).hexdigest()[:40]}"


@functools.cache
def _failure(entry: str) -> str | None:
    mark = state_folder() / entry
    with store.claimed(entry):
        if os.path.exists(mark):
            return None
        if not (failure := _run_child()):
            with contextlib.suppress(OSError):  # Each process then tests for itself.
                make_private_folder(mark.parent)
                mark.touch()
        return failure


def _run_child() -> str | None:
    if not can_start_python():
        return f"needs a Python to run in, which {sys.executable!r} is not"
    names = (x for x in os.environ if x in _INHERITED or not x.startswith("NXRT_"))
    try:
        done = subprocess.run(
            # Without `site`, no start-up hook of the user's runs.
            [sys.executable, "-S", "-u", "-c", _MAIN, *map(str, sys.path), _ROOT],
            env={name: os.environ[name] for name in names} | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=LIMIT_SECONDS,
            start_new_session=True,  # A Ctrl-C that the program survives must not fail the test.
        )
    except subprocess.TimeoutExpired as error:
        return f"did not end within {LIMIT_SECONDS} s:\n{_text(error.output)}"
    except OSError as error:
        return f"could not be started: {error}"
    if done.returncode == 0 and PASSED in _text(done.stdout):
        return None
    return f"failed ({describe_exit(done.returncode)}):\n{_text(done.stdout)}"


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace").strip()
