"""MiniLM's first run at shapes that it has not seen, and its memory after loading."""

from benchmarks.first_run import FirstRuns, time_first_runs
from benchmarks.workloads.models import minilm, minilm_feeds
from nxrt.tools.bench import Engine, Measurement, Method

FIRST_RUN_LIMIT = 1.15
MEMORY_LIMIT = 1.3

# Growing shapes each need more workspace than any before them; shrinking ones fit what is there.
UNSEEN_SHAPES = {
    "growing": [(1, 24), (1, 47), (1, 90), (2, 77), (3, 100), (4, 120), (7, 111)],
    "shrinking": [(6, 101), (5, 64), (2, 93), (3, 33), (1, 61), (1, 29), (1, 9)],
}


def measure_startup(engines: list[Engine], method: Method) -> list[FirstRuns]:
    try:
        model = minilm()
    except Exception as error:  # A failed download costs this table, not the run.
        failure = f"{type(error).__name__}: {error}"
        return [FirstRuns(Measurement(engine.label, failure), {}) for engine in engines]
    warm_up = minilm_feeds(1, 16)
    unseen = {
        series: [minilm_feeds(*shape) for shape in shapes]
        for series, shapes in UNSEEN_SHAPES.items()
    }
    return [time_first_runs(model, warm_up, unseen, engine, method) for engine in engines]
