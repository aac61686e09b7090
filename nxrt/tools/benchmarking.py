"""`nxrt.bench`: a model or an op on nxrt, side by side with ORT."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nxrt import custom_ops
from nxrt.options import Options, as_text
from nxrt.target import core_count
from nxrt.tools import sweeps
from nxrt.tools.bench import Engine, Measurement, Method, Nxrt, compare, parse_engine
from nxrt.tools.models import InputError, Model, model_files, model_name
from nxrt.tools.report import charts, markup
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Cell, Figure, Table, Text
from nxrt.tools.report.wording import clip, counted, duration, one_line

_ROUNDS = 11


@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    subject: str
    rows: list[dict[str, Any]]
    """One for each case, thread count and engine, as `pandas.DataFrame` takes them."""
    _engines: list[str] = field(repr=False)
    _lends_kernels: bool = field(default=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"subject": self.subject, "rows": self.rows}

    @property
    def _title(self) -> str:
        return f"Benchmark of {self.subject}"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        reference, count = self._engines[0], len(self._engines)
        pairs = [(self.rows[i - i % count], row) for i, row in enumerate(self.rows) if i % count]
        if graphical and any(row["speedup"] for _, row in pairs):
            yield Figure(self._chart())
        for engine in self._engines[1:]:
            columns = ["Case", ">Threads", f">{reference}", f">{engine}", ">Speed-up"]
            columns += [">Quartiles", ">Error", ">Claimed", ">Compile"]
            rows = [_cells(x, y) for x, y in pairs if y["engine"] == engine]
            yield Table(columns, rows, spare=(">Quartiles",))
        for row in self.rows:
            if row["failure"]:
                yield Text(f"{row['engine']} failed on {row['case']}: {row['failure']}", "bad")
        if any(row["claimed"] not in (None, 1.0) for row in self.rows):
            yield Text("Where less than 100% is claimed, ORT ran the other nodes.", "bad")
        if self._lends_kernels:
            yield Text("ort borrows nxrt's kernel for any user-defined op that it lacks.", "faint")
        yield Text(
            f"Speed-up: the median of {_ROUNDS} paired rounds after a warm-up, with each engine in "
            f"its own process. Error: relative L2 against {reference}.",
            "faint",
        )

    def _chart(self) -> str:
        colours = {name: markup.colour(i) for i, name in enumerate(self._engines[1:])}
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
    subject: Model,
    feeds: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    shapes: Sequence[Any] | None = None,
    dtypes: Any = "float32",
    attributes: Mapping[str, Any] | None = None,
    opset: int = 21,
    threads: int | Sequence[int] | None = None,
    engines: Sequence[str] = ("ort", "nxrt"),
    seconds: float = 1.0,
    **options: object,
) -> Benchmark:
    """Times a model, or with `shapes` the op that `subject` names.

    A model sweeps over the lists in `dims`, and an op over `shapes` and `dtypes`. Each entry of
    `shapes` is one shape, or a list with a shape for each input, where an array stands for a
    constant. Each engine gets about `seconds` for each case, and the first is the reference.
    `options` are those of `nxrt.session`.
    """
    if shapes is None:
        if attributes is not None or dtypes != "float32":
            raise InputError("dtypes and attributes apply to an op: give shapes too")
        name, cases = model_name(subject), sweeps.model_cases(subject, feeds, dims or {}, options)
    elif not isinstance(subject, str) or feeds is not None or dims is not None:
        raise InputError("with shapes, give the name of an op, and neither feeds nor dims")
    else:
        name, cases = subject, sweeps.op_cases(subject, shapes, dtypes, attributes or {}, opset)
        options = {"claim": "all", **options}
    labels = sweeps.listed(engines)
    if len(set(labels)) < max(len(labels), 2) or not seconds > 0:
        raise InputError("a benchmark needs two or more different engines, and seconds above 0")
    entrants = [_engine(label, options) for label in labels]
    methods = [
        Method(int(count), _ROUNDS, seconds / _ROUNDS, warm_up_seconds=0.3 * seconds)
        for count in sweeps.listed(core_count() if threads is None else threads)
    ]
    rows = []
    for case in cases:
        for method in methods:
            results = compare(case.model, case.feeds, entrants, method)
            common = {**case.columns, "case": case.label, "threads": method.threads}
            rows += [
                {**common, "engine": label, **_figures(result)}
                for label, result in zip(labels, results, strict=True)
            ]
    found = Benchmark(name, rows, labels, "ort" in labels and bool(custom_ops.new_schemas()))
    return found._made_from(model_files(subject) if shapes is None else ())


def _engine(label: str, options: Mapping[str, object]) -> Engine:
    try:
        engine = parse_engine(label)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not engine.installed:
        raise InputError(f"the engine {label!r} needs `pip install {engine.package}`")
    if not isinstance(engine, Nxrt):
        return engine
    given = {**{key: as_text(value) for key, value in options.items()}, **engine.options}
    Options.parse({key: x for key, x in given.items() if key not in ("device", "strict")})
    return Nxrt(given)


def _figures(result: Measurement) -> dict[str, Any]:
    speedup, warm, cold = result.speedup, result.loading, result.cold_loading
    load = warm and warm.session_seconds + warm.first_run_seconds
    cold_load = cold and cold.session_seconds + cold.first_run_seconds
    return {
        "seconds": result.seconds,
        "speedup": speedup and speedup.median,
        "speedup_low": speedup and speedup.low,
        "speedup_high": speedup and speedup.high,
        "error": result.error,
        "claimed": result.claimed,
        "load_seconds": load,
        "compile_seconds": max(cold_load - load, 0.0) if cold_load and load else None,
        "failure": result.failure and clip(one_line(result.failure), 400),
    }


def _cells(reference: Mapping[str, Any], row: Mapping[str, Any]) -> list[Cell]:
    def time(seconds: float | None) -> str:
        return "failed" if seconds is None else duration(seconds)

    speedup, claimed, compiling = row["speedup"], row["claimed"], row["compile_seconds"]
    return [
        row["case"],
        str(row["threads"]),
        time(reference["seconds"]),
        time(row["seconds"]),
        f"{speedup:.2f}×" if speedup else "",
        Text(f"{row['speedup_low']:.2f}–{row['speedup_high']:.2f}" if speedup else "", "faint"),
        "" if row["error"] is None else f"{row['error']:.1e}",
        # Rounded down, so that 100% means every node.
        "" if claimed is None else f"{int(100 * claimed)}%",
        Text("" if claimed is None else "cached", "faint")
        if compiling is None
        else time(compiling),
    ]
