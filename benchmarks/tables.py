"""Lays the results out as tables of text."""

import math
from dataclasses import dataclass, field

from benchmarks import startup
from benchmarks.first_run import FirstRuns
from benchmarks.results import (
    DISQUALIFIED,
    AveragedGroup,
    Row,
    averaged_groups,
    geometric_mean,
    judge_lead,
    listed_targets_apply,
)
from benchmarks.scaling import CORES, LEAST_EFFICIENCY, Scaling
from nxrt.tools.bench import Engine, Measurement, Nxrt, OpenVino

MISSING = "-"
PARTIAL_NOTE = "† Not every node was claimed: the ratio is not nxrt's alone."
AVX2_NOTE = "The widest vectors of this CPU are AVX2, so it is judged by the AVX2 target."
LEAD_NOTE = (
    "On this CPU the target is to lead both ORT and OpenVINO; "
    "the AVX2 target is shown for comparison."
)


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def speed_table(rows: list[Row], engines: list[Engine], peak_gflops: float | None) -> Table:
    table = Table("Speed-up over ORT: median (quartiles)", ["workload", f"{engines[0].label} ms"])
    for engine in engines[1:]:
        table.columns += [f"{engine.label} ms", "speed-up", "error"]
        table.columns += ["claimed", "lead both", "AVX2 target"] if isinstance(engine, Nxrt) else []
    if any(isinstance(engine, Nxrt) for engine in engines):
        table.notes.append(AVX2_NOTE if listed_targets_apply() else LEAD_NOTE)
    if peak_gflops:
        table.columns.append("% of FMA peak")
        order = " / ".join(engine.label for engine in engines)
        table.notes.append(f"The FMA peak is {peak_gflops:.0f} GFLOP/s; shares are {order}.")
    groups = averaged_groups(rows)
    for row in rows:
        table.rows.append(_speed_cells(row, engines, peak_gflops))
        for group in (group for group in groups if row is group.rows[-1]):
            cells = _mean_cells(group, engines)
            table.rows.append(cells + [""] * (len(table.columns) - len(cells)))
        table.notes += _failures(row.workload.name, row.measurements)
        if row.self_difference is not None:
            table.notes.append(
                f"On {row.workload.name}, ORT differs from itself by up to "
                f"{row.self_difference:.0e} with its optimisations off."
            )
    if not all(measurement.whole for row in rows for measurement in row.measurements):
        table.notes.append(PARTIAL_NOTE)
    return table


def memory_table(rows: list[Row]) -> Table:
    table = Table("Loading and resident memory", ["workload", "engine", *_LOADING_COLUMNS])
    for row in rows:
        for measurement in row.measurements:
            cells = _loading_cells(measurement, row.measurements[0])
            table.rows.append([row.workload.name, measurement.engine, *cells])
    table.notes = _loading_notes([each for row in rows for each in row.measurements])
    return table


def scaling_table(estimates: dict[str, list[Scaling]]) -> Table:
    table = Table(
        "An estimate, not a measurement: the speed-up over one core that the schedule allows",
        ["workload", *(f"{n} cores" for n in CORES), "target", f"idles most at {CORES[0]}"],
    )
    for name, (first, *others) in estimates.items():
        cells = [f"{x.speedup:.1f}x ({x.speedup / x.cores:.0%})" for x in (first, *others)]
        verdict = "met" if first.speedup >= LEAST_EFFICIENCY * first.cores else "missed"
        step, share = first.idling[0]
        worst = f"{step}: {share:.0%}"
        table.rows.append([name, *cells, f"{LEAST_EFFICIENCY:.0%} {verdict}", worst])
    table.notes = ["It leaves out barriers and memory bandwidth, so a real machine gains less."]
    return table


def startup_table(results: list[FirstRuns]) -> Table:
    series = list(startup.UNSEEN_SHAPES)
    table = Table(
        "MiniLM at unseen shapes: first run over second run, median",
        ["engine", *series, "claimed", *_LOADING_COLUMNS],
    )
    measurements = [result.measurement for result in results]
    for result, measurement in zip(results, measurements, strict=True):
        ratios = [f"{result.ratio(s):.2f}x" if s in result.seconds else "failed" for s in series]
        loading = _loading_cells(measurement, measurements[0])
        table.rows.append([measurement.engine, *ratios, _claimed(measurement), *loading])
    table.notes = [
        f"Targets: first runs within {startup.FIRST_RUN_LIMIT}x, "
        f"loaded memory within {startup.MEMORY_LIMIT}x of ORT's.",
        *_loading_notes(measurements),
        *_failures("startup", measurements),
    ]
    return table


def _speed_cells(row: Row, engines: list[Engine], peak_gflops: float | None) -> list[str]:
    cells = [row.workload.name, _milliseconds(row.measurements[0])]
    for engine, measurement in zip(engines[1:], row.measurements[1:], strict=True):
        error = MISSING if measurement.error is None else f"{measurement.error:.0e}"
        cells += [_milliseconds(measurement), _speedup(measurement), error]
        if isinstance(engine, Nxrt):
            target = row.target(measurement)
            goal = f"{target:g}x" if target else ""
            cells += [_claimed(measurement), row.lead(measurement)]
            cells.append(f"{goal} {row.verdict(measurement)}".strip())
    if peak_gflops:
        shares = [
            f"{100 * row.flops / (each.seconds * peak_gflops * 1e9):.0f}"
            if each.seconds
            else MISSING
            for each in row.measurements
        ]
        cells.append(" / ".join(shares) if row.flops else "")
    return cells


def _mean_cells(group: AveragedGroup, engines: list[Engine]) -> list[str]:
    rows, cells = group.rows, [f"geometric mean: {group.name}", ""]
    rival = geometric_mean(rows, engines.index(OpenVino())) if OpenVino() in engines else None
    for position, engine in list(enumerate(engines))[1:]:
        mean = geometric_mean(rows, position)
        mark = "" if all(row.measurements[position].whole for row in rows) else "†"
        cells += ["", MISSING if mean is None else f"{mean:.2f}x{mark}", ""]
        if isinstance(engine, Nxrt):
            verdicts = {row.verdict(row.measurements[position]) for row in rows}
            reached = "met" if mean and mean >= group.target else "missed"
            excuse = min(verdicts.intersection(DISQUALIFIED), default=None)
            lead = excuse or judge_lead(mean or 0, rival)
            cells += ["", lead, f"{group.target}x {excuse or reached}"]
    return cells


def _milliseconds(measurement: Measurement) -> str:
    if measurement.seconds is None:
        return "failed"
    milliseconds = measurement.seconds * 1e3
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"


def _speedup(measurement: Measurement) -> str:
    if (speedup := measurement.speedup) is None:
        return MISSING
    mark = "" if measurement.whole else "†"
    return f"{speedup.median:.2f}x{mark} ({speedup.low:.2f}-{speedup.high:.2f})"


def _claimed(measurement: Measurement) -> str:
    # Rounded down, so that one node in 2,000 left over does not read as 100%.
    return MISSING if measurement.claimed is None else f"{math.floor(measurement.claimed * 100)}%"


_LOADING_COLUMNS = ["session s", "cold s", "baseline MiB", "loaded MiB", "peak MiB"]


def _loading_cells(measurement: Measurement, reference: Measurement) -> list[str]:
    loading, cold = measurement.loading, measurement.cold_loading
    if loading is None:
        return ["failed"] + [MISSING] * (len(_LOADING_COLUMNS) - 1)
    cells = [
        f"{loading.session_seconds:.2f}",
        f"{cold.session_seconds:.2f}" if cold else MISSING,
        f"{loading.baseline_bytes / 2**20:.0f}",
    ]
    for ours, theirs in zip(_growth(measurement), _growth(reference), strict=True):
        ratio = f" ({ours / theirs:.2f}x)" if ours and theirs and measurement != reference else ""
        cells.append(MISSING if ours is None else f"{ours / 2**20:.0f}{ratio}")
    return cells


def _growth(measurement: Measurement) -> tuple[int | None, int | None]:
    """The bytes above the baseline after loading, and at the peak of the runs."""
    loading, peak = measurement.loading, measurement.peak_bytes
    if loading is None:
        return None, None
    baseline = loading.baseline_bytes
    return loading.loaded_bytes - baseline, None if peak is None else peak - baseline


def _loading_notes(measurements: list[Measurement]) -> list[str]:
    notes = [
        "Loaded and peak leave out the baseline: Python, the inputs and the engine's libraries.",
        "Cold is session creation in an earlier process, where that had to compile kernels.",
    ]
    compiling = {each.engine for each in measurements if each.loading and each.loading.compiled}
    return notes + [
        f"{engine} loaded its compiler even on a warm cache, and its memory includes that."
        for engine in sorted(compiling)
    ]


def _failures(name: str, measurements: list[Measurement]) -> list[str]:
    return [
        f"{name} failed on {each.engine}: {' '.join(each.failure.split())[:400]}"
        for each in measurements
        if each.failure
    ]
