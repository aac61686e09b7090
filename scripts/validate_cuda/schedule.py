"""Runs each check in a child, which is killed at the end of its share of the budget."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from scripts.validate_cuda import ROOT
from scripts.validate_cuda.checks import Check
from scripts.validate_cuda.results import FAILED, NOT_RUN, PASSED, Results

_LEAST_SECONDS = 2
"""No check starts with less."""
_GRACE_SECONDS = 2


def stages(checks: Sequence[Check]) -> list[list[Check]]:
    """The checks of a stage run at once."""
    return [list(x) for _, x in itertools.groupby(checks, lambda x: x.is_parallel or x.name)]


def planned_seconds(checks: Sequence[Check]) -> float:
    return sum(max(check.seconds for check in stage) for stage in stages(checks))


def share(planned: float, planned_later: float, left: float) -> float:
    """Time to spare is shared out. Where time is short, the last checks go without."""
    return min(left, max(planned, left * planned / (planned + planned_later)))


def run(
    checks: Sequence[Check],
    deadline: float,
    results: Results,
    environment: Mapping[str, str],
    options: Mapping[str, Any],
    obstacle: Callable[[Check], str | None],
) -> None:
    """`obstacle` gives the reason, if there is one by then, not to run a check."""
    later = list(checks)
    for stage in stages(checks):
        later, left = later[len(stage) :], deadline - time.monotonic()
        rivals = [check for check in later if not obstacle(check)]
        seconds = share(planned_seconds(stage), planned_seconds(rivals), left)
        threads = []
        for check in stage:
            if reason := obstacle(check) or (left < _LEAST_SECONDS and "the budget was spent"):
                results.finish(check.name, NOT_RUN, reason)
            else:
                threads.append(_start(_run_child, check, seconds, results, environment, options))
        for thread in threads:
            thread.join()


def _start(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """A daemon, so that Ctrl-C ends this process at once. Its children then end themselves."""
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def _run_child(
    check: Check,
    seconds: float,
    results: Results,
    environment: Mapping[str, str],
    options: Mapping[str, Any],
) -> None:
    results.start(check.name)
    began = time.monotonic()
    order = {"function": check.function, "arguments": check.arguments}
    child = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.child", json.dumps(order | options)],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    )
    reports = _start(_read, check.name, child.stdout, results)
    output = _start(_log, check.name, child.stderr, results)
    with child.stdin:  # The child's group dies when this closes.
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
            child.terminate()  # It first prints its stack.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
    reports.join()
    output.join(_GRACE_SECONDS)  # A process that has left the group may keep it open.
    if code is None:
        results.finish(check.name, NOT_RUN, f"stopped unfinished after its {seconds:.0f} s")
    elif code:
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        results.finish(check.name, FAILED, f"its process died ({cause})")
    else:
        results.finish(check.name, PASSED, f"{time.monotonic() - began:.0f} of its {seconds:.0f} s")


def _read(name: str, reports: IO[str], results: Results) -> None:
    with reports:
        for line in reports:
            if line.endswith("\n"):  # A kill may cut the last one short.
                results.add(name, **json.loads(line))


def _log(name: str, output: IO[str], results: Results) -> None:
    with output:
        for line in output:
            results.log(name, line.rstrip())
