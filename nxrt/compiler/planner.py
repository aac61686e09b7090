"""The compiler's entry: runs the pipeline on a unit, and finds the node behind a failed run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nxrt.compiler import pipeline
from nxrt.compiler.assemble.oversize import first_to_overflow, largest_user
from nxrt.compiler.debug import Dump
from nxrt.compiler.lowering import Feed, lower_graph
from nxrt.compiler.passes import watched_by
from nxrt.compiler.unit import Planned, Unit, debug_folder, error_in
from nxrt.errors import NxrtError
from nxrt.geometry import GpuTarget
from nxrt.graph import Graph
from nxrt.shape.guards import NeedsValue


@contextmanager
def _dumping(graph: Graph) -> Iterator[Dump | None]:
    """If `NXRT_DEBUG` names a folder, the passes that run meanwhile are written there."""
    if not debug_folder():
        yield None
        return
    with watched_by(dump := Dump(debug_folder(), graph)):
        yield dump


class Planner:
    def __init__(self, unit: Unit) -> None:
        self._graph, self._weights, self._target = unit.graph, unit.weights, unit.target
        self._keeps_plans = unit.keeps_plans

    def plan(self, feeds: Sequence[Feed] | None) -> Planned:
        try:
            with _dumping(self._graph) as dump:
                given = self._graph, feeds, self._weights
                if isinstance(self._target, GpuTarget):
                    program, waves = pipeline.compile_for_cuda(*given, self._target.geometry)
                else:
                    program, waves = pipeline.compile_for_cpu(*given, self._target)
        except OverflowError:
            raise self.overflow(feeds) from None
        return Planned(program, waves if self._keeps_plans else (), dump)

    def plan_ahead(self) -> Planned | None:
        """Compiles for symbolic sizes, before any run. None if it needs a run's actual inputs."""
        try:
            return self.plan(None)
        except NeedsValue:
            return None

    def overflow(self, feeds: Sequence[Feed] | None) -> NxrtError:
        node = first_to_overflow(lower_graph(self._graph, feeds).outputs)
        return error_in(self._graph, "a tensor's size overflows 64 bits", node)

    def no_workspace(self, feeds: Sequence[Feed], depth: int, size: int) -> NxrtError:
        assert not isinstance(self._target, GpuTarget)
        primitives = lower_graph(self._graph, feeds).outputs
        waves = pipeline.plan_for_cpu(primitives, self._weights, self._target)
        node = largest_user(waves, depth, size)
        return error_in(self._graph, f"cannot allocate {size:,} bytes of workspace", node)
