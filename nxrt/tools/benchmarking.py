"""`nxrt.bench`: a model or an op on nxrt, side by side with ORT or any other engine."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nxrt import custom_ops
from nxrt.extend.python import PythonOp
from nxrt.target import core_count
from nxrt.tools import limits, sweeps
from nxrt.tools.bench import Engine, Measurement, Method, compare, runs_to_pay_back
from nxrt.tools.bench.accuracy import leaves
from nxrt.tools.bench.subject import Loading
from nxrt.tools.entrants import chosen_engines, for_case
from nxrt.tools.explaining import explain
from nxrt.tools.models import InputError, Model, model_files, model_name
from nxrt.tools.report import charts, markup
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Cell, Figure, Meter, Table, Text
from nxrt.tools.report.wording import clip, counted, duration, figure, one_line

_ROUNDS = 11
_SHAPES = (16, 64), (128, 256), (1024, 1024)


@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    subject: str
    rows: list[dict[str, Any]]
    """One for each case, thread count and engine, as `pandas.DataFrame` takes them."""
    _engines: list[str] = field(repr=False)
    _lends_kernels: bool = field(default=False, repr=False)
    _swept: str | None = field(default=None, repr=False)
    """The one dimension that has several sizes, if there is just one."""

    def to_dict(self) -> dict[str, Any]:
        return {"subject": self.subject, "rows": self.rows}

    @property
    def _title(self) -> str:
        return f"Benchmark of {self.subject}"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        reference, count = self._engines[0], len(self._engines)
        pairs = [(self.rows[i - i % count], row) for i, row in enumerate(self.rows) if i % count]
        if graphical and (plots := list(self._plots())):
            yield from map(Figure, plots)
            yield Text(
                "Dashed lines are this machine's measured limits: the time to move the inputs and "
                "outputs through main memory, which data in a cache can beat, and to do the "
                "arithmetic at the peak float32 rate.",
                "faint",
            )
        if graphical and any(row["speedup"] for _, row in pairs):
            yield Figure(self._chart())
        if count == 1:
            columns = ["Case", ">Threads", f">{reference}", ">GB/s", ">Compile"]
            yield Table(columns, list(map(_lone_cells, self.rows)))
        for engine in self._engines[1:]:
            columns = ["Case", ">Threads", f">{reference}", f">{engine}", ">Speed-up"]
            columns += [">Quartiles", ">Error", ">Claimed", ">Compile", ">Pays back"]
            rows = [_cells(x, y) for x, y in pairs if y["engine"] == engine]
            yield Table(columns, rows, spare=(">Quartiles", ">Compile"))
        for row in self.rows:
            if row["failure"]:
                yield Text(f"{row['engine']} failed on {row['case']}: {row['failure']}", "bad")
        if any(row["claimed"] not in (None, 1.0) for row in self.rows):
            yield Text("Where less than 100% is claimed, ORT ran the other nodes.", "bad")
        if self._lends_kernels:
            yield Text(
                "ort borrows nxrt's kernel for any user-defined op that it lacks, so Error "
                "says nothing of that op: use `check`.",
                "faint",
            )
        if count == 1:
            yield Text(
                "To compare it, give the op a reference=, or add a function to engines.", "faint"
            )
            return
        yield Text(
            f"Speed-up: the median of {_ROUNDS} paired rounds after a warm-up, with each engine in "
            f"its own process. Error: relative L2 against {reference}. Pays back: the runs "
            "that make up for a slower start, with the compile if this benchmark met one.",
            "faint",
        )

    def _plots(self) -> Iterator[str]:
        """Time over size, for each dtype and thread count that has two sizes or more."""
        groups: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
        across = self._swept or "elements"
        for row in self.rows:
            if row["seconds"] and row[across]:
                groups[row.get("dtype", "") if self._swept is None else "", row["threads"]].append(
                    row
                )
        for (dtype, threads), rows in groups.items():
            if len({row[across] for row in rows}) < 2:
                continue
            curves = [
                charts.Curve(
                    name,
                    _points([x for x in rows if x["engine"] == name], across, "seconds"),
                    paint,
                )
                for name, paint in self._colours().items()
            ]
            memory = f"memory, {figure(rows[0]['peak_gbps'])} GB/s"
            curves.append(
                charts.Curve(memory, _points(rows, across, "memory_seconds"), markup.GREY, "7 4")
            )
            peak = f"arithmetic, {figure(rows[0]['peak_gflops'])} GFLOP/s"
            curves.append(
                charts.Curve(peak, _points(rows, across, "arithmetic_seconds"), markup.GREY, "2 3")
            )
            title = ", ".join(filter(None, ("Time of one run", dtype, counted(threads, "thread"))))
            yield charts.log_log(
                [x for x in curves if x.points], title, self._swept or "input elements"
            )

    def _colours(self) -> dict[str, str]:
        """nxrt and ORT come first, so that they have the same colours from report to report."""
        order = sorted(
            self._engines, key=lambda name: (name.lower() != "nxrt", name.lower() != "ort")
        )
        return {name: markup.colour(i) for i, name in enumerate(order)}

    def _chart(self) -> str:
        colours = {name: self._colours()[name] for name in self._engines[1:]}
        sweeps_threads = len({row["threads"] for row in self.rows}) > 1
        bars = [
            charts.Ratio(
                row["case"] + f", {counted(row['threads'], 'thread')}" * sweeps_threads,
                *(row["speedup_low"], row["speedup"], row["speedup_high"]),
                colours[row["engine"]],
            )
            for row in self.rows
            if row["speedup"]
        ]
        legend = {
            f"speed-up of {name} over {self._engines[0]}": paint for name, paint in colours.items()
        }
        return charts.ratios(bars, legend)


def bench(
    subject: Model | PythonOp,
    feeds: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    shapes: Sequence[Any] | None = None,
    dtypes: Any = "float32",
    attributes: Mapping[str, Any] | None = None,
    opset: int = 21,
    threads: int | Sequence[int] | None = None,
    engines: Sequence[Any] | Mapping[str, Any] | None = None,
    seconds: float = 1.0,
    **options: object,
) -> Benchmark:
    """Times a model, a decorated function, or with `shapes` the op that `subject` names.

    A model sweeps over the lists in `dims`, and an op over `shapes` and `dtypes`. Each entry of
    `shapes` is one shape, or a list with a shape for each input, where an array stands for a
    constant. An engine is a name, a decorated function, or any callable that takes the inputs and
    returns the outputs; a dict gives them labels. Each gets about `seconds` for each case, and
    the first is the reference. `options` are those of `nxrt.session`.
    """
    if not seconds > 0:
        raise InputError("a benchmark needs seconds above 0")
    methods = [
        Method(int(count), _ROUNDS, seconds / _ROUNDS, warm_up_seconds=0.3 * seconds)
        for count in sweeps.listed(core_count() if threads is None else threads)
    ]
    op, files, given = None, [], attributes or {}
    if isinstance(subject, PythonOp):
        op = name = subject._schema.name
        if dims is not None or not (feeds is None or shapes is None):
            raise InputError("a decorated function takes either feeds or shapes, and no dims")
    elif shapes is None:
        if attributes is not None or dtypes != "float32":
            raise InputError("dtypes and attributes apply to an op: give shapes too")
        name, files = model_name(subject), model_files(subject)
    elif not isinstance(subject, str) or feeds is not None or dims is not None:
        raise InputError("with shapes, give the name of an op, and neither feeds nor dims")
    else:
        op = name = subject
    options = {"claim": "all", **options} if op else options
    with custom_ops.in_force(*[subject] if isinstance(subject, PythonOp) else []):
        entrants = chosen_engines(engines, op, given, options)
        cases: Iterable[sweeps.Case]
        if isinstance(subject, PythonOp) and feeds is not None:
            cases = [sweeps.fed_op_case(subject, feeds, given, opset)]
        elif op is not None:
            cases = sweeps.op_cases(op, _SHAPES if shapes is None else shapes, dtypes, given, opset)
        else:
            cases = sweeps.model_cases(subject, feeds, dims or {}, options)  # type: ignore[arg-type]
        rows = [row for case in cases for row in _rows(case, entrants, methods, options)]
        is_ours = op is None or op in (schema.name for schema in custom_ops.new_schemas())
        lends = "ort" in entrants and is_ours and bool(custom_ops.new_schemas())
    swept = [key for key, sizes in (dims or {}).items() if len(sweeps.listed(sizes)) > 1]
    found = Benchmark(name, rows, list(entrants), lends, swept[0] if len(swept) == 1 else None)
    return found._made_from(files)


def _rows(
    case: sweeps.Case,
    entrants: Mapping[str, Engine],
    methods: Sequence[Method],
    options: Mapping[str, Any],
) -> Iterator[dict[str, Any]]:
    engines, flops = [for_case(x, case) for x in entrants.values()], _flops(case, options)
    inputs = [leaf for value in case.feeds.values() for leaf in leaves(value)]
    read = sum(x.nbytes for x in (*inputs, *case.operands) if isinstance(x, np.ndarray))
    for method in methods:
        results = compare(case.model, case.feeds, engines, method)
        moved = read + max(result.output_bytes or 0 for result in results)
        gflops, gbps = (
            limits.fma_peak_gflops(method.threads),
            limits.memory_peak_gbps(method.threads),
        )
        work = {
            "elements": sum(x.size for x in inputs),
            "bytes": moved,
            "flops": flops,
            "peak_gbps": gbps,
            "peak_gflops": gflops,
            "memory_seconds": moved / gbps / 1e9,
            "arithmetic_seconds": flops and flops / gflops / 1e9,
        }
        common = {**work, **case.columns, "case": case.label, "threads": method.threads}
        for label, result in zip(entrants, results, strict=True):
            yield {**common, "engine": label, **_figures(result, results[0])}


def _flops(case: sweeps.Case, options: Mapping[str, Any]) -> int | None:
    """As `profile` counts them. None if ORT or a user's kernel does any of the work."""
    with contextlib.suppress(Exception):  # An engine that fails on the model will say why.
        found = explain(case.model, dims=case.sizes, **options)
        kernels = (
            x for each in found.partitions for step in each.steps or () for x in step._kernels
        )
        counts: list[Any] = [partition.flops for partition in found.partitions]
        if not (found.declined or None in counts or any(x.foreign for x in kernels)):
            return int(sum(counts))
    return None


def _points(rows: Sequence[Mapping[str, Any]], across: str, key: str) -> list[tuple[int, float]]:
    return sorted({(row[across], row[key]) for row in rows if row[key]})


def _start_seconds(loading: Loading | None) -> float | None:
    return loading.session_seconds + loading.first_run_seconds if loading else None


def _figures(result: Measurement, reference: Measurement) -> dict[str, Any]:
    speedup, theirs = result.speedup, _start_seconds(reference.loading) or 0.0
    load, cold_load = _start_seconds(result.loading), _start_seconds(result.cold_loading)
    return {
        "seconds": result.seconds,
        "speedup": speedup and speedup.median,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
        "error": result.error,
        "claimed": result.claimed,
        "load_seconds": load,
        "compile_seconds": max(cold_load - load, 0.0) if cold_load and load else None,
        "payback_runs": load and runs_to_pay_back(load - theirs, result),
        "cold_payback_runs": cold_load and runs_to_pay_back(cold_load - theirs, result),
        "failure": result.failure and clip(one_line(result.failure), 400),
    }


def _time(seconds: float | None) -> str:
    return "failed" if seconds is None else duration(seconds)


def _compile_time(row: Mapping[str, Any]) -> Cell:
    if row["compile_seconds"] is None:
        return Text("" if row["claimed"] is None else "cached", "faint")
    return duration(row["compile_seconds"])


def _payback(row: Mapping[str, Any]) -> Cell:
    runs = row["payback_runs"] if row["cold_payback_runs"] is None else row["cold_payback_runs"]
    if runs is None:
        return Text("never" if row["speedup"] else "", "faint")
    return counted(runs, "run") if runs else "at once"


def _lone_cells(row: Mapping[str, Any]) -> list[Cell]:
    rate = row["seconds"] and row["bytes"] / row["seconds"] / 1e9
    meter = Meter(figure(rate), rate / row["peak_gbps"]) if rate else ""
    return [row["case"], str(row["threads"]), _time(row["seconds"]), meter, _compile_time(row)]


def _cells(reference: Mapping[str, Any], row: Mapping[str, Any]) -> list[Cell]:
    speedup, claimed = row["speedup"], row["claimed"]
    return [
        row["case"],
        str(row["threads"]),
        _time(reference["seconds"]),
        _time(row["seconds"]),
        f"{speedup:.2f}×" if speedup else "",
        Text(f"{row['speedup_low']:.2f}–{row['speedup_high']:.2f}" if speedup else "", "faint"),
        "" if row["error"] is None else f"{row['error']:.1e}",
        # Rounded down, so that 100% means every node.
        "" if claimed is None else f"{int(100 * claimed)}%",
        _compile_time(row),
        _payback(row),
    ]
