"""Paired timing: engines take turns in short bursts, so that drift in the machine cancels out."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from nxrt.tools.bench.accuracy import leaves, relative_error
from nxrt.tools.bench.engines import Engine, Feeds, Outputs
from nxrt.tools.bench.subject import Loading, Subject
from nxrt.tools.bench.worker import Model, Worker, WorkerError, model_file


@dataclass(frozen=True)
class Method:
    threads: int = 2
    rounds: int = 11
    burst_seconds: float = 0.1
    warm_up_seconds: float = 0.3
    timeout_seconds: float = 600.0

    def __post_init__(self) -> None:
        if self.threads < 1 or self.rounds < 1:
            raise ValueError("threads and rounds must be at least 1")


@dataclass(frozen=True)
class Speedup:
    """The median and the quartiles of the rounds' ratios. Above 1 is faster than the reference."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float], reference: Sequence[float]) -> "Speedup":
        ratios = [theirs / ours for ours, theirs in zip(seconds, reference, strict=True)]
        if len(ratios) == 1:
            return cls(ratios[0], ratios[0], ratios[0])
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return cls(median, low, high)


@dataclass
class Measurement:
    """One engine on one model. A `failure` leaves the figures that came after it empty."""

    engine: str
    failure: str | None = None
    loading: Loading | None = None
    cold_loading: Loading | None = None  # An earlier process's, if it had to fill the kernel cache.
    round_seconds: list[float] = field(default_factory=list)
    seconds: float | None = None
    speedup: Speedup | None = None
    error: float | None = None
    output_bytes: int | None = None
    peak_bytes: int | None = None  # Resident during runs, the baseline included.

    @property
    def claimed(self) -> float | None:
        return self.loading.claimed if self.loading else None

    @property
    def whole(self) -> bool:
        """Whether the engine ran every node itself. If not, its speed-up is partly ORT's."""
        return self.claimed in (None, 1.0)


def runs_to_pay_back(extra_seconds: float, result: Measurement) -> int | None:
    """How many runs make up for a start that is `extra_seconds` longer than the reference's.

    None if the engine's runs are not faster.
    """
    if not (result.speedup and result.seconds) or result.speedup.median <= 1:
        return None
    return math.ceil(max(extra_seconds, 0) / (result.seconds * (result.speedup.median - 1)))


def compare(
    model: Model, feeds: Feeds, engines: Sequence[Engine], method: Method | None = None
) -> list[Measurement]:
    """Measures each engine. The first is the reference for speed-ups and errors."""
    method = method or Method()
    with ExitStack() as cleanup:
        path = cleanup.enter_context(model_file(model))
        entrants = [Entrant(engine, method, cleanup) for engine in engines]
        for entrant in entrants:
            entrant.prepare(path, feeds)
        for round_number in range(method.rounds):
            # Nobody always goes first.
            for turn in range(len(entrants)):
                entrants[(round_number + turn) % len(entrants)].burst()
        outputs = [entrant.finish() for entrant in entrants]
    measurements = [entrant.measurement for entrant in entrants]
    for measurement, output in list(zip(measurements, outputs, strict=True))[1:]:
        if output is not None and outputs[0] is not None:
            measurement.error = relative_error(output, outputs[0])
            measurement.speedup = Speedup.of(
                measurement.round_seconds, measurements[0].round_seconds
            )
    return measurements


class Entrant:
    """An engine's worker and its measurement. After a failure, its methods do nothing."""

    worker: Worker

    def __init__(self, engine: Engine, method: Method, cleanup: ExitStack) -> None:
        self._engine, self._method, self._cleanup = engine, method, cleanup
        self.measurement = Measurement(engine.label)

    @property
    def failed(self) -> bool:
        return self.measurement.failure is not None

    def prepare(self, path: str, feeds: Feeds) -> None:
        with self.recording_failure():
            loading = self._start(path, feeds)
            if loading.compiled:
                # A second process finds the kernels cached, and shows memory without the compiler.
                self.worker.close()
                self.measurement.cold_loading, loading = loading, self._start(path, feeds)
            self.measurement.loading = loading
            self.worker.call(Subject.burst, self._method.warm_up_seconds)

    def burst(self) -> None:
        if not self.failed:
            with self.recording_failure():
                seconds = self.worker.call(Subject.burst, self._method.burst_seconds)
                self.measurement.round_seconds.append(seconds)

    def finish(self) -> Outputs | None:
        if not self.failed:
            with self.recording_failure():
                # The peak comes first: sending the outputs copies them.
                self.measurement.peak_bytes = self.worker.call(Subject.peak_bytes)
                outputs = self.worker.call(Subject.outputs)
                self.measurement.seconds = statistics.median(self.measurement.round_seconds)
                self.measurement.output_bytes = sum(x.nbytes for y in outputs for x in leaves(y))
                return outputs
        return None

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.measurement.failure = str(error)
            self.worker.close()

    def _start(self, path: str, feeds: Feeds) -> Loading:
        self.worker = Worker(
            self._method.timeout_seconds, self._engine.environment(self._method.threads)
        )
        self._cleanup.callback(self.worker.close)
        return self.worker.call(Subject.load, self._engine, path, feeds, self._method.threads)
