"""Every workload, by name and by group.

    workload = workloads.get("resnet50")
    session = nxrt.session(workload.model())  # a path or bytes
    session.run(None, workload.feeds())

A group is a module of this package with a list called `WORKLOADS`; nothing else registers it.
"""

import fnmatch
import importlib
import pkgutil
from collections.abc import Iterable

from benchmarks.workload import Workload

__all__ = ["Workload", "get", "groups", "select"]


def groups() -> dict[str, list[Workload]]:
    return {
        module.name: importlib.import_module(f"{__name__}.{module.name}").WORKLOADS
        for module in pkgutil.iter_modules(__path__)
    }


def get(name: str) -> Workload:
    return _by_name()[name]


def select(patterns: Iterable[str]) -> list[Workload]:
    """The workloads that match group names, workload names or globs such as `conv-*`, each once."""
    by_group, by_name = groups(), _by_name()
    chosen: list[Workload] = []
    for pattern in patterns:
        matches = by_group.get(pattern) or [by_name[n] for n in fnmatch.filter(by_name, pattern)]
        if not matches:
            raise ValueError(
                f"no workload or group matches {pattern!r}; the groups are {', '.join(by_group)}"
            )
        chosen += [workload for workload in matches if workload not in chosen]
    return chosen


def _by_name() -> dict[str, Workload]:
    return {workload.name: workload for group in groups().values() for workload in group}
