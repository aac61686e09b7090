"""Finds the variants that sample inputs need, for `nxrt.compile` to store.

Only a run shows what reaches a partition. So a rehearsal, an ordinary session that claims as the
compiling one will, runs the samples. Whenever a partition asks for a variant, the sizes and
elements that planning reads are noted. The compiling session plans from those, for its own target.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from nxrt.graph import Graph

if TYPE_CHECKING:
    from nxrt.compiler.lowering import Feed

REHEARSAL_KEY = "nxrt.rehearsal"
"""With this config entry, nodes are claimed as for a compiled model."""

_in_force: ContextVar[Notes | None] = ContextVar("notes", default=None)


def _key(graph: Graph) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(graph.inputs), frozenset(graph.outputs)


class Notes:
    """For each partition, the inputs of the runs that asked for a variant."""

    def __init__(self, partitions: Sequence[Any]) -> None:
        self._runs: dict[object, list[dict[str, Feed]]] = {_key(x.graph): [] for x in partitions}
        for partition in partitions:
            partition.notes = self

    def taking(self, graph: Graph, feeds: Sequence[Feed]) -> list[Feed]:
        """Gives feeds that note what is read from them. The run's memory will be gone later."""
        pairs = list(map(_noting, feeds))
        self._runs[_key(graph)].append(dict(zip(graph.inputs, (x for _, x in pairs), strict=True)))
        return [live for live, _ in pairs]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)


def _noting(feed: Feed) -> tuple[Feed, Feed]:
    """One feed that reads the run's memory, and one that repeats what the first has read."""
    read: dict[int, int] = {}
    live = type(feed)(feed.shape, lambda index: read.setdefault(index, feed.element(index)))
    return live, type(feed)(feed.shape, read.__getitem__)


def needed_by(graph: Graph) -> list[list[Feed]] | None:
    """The feeds of each variant that the samples need. None if no sample has tried the graph."""
    notes = _in_force.get()
    runs = notes._runs.get(_key(graph)) if notes else None
    return None if runs is None else [[run[name] for name in graph.inputs] for run in runs]
