"""Measure nxrt beside ORT's CPU provider and OpenVINO.

The exit status is 1 if ORT or nxrt failed on a workload, or if nxrt's outputs were wrong.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import workloads
from benchmarks.report import Report
from benchmarks.results import measure
from benchmarks.scaling import CORES, estimate
from benchmarks.startup import measure_startup
from nxrt.tools.bench import Engine, Method, Nxrt, OpenVino, Ort, parse_engine

STARTUP = "startup"
DEFAULT_NAMES = ["models", "shipped", "graphs", "mixed", STARTUP]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=DEFAULT_NAMES,
        help=f"workloads, globs, groups or `{STARTUP}` (default: {' '.join(DEFAULT_NAMES)})",
    )
    add("--list", action="store_true", help="name the groups and their workloads")
    add(
        "--engines",
        nargs="+",
        metavar="NAME[:KEY=VALUE,...]",
        help="ort, nxrt or openvino, with options; ort always comes first (default: all three)",
    )
    add("--threads", type=int, default=Method.threads, help="default: %(default)s")
    add("--rounds", type=int, default=Method.rounds, help="default: %(default)s")
    add("--memory", action="store_true", help="also show session creation and resident memory")
    add("--scaling", action="store_true", help="also estimate nxrt's gain from 16 and 64 cores")
    add("--json", type=Path, metavar="FILE", help="write every figure as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    return parser


def _engines(names: list[str] | None) -> list[Engine]:
    if names is None:
        if OpenVino().installed:
            return [Ort(), Nxrt(), OpenVino()]
        _say("OpenVINO is left out: the `bench` extra installs it.")
        return [Ort(), Nxrt()]
    engines = [parse_engine(name) for name in names]
    if Ort() in engines:
        engines.remove(Ort())
    return [Ort(), *engines]


def _fma_peak(threads: int, best: float | None) -> float | None:
    """A shared host can halve it for seconds at a time, so the run's best reading counts."""
    try:
        from nxrt.tools.limits import measure_fma_gflops

        return max(measure_fma_gflops(threads), best or 0)
    except Exception as error:  # It compiles a kernel, and the timings are good without it.
        _say(f"The FMA peak could not be measured: {error}")
        return best


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.list:
        for group, members in workloads.groups().items():
            print(f"{group}: {' '.join(workload.name for workload in members)}")
        print(f"{STARTUP}: MiniLM's first runs at unseen shapes, and its memory after loading")
        return 0
    try:
        chosen = workloads.select(name for name in arguments.names if name != STARTUP)
        engines, method = _engines(arguments.engines), Method(arguments.threads, arguments.rounds)
    except ValueError as error:
        parser.error(str(error))
    for path in filter(None, (arguments.json, arguments.markdown)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write {path}")

    report, interrupted = Report(engines, method, arguments.memory), False
    try:
        for number, workload in enumerate(chosen, 1):
            _say(f"[{number}/{len(chosen)}] {workload.name}")
            report.rows.append(measure(workload, engines, method))
            if report.rows[-1].flops:
                report.peak_gflops = _fma_peak(method.threads, report.peak_gflops)
        # After the timings, since it loads the models and the compiler into this process.
        for row in report.rows if arguments.scaling else ():
            if not any(measurement.failure for measurement in row.measurements):
                model, feeds = row.workload.model(), row.workload.feeds()
                report.scaling[row.workload.name] = [estimate(model, feeds, n) for n in CORES]
        if STARTUP in arguments.names:
            _say(STARTUP)
            report.startup = measure_startup(engines, method)
    except KeyboardInterrupt:
        interrupted = True
        _say("Interrupted. The results so far:")

    report.print()
    if arguments.json:
        arguments.json.write_text(report.json(), encoding="utf-8")
    if arguments.markdown:
        arguments.markdown.write_text(report.markdown(), encoding="utf-8")
    return 130 if interrupted else int(not report.sound)


if __name__ == "__main__":
    sys.exit(main())
