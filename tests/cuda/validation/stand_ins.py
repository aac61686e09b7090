"""Checks that misbehave. `python -m tests.cuda.validation.stand_ins` runs the script with them."""

import ctypes
import os
import subprocess
import sys

from scripts.validate_cuda import __main__ as script
from scripts.validate_cuda import checks
from scripts.validate_cuda.job import Unavailable


def smoke(job):
    if os.environ.get("NO_GPU"):
        raise Unavailable("there is no GPU")


def fine(job):
    job.report("one", True, "good", figure=7)


def wrong(job):
    with job.attempting("one"):
        raise ValueError("off by one")
    job.report("two", True, "good")


def crash(job):
    job.report("one", True, "good")
    print("last words")
    ctypes.string_at(0)


def hang(job):
    """It holds the GIL, and has a child of its own."""
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    job.report("one", True, "waiting", processes=[os.getpid(), helper.pid])
    ctypes.PyDLL(None).sleep(100)


def last(job):
    job.report("one", True, "good")


if __name__ == "__main__":
    checks.CHECKS[:] = [
        checks.Check(x.__name__, "", f"{__spec__.name}:{x.__name__}", (), seconds)
        for x, seconds in {
            smoke: 1e3,
            fine: 1e3,
            wrong: 1e3,
            crash: 1e3,
            hang: 1.5,
            last: 1e6,
        }.items()
    ]
    checks.SMOKE = script.SMOKE = checks.CHECKS[0]
    script.requirements.of_gpu_checks = script.requirements.added = list
    sys.exit(script.main())
