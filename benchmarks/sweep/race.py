"""Races ORT and nxrt on one draw after another, in two processes that stay up and take turns."""

import gc
import statistics
from dataclasses import dataclass

import numpy as np

from benchmarks.sweep.families import draw_named
from nxrt.tools.bench import Engine, Nxrt, Ort, Speedup
from nxrt.tools.bench.accuracy import strict_error, tolerance_of
from nxrt.tools.bench.engines import Outputs
from nxrt.tools.bench.subject import Loading, Subject
from nxrt.tools.bench.worker import Worker, WorkerError, model_file

LEAST_SECONDS = 50e-6
"""Under this, the time is mostly that of the call."""
_QUICK, _CAREFUL = (3, 0.003), (11, 0.008)
"""Rounds, and the seconds of a burst."""
_CLEAR_LEAD = 1.15


@dataclass(frozen=True)
class Result:
    name: str
    description: str
    ort_seconds: float
    speedup: float | None = None
    claimed: float | None = None
    fault: str | None = None
    """How nxrt failed, or how its values differ."""


def _load(subject: Subject, engine: Engine, name: str, threads: int) -> Loading:
    """Runs in a worker, which rolls the draw again: that is cheaper than sending its data."""
    gc.freeze()  # Loading collects garbage twice, and would walk the whole compiler each time.
    draw = draw_named(name)
    with model_file(draw.model()) as path:
        return subject.load(engine, path, draw.feeds(), threads)


def difference(outputs: Outputs, expected: Outputs) -> str | None:
    for place, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
        if ours.dtype == theirs.dtype and np.array_equal(ours, theirs):
            continue
        if not (error := strict_error(ours, theirs)) <= tolerance_of(theirs.dtype.name):
            return f"output {place} differs from ORT's by {error:.0e}"
    return None


class Race:
    def __init__(self, threads: int, engine: Engine | None = None) -> None:
        self._threads, self._engines = threads, (Ort(), engine or Nxrt())
        self._workers = [Worker(timeout_seconds=120) for _ in self._engines]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def run(self, name: str) -> Result | None:
        """None if the draw does not count: it is too large, too quick, or ORT cannot run it."""
        if (draw := draw_named(name)).is_too_large:
            return None
        try:
            self._load(0, name)
            if (seconds := self._workers[0].call(Subject.burst, _QUICK[1])) < LEAST_SECONDS:
                return None
            expected = self._workers[0].call(Subject.outputs)
        except WorkerError:
            self._revive(0)
            return None
        try:
            claimed = self._load(1, name).claimed
            fault = difference(self._workers[1].call(Subject.outputs), expected)
            seconds, speedup = self._time(*_QUICK)
            if speedup < _CLEAR_LEAD:
                seconds, speedup = self._time(*_CAREFUL)
        except WorkerError as error:
            self._revive(1)
            return Result(name, str(draw), seconds, fault=str(error))
        if seconds < LEAST_SECONDS and fault is None:
            return None
        return Result(name, str(draw), seconds, speedup, claimed, fault)

    def _load(self, side: int, name: str) -> Loading:
        return self._workers[side].call(_load, self._engines[side], name, self._threads)

    def _revive(self, side: int) -> None:
        """Replaces a worker that has died. One that only raised an error carries on."""
        try:
            self._workers[side].call(Subject.peak_bytes)
        except WorkerError:
            self._workers[side].close()
            self._workers[side] = Worker(timeout_seconds=120)

    def _time(self, rounds: int, burst_seconds: float) -> tuple[float, float]:
        """ORT's time and nxrt's speed-up."""
        times: tuple[list[float], list[float]] = [], []
        for number in range(rounds):
            for side in (number % 2, 1 - number % 2):
                times[side].append(self._workers[side].call(Subject.burst, burst_seconds))
        return statistics.median(times[0]), Speedup.of(times[1], times[0]).median
