"""What a worker process does for the benchmark: it loads one program, and times its task."""

import os
import statistics
from time import perf_counter

import nxrt
from benchmarks.packages.programs import PROGRAMS, Task
from nxrt.activation.settings import VARIABLE, Settings

_tasks: list[Task] = []


def load(subject: object, name: str, report: str | None) -> None:
    """On nxrt if there is a `report`, the file to which it adds a line for each session."""
    if report:
        os.environ[VARIABLE] = Settings(report=report).to_json()
        nxrt.enable()
    _tasks.append(task := PROGRAMS[name][0]())
    task()
    task()


def burst(subject: object, seconds: float) -> float:
    """The median time of the task, which is done for `seconds`, and at least once."""
    end, times = perf_counter() + seconds, []
    while (start := perf_counter()) < end or not times:
        _tasks[0]()
        times.append(perf_counter() - start)
    return statistics.median(times)
