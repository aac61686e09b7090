"""The cost of a shape that a session has not seen: its first run against its second."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from nxrt.tools.bench.engines import Engine, Feeds
from nxrt.tools.bench.paired import Entrant, Measurement, Method
from nxrt.tools.bench.subject import Subject
from nxrt.tools.bench.worker import Model, model_file


@dataclass(frozen=True)
class FirstRuns:
    """`seconds` holds the first and the second run at each shape of each series."""

    measurement: Measurement
    seconds: dict[str, list[tuple[float, float]]]

    def ratio(self, series: str) -> float:
        return statistics.median(first / second for first, second in self.seconds[series])


def time_first_runs(
    model: Model,
    warm_up: Feeds,
    unseen: Mapping[str, Sequence[Feeds]],
    engine: Engine,
    method: Method | None = None,
) -> FirstRuns:
    """Warms one session up, then takes it through each named series of feeds, in order."""
    seconds = {}
    with ExitStack() as cleanup:
        entrant = Entrant(engine, method or Method(), cleanup)
        entrant.prepare(cleanup.enter_context(model_file(model)), warm_up)
        if not entrant.failed:
            with entrant.recording_failure():
                for series, sequence in unseen.items():
                    seconds[series] = entrant.worker.call(Subject.run_each_twice, sequence)
                entrant.measurement.peak_bytes = entrant.worker.call(Subject.peak_bytes)
    return FirstRuns(entrant.measurement, seconds)
