"""Runs one check. Reports go to stdout as lines of JSON, and all other output to stderr."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys

from scripts.validate_cuda.job import Job


def die_with_parent() -> None:
    """Once stdin closes, a process of its own kills this group. A thread might wait for the GIL."""
    if not os.fork():
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    order = json.loads(sys.argv[1])
    die_with_parent()
    job = Job(os.fdopen(os.dup(1), "w"), order["is_mock"], order["test_filter"])
    os.dup2(2, 1)
    # The log then shows where a crash or a hang was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    with job.attempting("the check"):
        pkgutil.resolve_name(order["function"])(job, *order["arguments"])


if __name__ == "__main__":
    main()
