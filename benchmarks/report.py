"""A whole run, written for the terminal, as Markdown or as JSON."""

import json
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

from benchmarks import tables
from benchmarks.first_run import FirstRuns
from benchmarks.results import Row, averaged_groups, geometric_mean, listed_targets_apply
from benchmarks.scaling import Scaling
from nxrt.system.machine import usable_cpus
from nxrt.tools.bench import Engine, Method, Nxrt

_VERDICT_STYLES = {"met": "green", "missed|partial|behind": "yellow", "wrong|failed": "red"}


@dataclass
class Report:
    engines: list[Engine]
    method: Method
    show_memory: bool = False
    peak_gflops: float | None = None
    rows: list[Row] = field(default_factory=list)
    startup: list[FirstRuns] = field(default_factory=list)
    scaling: dict[str, list[Scaling]] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        """Whether ORT and nxrt ran everything, and agreed. Speed and rivals do not count."""
        ours = [place for place, engine in enumerate(self.engines) if isinstance(engine, Nxrt)]
        runs = [row.measurements for row in self.rows]
        runs += [[each.measurement for each in self.startup]] if self.startup else []
        return not any(run[place].failure for run in runs for place in (0, *ours)) and not any(
            row.verdict(row.measurements[place]) == "wrong" for row in self.rows for place in ours
        )

    def print(self) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        # A log file has no width to wrap at.
        console = Console(width=None if Console().is_terminal else 500, highlight=False)
        console.print(Text(self._conditions()))
        for table in self._tables():
            drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
            for place, column in enumerate(table.columns):
                drawn.add_column(
                    Text(column), justify="right" if place else "left", overflow="fold"
                )
            for row in table.rows:
                cells = [Text(cell) for cell in row]
                for cell in cells[1:]:
                    for words, style in _VERDICT_STYLES.items():
                        cell.highlight_regex(words, style)
                drawn.add_row(*cells)
            console.print(
                Text(f"\n{table.title}", "bold"), drawn, *map(Text, table.notes), sep="\n"
            )

    def markdown(self) -> str:
        blocks = [self._conditions()]
        for table in self._tables():
            rule = ["---"] + ["--:"] * (len(table.columns) - 1)
            lines = [f"| {' | '.join(cells)} |" for cells in (table.columns, rule, *table.rows)]
            blocks += [f"**{table.title}**", "\n".join(lines), *table.notes]
        return "\n\n".join(blocks) + "\n"

    def json(self) -> str:
        document = {
            "machine": _machine(),
            "method": asdict(self.method),
            "engines": [engine.label for engine in self.engines],
            "judged_by": "target" if listed_targets_apply() else "lead",
            "fma_peak_gflops": self.peak_gflops,
            "geometric_means": {
                group.name: [geometric_mean(group.rows, i) for i in range(len(self.engines))]
                for group in averaged_groups(self.rows)
            },
            "workloads": {
                row.workload.name: {
                    "target": row.workload.target,
                    "verdicts": {
                        each.engine: {"target": row.verdict(each), "lead": row.lead(each)}
                        for engine, each in zip(self.engines, row.measurements, strict=True)
                        if isinstance(engine, Nxrt)
                    },
                    "flops": row.flops,
                    "measurements": [asdict(each) for each in row.measurements],
                }
                for row in self.rows
            },
            "scaling": {name: list(map(asdict, each)) for name, each in self.scaling.items()},
            "startup": [asdict(each) for each in self.startup],
        }
        # JSON has no infinity, which is the error of an output with the wrong shape.
        return json.dumps(json.loads(json.dumps(document), parse_constant=str), indent=1) + "\n"

    def _tables(self) -> list[tables.Table]:
        found = []
        if self.rows:
            found.append(tables.speed_table(self.rows, self.engines, self.peak_gflops))
        if self.rows and self.show_memory:
            found.append(tables.memory_table(self.rows))
        if self.scaling:
            found.append(tables.scaling_table(self.scaling))
        if self.startup:
            found.append(tables.startup_table(self.startup))
        return found

    def _conditions(self) -> str:
        machine = ", ".join(f"{key} {value}" for key, value in _machine().items())
        method = self.method
        rounds = f"{method.rounds} rounds of {method.burst_seconds} s"
        return f"{machine}; {method.threads} threads, {rounds}."


def _machine() -> dict[str, str | int]:
    listing = Path("/proc/cpuinfo")
    cpu = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    versions = {
        package: distribution.version
        for package in ("onnxruntime", "openvino")
        for distribution in metadata.distributions(name=package)
    }
    name = cpu[1] if cpu else platform.processor() or platform.machine()
    return {"CPU": name, "cores": usable_cpus(), **versions}
