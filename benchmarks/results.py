"""Measuring a workload, and judging the result against its target."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.flops import count_flops
from benchmarks.workload import Workload
from benchmarks.workloads import models, shipped
from nxrt.target import host
from nxrt.tools.bench import Engine, Measurement, Method, OpenVino, compare
from nxrt.tools.bench.accuracy import relative_error
from nxrt.tools.bench.engines import Feeds

DISQUALIFIED = ("failed", "wrong", "partial")
INT16_TOLERANCE = 2e-3
BFLOAT16_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Row:
    """One workload on every engine, ORT first. `flops` counts a float64 operation as two."""

    workload: Workload
    measurements: list[Measurement]
    flops: int = 0
    self_difference: float | None = None
    """For a quantized model, the most by which ORT differs from itself."""

    def target(self, measurement: Measurement) -> float | None:
        if not measurement.whole and self.workload.partial_target:
            return self.workload.partial_target
        return self.workload.target or self.workload.partial_target

    def tolerance(self, measurement: Measurement) -> float:
        rounds = "precision=bf16" in measurement.engine
        if "precision=i16" in measurement.engine:
            return max(self.workload.tolerance, INT16_TOLERANCE)
        return max(self.workload.tolerance, BFLOAT16_TOLERANCE if rounds else 0)

    @property
    def rival(self) -> Measurement | None:
        """OpenVINO in float32, if it took part."""
        return next((each for each in self.measurements if each.engine == OpenVino().label), None)

    def verdict(self, measurement: Measurement) -> str:
        """Against the listed target: `met`, `missed`, why the ratio does not count, or nothing.

        An error above the tolerance is unresolved if ORT differs from itself by about as much.
        """
        if measurement.speedup is None or measurement.error is None:
            return "failed"
        if not measurement.error <= self.tolerance(measurement):
            if not measurement.error <= 2 * (self.self_difference or 0):
                return "wrong"
            return "error unresolved"
        if not measurement.whole and self.workload.partial_target is None:
            return "partial"
        target = self.target(measurement)
        if target is None:
            return ""
        return "met" if measurement.speedup.median >= target else "missed"

    def lead(self, measurement: Measurement) -> str:
        """Against ORT and OpenVINO: `met`, who is ahead, or why the ratio does not count."""
        verdict = self.verdict(measurement)
        if verdict in DISQUALIFIED or measurement.speedup is None:
            return verdict
        rival = self.rival
        theirs = rival.speedup.median if rival and rival.speedup else None
        return judge_lead(measurement.speedup.median, theirs)


def listed_targets_apply() -> bool:
    """They were set on AVX2. On any other CPU the target is to lead ORT and OpenVINO."""
    return "avx2" in host().features and "avx512f" not in host().features


def judge_lead(speedup: float, rival: float | None) -> str:
    """Both are speed-ups over ORT. Without OpenVINO's, only half of the target is known."""
    ahead = [name for name, theirs in (("ORT", 1), ("OpenVINO", rival or 0)) if theirs >= speedup]
    if ahead:
        return f"behind {', '.join(ahead)}"
    return "leads ORT" if rival is None else "met"


def _self_difference(model: Path | bytes, trials: Sequence[Feeds]) -> float:
    """The largest error of ORT against itself with its optimisations off."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    usual, plain = (
        ort.InferenceSession(model, each, providers=["CPUExecutionProvider"])
        for each in (None, options)
    )
    return max(relative_error(plain.run(None, feeds), usual.run(None, feeds)) for feeds in trials)


def measure(workload: Workload, engines: list[Engine], method: Method) -> Row:
    try:
        model, feeds = workload.model(), workload.feeds()
        self_difference = _self_difference(model, workload.trials()) if workload.trials else None
    except Exception as error:  # A failed download or export costs one row, not the run.
        failure = f"{type(error).__name__}: {error}"
        return Row(workload, [Measurement(engine.label, failure) for engine in engines])
    measurements = compare(model, feeds, engines, method)
    if measurements[0].failure:
        return Row(workload, measurements)
    # A vector holds half as many float64 lanes, and the peak is measured in float32.
    weight = 2 if any(feed.dtype == np.float64 for feed in feeds.values()) else 1
    return Row(workload, measurements, weight * count_flops(model, feeds), self_difference)


@dataclass(frozen=True)
class AveragedGroup:
    name: str
    rows: list[Row]
    target: float


def averaged_groups(rows: list[Row]) -> list[AveragedGroup]:
    """The groups that have a target for their geometric mean, and were run in full."""
    groups = []
    for name, module in (("models", models), ("shipped", shipped)):
        found = [row for row in rows if row.workload in module.WORKLOADS]
        if len(found) == len(module.WORKLOADS):
            groups.append(AveragedGroup(name, found, module.GEOMETRIC_MEAN_TARGET))
    return groups


def geometric_mean(rows: list[Row], engine: int) -> float | None:
    """The mean speed-up of the engine at that position; None if any row has no ratio."""
    speedups = [row.measurements[engine].speedup for row in rows]
    if not speedups or None in speedups:
        return None
    return statistics.geometric_mean(speedup.median for speedup in speedups if speedup)
