"""Race nxrt and ORT on single ops with seeded random shapes and attributes, and show the worst.

Only draws that take ORT over 50 microseconds count. A node that nxrt declines counts at the ratio
that a user would see. The exit status is 1 if nxrt failed on a draw, or its values differed.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.sweep.families import FAMILIES
from benchmarks.sweep.race import Race, Result
from nxrt.tools.bench import Method

FLOOR, PAR = 0.8, 0.95
"""The target: no draw under `FLOOR`, and at most 1% under `PAR`."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"draws to run again, or families: {' '.join(FAMILIES)}")
    add("--draws", type=int, default=1000, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--threads", type=int, default=Method.threads, help="default: %(default)s")
    add("--worst", type=int, default=20, help="how many draws to show (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write each result as a line of JSON")
    return parser


def _names(chosen: Sequence[str], seed: int) -> Iterator[str]:
    """The draws that were named, then those of the families in turn, without end."""
    yield from (name for name in chosen if name not in FAMILIES)
    if families := [name for name in FAMILIES if name in chosen]:
        yield from (f"{name}:{seed}:{number}" for number in itertools.count() for name in families)


def _summary(label: str, results: Sequence[Result]) -> str:
    ratios = [result.speedup for result in results if result.speedup]
    if not ratios:
        return f"{label:14}{0:6}"
    under = "".join(f"{sum(ratio < bound for ratio in ratios):7}" for bound in (PAR, FLOOR))
    mean, declined = statistics.geometric_mean(ratios), sum(x.claimed == 0 for x in results)
    return f"{label:14}{len(ratios):6}{mean:7.2f}x{min(ratios):6.2f}x{under}{declined:9}"


def report(results: Sequence[Result], worst: int) -> str:
    lines = [f"{'family':14} draws    mean  worst  <{PAR}   <{FLOOR} declined"]
    for name in FAMILIES:
        if members := [result for result in results if result.name.startswith(f"{name}:")]:
            lines.append(_summary(name, members))
    lines += [_summary("all", results), "", "The worst. Give a draw's name to run it again."]
    for result in sorted((x for x in results if x.speedup), key=lambda x: x.speedup)[:worst]:
        figures = f"{result.speedup:.2f}x of {result.ort_seconds * 1e3:6.2f} ms"
        note = "" if result.claimed == 1 else f" ({result.claimed:.0%} claimed)"
        lines.append(f"{figures}  {result.name:19} {result.description}{note}")
    lines += [f"FAULT {x.name} {x.description}: {x.fault}" for x in results if x.fault]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    for name in arguments.names:
        if not re.fullmatch(rf"({'|'.join(FAMILIES)})(:\d+:\d+)?", name):
            parser.error(f"{name!r} is no family, nor FAMILY:SEED:NUMBER; see --help")
    if min(arguments.draws, arguments.threads) < 1 or arguments.seed < 0:
        parser.error("draws and threads must be at least 1, and the seed at least 0")
    names, results = _names(arguments.names or list(FAMILIES), arguments.seed), []
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            log = arguments.json and stack.enter_context(arguments.json.open("w", encoding="utf-8"))
        except OSError as error:
            parser.error(f"cannot write {arguments.json}: {error.strerror}")
        race = stack.enter_context(closing(Race(arguments.threads)))
        for result in itertools.islice(filter(None, map(race.run, names)), arguments.draws):
            results.append(result)
            if log:
                print(json.dumps(asdict(result)), file=log, flush=True)
            if len(results) % 100 == 0:
                print(f"[{len(results)}/{arguments.draws}]", file=sys.stderr, flush=True)
    print(report(results, arguments.worst))
    return int(any(result.fault for result in results))


if __name__ == "__main__":
    sys.exit(main())
