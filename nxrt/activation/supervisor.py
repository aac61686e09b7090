"""Runs a command, and then prints the report of `nxrt exec --report`.

It is a fresh interpreter, since `supervise` needs a process in which nothing has started a thread.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nxrt.system.commands import end_as, supervise

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_MAIN = (
    f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(*sys.argv[2:])"
)


def supervised(command: list[str], records: str) -> list[str]:
    """The command that runs `command`, and then reports on the file `records` and deletes it."""
    return [sys.executable, "-S", "-P", "-c", _MAIN, _ROOT, records, *command]


def report(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    by_model = defaultdict(list)
    for record in records:
        by_model[record["model"]].append(record)
    if not by_model:
        yield "nxrt: no Python process created a session while nxrt was on"
        return
    yield f"{'On nxrt':>7}  {'Nodes':>15}  {'Load':>8}  {'Sessions':>8}  Model"
    for model, group in by_model.items():
        loads = [record for record in group if "seconds" in record]
        causes = dict.fromkeys(record["cause"] for record in group if "cause" in record)
        # The worst session counts.
        counts = [(x.get("claimed", 0), x.get("nodes", 0)) for x in group]
        share, claimed, nodes = min((100 * a // max(b, 1), a, b) for a, b in counts)
        ratio = f"{claimed:,} of {nodes:,}" if nodes else "-"
        seconds = max((record["seconds"] for record in loads), default=0)
        yield f"{share:>6}%  {ratio:>15}  {seconds:>6.2f} s  {len(loads):>8}  {printable(model)}"
        yield from (f"{'':>9}left to ORT: {printable(cause)}" for cause in causes)


def printable(text: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _read(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):  # A full disk may have cut it short.
            yield json.loads(line)


def main(path: str, *command: str) -> None:
    with open(path, "rb") as records:
        try:
            status, lines = supervise(list(command)), list(report(_read(records)))
        except OSError as error:
            status, lines = 126, [f"nxrt: cannot run {command[0]!r}: {error.strerror}"]
    with contextlib.suppress(OSError):
        Path(path).unlink()
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        if sys.stderr:
            print(*lines, sep="\n", file=sys.stderr, flush=True)
    end_as(status)
