"""Runs a model, and gathers the time of each of our waves and of each node that ORT runs."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import json
import math
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nxrt.abi.api import ort, read_words
from nxrt.compiler.launch import Wave
from nxrt.ep import sessions
from nxrt.ep.profiling import TracingProvider, Visit
from nxrt.ep.variants import Variant
from nxrt.geometry import AnyTarget
from nxrt.shape.dim import Atom, as_atom
from nxrt.system.files import draft_folder
from nxrt.tools import feeds as feeding
from nxrt.tools import work
from nxrt.tools.models import claimed_nodes, opening, session_options

_WARM_UP_RUNS = 3
_MIN_RUNS, _MAX_RUNS, _MAX_RUNS_WITH_ORT = 3, 2000, 30
_SECONDS = 1.0
_CONTROL_ELEMENTS = 1024
_EVENT = re.compile(r'"dur" :(\d+),"ts" :(\d+),"ph" : "X","name" :"(.*?)","args" :([^\n]*)', re.S)
_PAIR = re.compile(r'"(op_name|provider)" : "([^"]*)"')


@dataclass
class Samples:
    """The timings of one nxrt wave or one ORT node, which a loop may call many times in a run."""

    seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The total in each run."""
    calls: int = 0
    first_start: float = float("inf")
    """On a clock that only orders the steps."""

    def add(self, run: int, start: float, seconds: float) -> None:
        self.seconds[run] += seconds
        self.calls += 1
        self.first_start = min(self.first_start, start)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds.values())


@dataclass
class Recording:
    inputs: feeding.Inputs
    run_seconds: list[float]
    waves: list[tuple[Wave, work.Sizes, Samples, AnyTarget]]
    ort_nodes: list[tuple[str, str, Samples]]
    """Each with its name and op type."""


class _Recorder:
    def __init__(self) -> None:
        self.visits: list[Visit] = []
        self.sizes: dict[Variant, work.Sizes] = {}

    def wrap(self, provider: object) -> TracingProvider:
        return TracingProvider(provider, self._listen)

    def _listen(self, visit: Visit) -> None:
        self.visits.append(visit)
        if visit.variant is not None and visit.variant not in self.sizes:
            self.sizes[visit.variant] = _sizes_in(visit)


def _sizes_in(visit: Visit) -> work.Sizes:
    """Evaluates symbolic sizes for this run, from copies of its shapes and control inputs."""
    graph, shapes, heads = visit.partition.graph, [], []
    value, kind, shape, rank, data = (ctypes.c_size_t() for _ in range(5))
    for position, name in zip(visit.partition._orders[0].tolist(), graph.inputs, strict=True):
        ort.KernelContext_GetInput(visit.context, position, ctypes.byref(value))
        ort.GetTensorElementTypeAndShapeDataReference(
            value.value, *map(ctypes.byref, (kind, shape, rank))
        )
        ort.GetTensorData(value.value, ctypes.byref(data))
        shapes.append(read_words(shape.value, rank.value))
        dtype = graph.types[name].dtype
        count = min(math.prod(shapes[-1]), _CONTROL_ELEMENTS) * (dtype.itemsize if dtype else 0)
        heads.append(visit.partition.read(data.value, count) if count else b"")

    measured = _measured_in(visit)

    def symbol(atom: Atom) -> int:
        if atom in measured:
            return measured[atom]
        match atom.op, atom.source:
            case "size", (position, axis):
                return shapes[position][axis]
            case "element", (position, index, width):
                raw = heads[position][index * width : (index + 1) * width]
                return int.from_bytes(raw, "little", signed=True)
        raise work.UnknownSize

    return work.sizes_given(symbol)


def _measured_in(visit: Visit) -> dict[Atom | None, int]:
    """The sizes that kernels found in this run, such as the tokens that are no padding."""
    assert visit.variant is not None
    launches = (launch for wave in visit.variant.waves for launch in work.launches_in(wave))
    atoms = [as_atom(launch.measures[0]) for launch in launches if launch.measures]
    values = map(visit.partition._slots.last_register, visit.variant.program.measured)
    return dict(zip(atoms, values, strict=True))


def record(
    model: Any,
    feeds: Mapping[str, Any] | None,
    dims: Mapping[str, int] | None,
    threads: int,
    runs: int | None,
    options: Mapping[str, Any],
) -> Recording:
    settings, recorder = session_options(threads), _Recorder()
    settings.enable_profiling = True
    with contextlib.ExitStack() as ending:
        folder = ending.enter_context(draft_folder(Path(tempfile.gettempdir()), private=True))
        settings.profile_file_prefix = os.path.join(folder, "ort")
        with opening(model), sessions.intercepted(recorder.wrap):
            session = sessions.session(model, settings, **options)
        ending.callback(session.end_profiling)  # Windows deletes no file that is open.
        claimed, total = claimed_nodes(session)
        is_mixed = claimed < total
        if not is_mixed:
            session.end_profiling()
        fed = feeding.complete(session, feeds, dims)
        for _ in range(_WARM_UP_RUNS):
            fed.run(session)
        recorder.visits.clear()
        spans = _run(session, fed.values, runs, _MAX_RUNS_WITH_ORT if is_mixed else _MAX_RUNS)
        trace = Path(session.end_profiling()).read_bytes() if is_mixed else b"[]"
    return Recording(
        fed,
        [(end - start) / 1e9 for start, end in spans],
        _waves(recorder, spans),
        _ort_nodes(_events(trace)),
    )


def _run(session: Any, feeds: Any, runs: int | None, most: int) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    deadline = time.monotonic() + _SECONDS
    while len(spans) < (runs or _MIN_RUNS) or (
        runs is None and len(spans) < most and time.monotonic() < deadline
    ):
        start = time.perf_counter_ns()
        session.run(None, feeds)
        spans.append((start, time.perf_counter_ns()))
    return spans


def _waves(
    recorder: _Recorder, spans: list[tuple[int, int]]
) -> list[tuple[Wave, work.Sizes, Samples, AnyTarget]]:
    samples: dict[tuple[Variant, int], Samples] = defaultdict(Samples)
    targets = {visit.variant: visit.partition.target for visit in recorder.visits}
    starts = [start for start, _ in spans]
    for visit in recorder.visits:
        run = bisect.bisect_right(starts, visit.start) - 1
        for number, nanoseconds in enumerate(visit.waves):
            if visit.variant is not None and nanoseconds:
                offset = (visit.start - starts[run]) / 1e9
                samples[visit.variant, number].add(run, offset, nanoseconds / 1e9)
    return [
        (v.waves[number], recorder.sizes[v], found, targets[v])
        for (v, number), found in samples.items()
    ]


def _events(trace: bytes) -> list[dict[str, Any]]:
    text = trace.decode(errors="replace")
    try:
        return list(json.loads(text, strict=False))
    except ValueError:
        # Older versions of ORT do not escape the quotes and backslashes in a node's name.
        return [
            {"dur": int(length), "ts": int(start), "name": name, "args": dict(_PAIR.findall(rest))}
            for length, start, name, rest in _EVENT.findall(text)
        ]


def _ort_nodes(events: list[dict[str, Any]]) -> list[tuple[str, str, Samples]]:
    starts = sorted(e["ts"] for e in events if e.get("name") == "model_run")[_WARM_UP_RUNS:]
    samples: dict[tuple[str, str], Samples] = defaultdict(Samples)
    for event in events:
        details, run = event.get("args", {}), bisect.bisect_right(starts, event["ts"]) - 1
        op_type = details.get("op_name")
        # The time of a control-flow node is that of the nodes in its body.
        if (
            run >= 0
            and details.get("provider") not in (None, *sessions.get_ep_names())
            and op_type not in ("If", "Loop", "Scan")
        ):
            found = samples[event["name"].removesuffix("_kernel_time"), op_type]
            found.add(run, (event["ts"] - starts[run]) / 1e6, event["dur"] / 1e6)
    return [(name, op_type, found) for (name, op_type), found in samples.items()]
