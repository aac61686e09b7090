"""Measuring a workload, and judging the result against its target."""

import statistics
from dataclasses import dataclass

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads import models
from nxrt.tools.bench import Engine, Measurement, Method, compare, count_flops


@dataclass(frozen=True)
class Row:
    """One workload on every engine, ORT first. `flops` counts a float64 operation as two."""

    workload: Workload
    measurements: list[Measurement]
    flops: int = 0

    def target(self, measurement: Measurement) -> float | None:
        if not measurement.whole and self.workload.partial_target:
            return self.workload.partial_target
        return self.workload.target or self.workload.partial_target

    def verdict(self, measurement: Measurement) -> str:
        """`met`, `missed`, why the ratio does not count, or nothing where there is no target."""
        if measurement.speedup is None or measurement.error is None:
            return "failed"
        if not measurement.error <= self.workload.tolerance:
            return "wrong"
        if not measurement.whole and self.workload.partial_target is None:
            return "partial"
        target = self.target(measurement)
        if target is None:
            return ""
        return "met" if measurement.speedup.median >= target else "missed"


def measure(workload: Workload, engines: list[Engine], method: Method) -> Row:
    try:
        model, feeds = workload.model(), workload.feeds()
    except Exception as error:  # A failed download or export costs one row, not the run.
        failure = f"{type(error).__name__}: {error}"
        return Row(workload, [Measurement(engine.label, failure) for engine in engines])
    measurements = compare(model, feeds, engines, method)
    if measurements[0].failure:
        return Row(workload, measurements)
    # A vector holds half as many float64 lanes, and the peak is measured in float32.
    weight = 2 if any(feed.dtype == np.float64 for feed in feeds.values()) else 1
    return Row(workload, measurements, weight * count_flops(model, feeds))


def model_rows(rows: list[Row]) -> list[Row]:
    """The seven model rows, or none unless all were run."""
    found = [row for row in rows if row.workload in models.WORKLOADS]
    return found if len(found) == len(models.WORKLOADS) else []


def geometric_mean(rows: list[Row], engine: int) -> float | None:
    """The mean speed-up of the engine at that position; None if any row has no ratio."""
    speedups = [row.measurements[engine].speedup for row in rows]
    if not speedups or None in speedups:
        return None
    return statistics.geometric_mean(speedup.median for speedup in speedups if speedup)
