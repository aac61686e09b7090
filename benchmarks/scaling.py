"""Estimates the speed-up over one core that a program's schedule allows on many.

The model is planned for that many cores, and each wave is timed on one. Its tasks are then dealt
out as the executor would, at the planner's costs. A node that ORT runs counts as serial.
Barriers, memory bandwidth and remote caches cost nothing here, so a real machine gains less.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nxrt.compiler.launch import Wave
from nxrt.runtime.executor.waves import TASK_CYCLES, TASKS_PER_CORE
from nxrt.tools import work
from nxrt.tools.bench.engines import Feeds
from nxrt.tools.bench.worker import Model
from nxrt.tools.recording import record

CORES = (16, 64)
LEAST_EFFICIENCY = 0.7
"""The target, at 16 cores."""


@dataclass(frozen=True)
class Scaling:
    cores: int
    speedup: float
    idling: list[tuple[str, float]]
    """Steps, with the share of all cores' time that is idle during them. The worst come first."""


def duration(jobs: Sequence[tuple[int, int]], cores: int) -> int:
    """The cycles until a wave is done. A job is a number of items, and the cycles of each."""
    tasks, shares = [], 0
    for items, cycles in jobs:
        count = min(items * cycles // TASK_CYCLES, cores * TASKS_PER_CORE)
        shares += min(count, items)
        count = min(count - count % cores if count > cores else max(count, 1), items)
        tasks += [(items * (t + 1) // count - items * t // count) * cycles for t in range(count)]
    ends = [0] * (cores if shares > 1 else 1)
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


def _cycles(wave: Wave, sizes: work.Sizes, cores: int) -> tuple[int, int]:
    """On one core, and on all. An If counts as its heavier branch, and a loop as one trip."""
    jobs = [(sizes(x.items), sizes(x.cycles)) for x in wave if x.nested is None]
    alone, shared = duration(jobs, 1), duration(jobs, cores)
    for nested in filter(None, (launch.nested for launch in wave)):
        bodies = ([_cycles(inner, sizes, cores) for inner in plan] for plan in nested.plans)
        for one, many in max(bodies, key=lambda body: sum(one for one, _ in body)):
            alone, shared = alone + one, shared + many
    return alone, shared


def estimate(model: Model, feeds: Feeds, cores: int) -> Scaling:
    recording = record(model, feeds, None, threads=1, runs=3, options={"cores": cores})
    steps = [(f"ORT {op_type}", found.median, 1.0) for _, op_type, found in recording.ort_nodes]
    for wave, sizes, found, _ in recording.waves:
        try:
            alone, shared = _cycles(wave, sizes, cores)
            name = work.describe(work.in_use(wave, sizes), sizes)
        except work.UnknownSize:
            alone, shared, name = 1, 1, work.describe(wave, str)
        steps.append((name, found.median, alone / shared if shared else 1.0))
    total = sum(seconds / gain for _, seconds, gain in steps)
    idling: Counter[str] = Counter()
    for name, seconds, gain in steps:
        idling[name] += (seconds / gain - seconds / cores) / total
    return Scaling(cores, sum(seconds for _, seconds, _ in steps) / total, idling.most_common())
