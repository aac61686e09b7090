"""Times each package's whole task with and without nxrt, and prints a table in Markdown.

Each side has a process of its own, which is stopped while the other runs. They take turns, and the
figure is the median of the rounds' ratios. The packages choose their own number of threads.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack, closing

from benchmarks.packages import timing
from benchmarks.packages.programs import PROGRAMS
from nxrt.tools.bench.paired import Method, Speedup
from nxrt.tools.bench.worker import Worker

_BURST_SECONDS = 0.25
_HEADER = """\
| Package | Task | Nodes on nxrt | ORT ms | nxrt ms | Speed-up | Quartiles |
|---|---|--:|--:|--:|--:|--:|"""


def measure(name: str, rounds: int) -> str:
    """The package's row."""
    with ExitStack() as cleanup:
        report = cleanup.enter_context(tempfile.NamedTemporaryFile())
        workers = [cleanup.enter_context(closing(Worker(Method.timeout_seconds))) for _ in range(2)]
        for worker, path in zip(workers, (None, report.name), strict=True):
            worker.call(timing.load, name, path)
        seconds: list[list[float]] = [[], []]
        for number in range(rounds):
            for side in (number % 2, 1 - number % 2):
                seconds[side].append(workers[side].call(timing.burst, _BURST_SECONDS))
        records = [json.loads(line) for line in report]
    if not records or not all(record.get("claimed") for record in records):
        raise SystemExit(f"nxrt did not run every model of {name}: {records}")
    share = 100 * sum(x["claimed"] for x in records) // sum(x["nodes"] for x in records)
    theirs, ours = (f"{1e3 * statistics.median(times):.1f}" for times in seconds)
    ratio = Speedup.of(seconds[1], seconds[0])
    figures = f"**{ratio.median:.2f}x** | {ratio.low:.2f}–{ratio.high:.2f}"
    return f"| {name} | {PROGRAMS[name][1]} | {share}% | {theirs} | {ours} | {figures} |"


def main() -> None:
    # Its time is that of starting processes.
    names = [name for name in PROGRAMS if name != "fastembed-parallel"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=f"default: {' '.join(names)}")
    parser.add_argument("--rounds", type=int, default=Method.rounds, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown package {unknown.pop()!r}; valid names: {', '.join(names)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(_HEADER, flush=True)
    for name in arguments.names:
        print(measure(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
