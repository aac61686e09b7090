"""One engine and one model, timed from inside their worker process."""

import gc
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from nxrt.system.memory import peak_bytes, reset_peak, resident_bytes
from nxrt.tools.bench.engines import Engine, Feeds, Outputs


@dataclass(frozen=True)
class Loading:
    """What it cost to get ready. Memory is resident bytes, and `loaded` includes `baseline`."""

    session_seconds: float
    first_run_seconds: float
    claimed: float | None
    baseline_bytes: int
    loaded_bytes: int
    compiled: bool


class Subject:
    def load(self, engine: Engine, path: str, feeds: Feeds, threads: int) -> Loading:
        engine.import_libraries()
        gc.collect()
        baseline = resident_bytes()
        start = perf_counter()
        session = engine.load(path, threads)
        session_seconds = perf_counter() - start
        gc.collect()
        loaded = resident_bytes()
        reset_peak()
        self._run, self._convert, self._feeds = session.run, session.outputs, feeds
        first_run_seconds = self._time(feeds)
        return Loading(
            session_seconds, first_run_seconds, session.claimed, baseline, loaded, engine.compiled()
        )

    def burst(self, seconds: float) -> float:
        """The median time of runs over `seconds`, which ignores the cold run after a pause."""
        end = perf_counter() + seconds
        times = [self._time(self._feeds)]
        while perf_counter() < end:
            times.append(self._time(self._feeds))
        return statistics.median(times)

    def run_each_twice(self, sequence: Sequence[Feeds]) -> list[tuple[float, float]]:
        self._time(self._feeds)  # Wakes the threads, or the first of the sequence would pay for it.
        return [(self._time(feeds), self._time(feeds)) for feeds in sequence]

    def peak_bytes(self) -> int:
        return peak_bytes(lambda: self._run(self._feeds))

    def outputs(self) -> Outputs:
        return self._convert(self._run(self._feeds))

    def _time(self, feeds: Feeds) -> float:
        start = perf_counter()
        self._run(feeds)
        return perf_counter() - start
