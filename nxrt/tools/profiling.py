"""`nxrt.profile`: where a run's time goes."""

from __future__ import annotations

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nxrt.compiler.launch import Wave
from nxrt.compiler.listing import Listing
from nxrt.geometry import AnyTarget
from nxrt.program import Kernel
from nxrt.target import core_count
from nxrt.tools import limits, work
from nxrt.tools.models import InputError, Model, model_files, model_name
from nxrt.tools.recording import Samples, record
from nxrt.tools.report import charts, markup
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import (
    Block,
    Cell,
    Code,
    Facts,
    Figure,
    Folded,
    Heading,
    Link,
    Meter,
    Table,
    Text,
    new_anchor,
)
from nxrt.tools.report.wording import counted, duration, fact, figure, node_text, tally
from nxrt.tools.steps import Step, source_of, step_of

_ROWS_SHOWN = 30


@dataclass(frozen=True)
class TimedStep:
    """Kernels that run together, or one node that ORT runs. Figures are for one run."""

    name: str
    provider: str
    """"nxrt" or "ort"."""
    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    seconds: float
    flops: int | None = None
    bytes: int | None = None
    step: Step | None = field(default=None, repr=False, compare=False)
    """Its kernels, as `explain` gives them. None for a node that ORT runs."""

    @property
    def gflops(self) -> float | None:
        return _rate(self.flops, self.seconds)

    @property
    def gbps(self) -> float | None:
        return _rate(self.bytes, self.seconds)


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """Times are medians over the runs. The peaks are this CPU's, and None for a GPU."""

    model: str
    inputs: str
    threads: int
    runs: int
    seconds: float
    peak_gflops: float | None
    peak_gbps: float | None
    steps: list[TimedStep]
    """In the order in which they run."""

    def to_dict(self) -> dict[str, Any]:
        keys = [x.name for x in fields(TimedStep) if x.name != "step"] + ["gflops", "gbps"]
        steps = [{key: getattr(step, key) for key in keys} for step in self.steps]
        return {x.name: getattr(self, x.name) for x in fields(self)} | {"steps": steps}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the steps, end to end, for Perfetto or `chrome://tracing`."""
        events, now = [], 0.0
        for step in self.to_dict()["steps"]:
            length = step.pop("seconds") * 1e6
            names = {"name": step.pop("name"), "cat": step["provider"], "args": step}
            events.append({**names, "ph": "X", "ts": now, "dur": length, "pid": 0, "tid": 0})
            now += length
        self._write(path, json.dumps({"traceEvents": events}))

    @property
    def _title(self) -> str:
        return f"Profile of {self.model}"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        ours = [step for step in self.steps if step.provider == "nxrt"]
        total = _merged(ours) if ours else None
        facts = [(duration(self.seconds), "a run"), fact(len(ours), "step", " on nxrt")]
        if total and total.gflops:
            peak = f" of {figure(self.peak_gflops)}" if self.peak_gflops else ""
            facts.append((figure(total.gflops), f"GFLOP/s{peak}"))
        if len(ours) < len(self.steps):
            in_ort = sum(step.seconds for step in self.steps if step.provider != "nxrt")
            facts.append(
                (duration(in_ort), f"in {counted(len(self.steps) - len(ours), 'ORT node')}")
            )
        yield Facts(facts)
        yield Text(
            f"Median of {counted(self.runs, 'run')} on {counted(self.threads, 'thread')}. "
            f"Inputs: {self.inputs}.",
            "faint",
        )
        if graphical:
            yield from self._timeline()
        alike: dict[object, list[TimedStep]] = defaultdict(list)
        for step in self.steps:
            alike[_kind(step)].append(step)
        groups = sorted(alike.values(), key=lambda group: -_merged(group).seconds)
        anchors = {_kind(group[0]): new_anchor() for group in groups if group[0].step}
        yield Heading("Steps, with equal ones added up")
        yield self._table(groups[:_ROWS_SHOWN], anchors)
        if rest := [step for group in groups[_ROWS_SHOWN:] for step in group]:
            yield Text(f"{counted(len(rest), 'more step')}: {duration(_merged(rest).seconds)}")
        yield Text(self._footnote, "faint")
        if graphical:
            every = self._table([[step] for step in self.steps], anchors)
            yield Folded(f"All {counted(len(self.steps), 'step')}, in order", [every])
            if anchors:
                yield Folded("The code of each step", list(self._details(groups, anchors)))

    @property
    def _footnote(self) -> str:
        if self.peak_gflops is None or self.peak_gbps is None:
            return "Each step is awaited, so its time includes the latency of a launch on the GPU."
        return (
            f"A full bar is this machine's measured limit: {figure(self.peak_gflops)} GFLOP/s in "
            f"float32, or {figure(self.peak_gbps)} GB/s from main memory. Caches are faster."
        )

    def _details(
        self, groups: Sequence[Sequence[TimedStep]], anchors: Mapping[Any, str]
    ) -> Iterator[Block]:
        """The targets of the rows' links. A hand-written kernel serves many, so it comes once."""
        positions = {id(timed): position for position, timed in enumerate(self.steps)}
        shared: dict[str, Folded] = {}
        for group in groups:
            if (step := group[0].step) is None:
                continue
            blocks = list(step._summary())
            for kernel in step._kernels:
                source = source_of(kernel, step._target)
                if kernel.source or kernel.foreign:
                    blocks.append(Code(source))
                    continue
                title = f"The hand-written kernel {kernel.name}"
                folded = shared.setdefault(source, Folded(title, [Code(source)], new_anchor()))
                blocks.append(Link(title, folded.anchor))
            hint = f"steps[{positions[id(group[0])]}].step shows it with its IR and assembly."
            title = step.name + f" (the first of {len(group)})" * (len(group) > 1)
            yield Folded(title, [*blocks, Text(hint, "faint")], anchors[_kind(group[0])])
        yield from shared.values()

    def _timeline(self) -> Iterator[Block]:
        kinds = [step.name.lstrip("0123456789 ").split()[0].rstrip(",") for step in self.steps]
        colours = {kind: markup.colour(i) for i, kind in enumerate(sorted(set(kinds) - {"ORT"}))}
        colours |= {"ORT": markup.GREY} if "ORT" in kinds else {}
        peak = self.peak_gflops or max((step.gflops or 0 for step in self.steps), default=0) or 1
        bars = [
            charts.Bar(
                step.seconds,
                (step.gflops or 0) / peak,
                colours[kind],
                f"{step.name}: {duration(step.seconds)}, {figure(step.gflops or 0)} GFLOP/s, "
                f"from {', '.join(step.nodes[:3])}",
            )
            for step, kind in zip(self.steps, kinds, strict=True)
        ]
        yield Heading("The run from left to right: each step's time, and its share of peak GFLOP/s")
        yield Figure(charts.timeline(bars, colours))

    def _table(self, groups: Sequence[Sequence[TimedStep]], anchors: Mapping[Any, str]) -> Table:
        total = sum(step.seconds for step in self.steps) or 1.0
        rows: list[list[Cell]] = []
        for group in groups:
            step = _merged(group)
            rows.append(
                [
                    Link(step.name, anchors[_kind(step)]) if step.step else Text(step.name),
                    tally(step.op_types, limit=5),
                    Text(node_text(next(iter(step.nodes), ""), 24), "faint"),
                    str(len(group)),
                    duration(step.seconds),
                    Meter(f"{step.seconds / total:.1%}", step.seconds / total),
                    _against(step.gflops, self.peak_gflops),
                    _against(step.gbps, self.peak_gbps),
                ]
            )
        columns = "Step", "Ops", "From node", ">Count", ">Time", ">Share", ">GFLOP/s", ">GB/s"
        return Table(columns, rows, spare=("From node", ">Share"))


def profile(
    model: Model,
    feeds: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    threads: int | None = None,
    runs: int | None = None,
    **options: object,
) -> Profile:
    """Times each step of a model, over `runs` runs or about a second.

    Inputs that `feeds` lacks are generated, with the sizes in `dims`. `options` are those of
    `nxrt.session`.
    """
    threads = core_count() if threads is None else threads
    if threads < 1 or (runs is not None and runs < 1):
        raise InputError("threads and runs must be at least 1")
    peaks: tuple[float | None, float | None] = None, None
    if options.get("device", "cpu") == "cpu":
        # Before the session exists, since its idle threads spin.
        peaks = limits.fma_peak_gflops(threads), limits.memory_peak_gbps(threads)
    recording = record(model, feeds, dims, threads, runs, options)
    files, listing = model_files(model), Listing()
    timed = [
        (found, _our_step(wave, sizes, found, target, listing))
        for wave, sizes, found, target in recording.waves
    ]
    for step in filter(None, (each.step for _, each in timed)):
        step._made_from(files)
    timed += [
        (found, TimedStep(f"ORT {op_type}", "ort", (name,), (op_type,), found.median))
        for name, op_type, found in recording.ort_nodes
    ]
    return Profile(
        model_name(model),
        str(recording.inputs),
        threads,
        len(recording.run_seconds),
        statistics.median(recording.run_seconds),
        *peaks,
        [step for _, step in sorted(timed, key=lambda pair: pair[0].first_start)],
    )._made_from(files)


def _our_step(
    wave: Wave, sizes: work.Sizes, samples: Samples, target: AnyTarget, listing: Listing
) -> TimedStep:
    wave, calls = work.in_use(wave, sizes), round(samples.calls / len(samples.seconds))
    flops: int | None
    traffic: int | None
    try:
        flops = calls * sum(work.flops(launch, sizes) for launch in wave)
        traffic = calls * sum(work.traffic(launch, sizes) for launch in wave)
        name = work.describe(wave, sizes)
    except work.UnknownSize:
        flops, traffic, name = None, None, work.describe(wave, str)
    step = step_of(wave, name, target, listing)
    return TimedStep(name, "nxrt", step.nodes, step.op_types, samples.median, flops, traffic, step)


def _kind(timed: TimedStep) -> tuple[str, tuple[str, ...], tuple[Kernel, ...]]:
    """Equal for the steps that one row adds up."""
    return timed.name, timed.op_types, timed.step._kernels if timed.step else ()


def _merged(steps: Sequence[TimedStep]) -> TimedStep:
    return replace(
        steps[0],
        seconds=sum(step.seconds for step in steps),
        flops=sum(step.flops or 0 for step in steps),
        bytes=sum(step.bytes or 0 for step in steps),
    )


def _rate(count: int | None, seconds: float) -> float | None:
    return None if count is None or not seconds else count / seconds / 1e9


def _against(rate: float | None, peak: float | None) -> Cell:
    if not rate:
        return ""
    return Meter(figure(rate), rate / peak) if peak else figure(rate)
