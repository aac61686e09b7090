"""What the CPU and the GPU share as devices. `build` takes each partition through these stages:

1. Plan it (compiler/), or find its program in the plan cache or a compiled model (epcontext/).
2. If the session compiles its model, write the programs out (epcontext/).
3. Get each kernel's machine code (jit/), and link the program for the executor (runtime/).
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from nxrt.abi import backend
from nxrt.compiler.arena import Arena
from nxrt.compiler.unit import Part, Planned, Unit, error_in
from nxrt.custom_ops import Snapshot
from nxrt.ep import samples, settings
from nxrt.ep.variants import MAX_VARIANTS, Partition, planner_for
from nxrt.epcontext import plan_cache
from nxrt.epcontext.compatibility import user_ops as user_ops_in
from nxrt.epcontext.loading import Loader
from nxrt.geometry import AnyTarget
from nxrt.graph import Graph, Node
from nxrt.jit.devices import cache_for
from nxrt.options import Options


class Builder(ABC):
    options: Options
    target: AnyTarget
    _caches_plans = True

    def __init__(self, session_config: Mapping[str, str], arena: Arena) -> None:
        self._config, self._name = session_config, session_config[backend.NAME_KEY]
        self._exports, self._arena = settings.exports(session_config), arena
        self._shaping: dict[str, str] = {}
        """The options that may change a program, which a compiled model therefore records."""
        self.keeps_plans = False
        """Set by a profiler before `build`: each variant is then planned, and keeps its waves."""
        self.partitions: list[Partition] = []
        self.export: backend.Export | None = None

    @abstractmethod
    def refusals(self, graph: Graph) -> Mapping[Node, str]: ...

    @abstractmethod
    def _target_for(self, cpu: str | None) -> AnyTarget:
        """The target of stored code that names this CPU level."""

    @abstractmethod
    def _open(self, graphs: Sequence[Graph]) -> Loader:
        """Opens the compiled model that holds these partitions."""

    @abstractmethod
    def _link(self, fused: Graph, part: Part) -> Partition: ...

    def build(self, graphs: Sequence[Graph], user_ops: Snapshot) -> list[Partition]:
        stored = [graph for graph in graphs if backend.is_context(graph.nodes[0], self._name)]
        loaded = self._load(stored, user_ops) if stored else {}
        parts = [loaded.get(graph) or self._from_source(graph) for graph in graphs]
        # Partitions that are too small to start the workers may do so together.
        planned = [part.first for part in parts if part.first and part.unit.target == self.target]
        kernels = [x for each in planned for x in each.program.kernels.values()]
        cache_for(self.target).prepare(kernels, self.target)
        if self._exports:
            from nxrt.epcontext.export import export

            parts = list(map(_with_sampled_variants, parts))
            self.export = export(parts, self.target, self._shaping, self._config)
        built = list(map(self._link, graphs, parts))
        self.partitions += built
        return built

    def _unit(self, graph: Graph, level: AnyTarget) -> Unit:
        return Unit(graph, level, self._arena, self.keeps_plans)

    def _from_source(self, graph: Graph) -> Part:
        unit = self._unit(graph, self.target)
        return Part(unit, self._plan(unit), graph.inputs, graph.outputs)

    def _plan(self, unit: Unit) -> Planned | None:
        def plan() -> Planned | None:
            return planner_for(unit).plan_ahead()

        is_cached = self._caches_plans and not self._exports
        first = plan_cache.cached(unit, plan) if is_cached else plan()
        if first:
            cache_for(unit.target).prepare(first.program.kernels.values(), unit.target)
        unit.keep_constants()
        return first

    def _load(self, graphs: Sequence[Graph], user_ops: Snapshot) -> dict[Graph, Part]:
        loader = self._open(graphs)
        return {x: self._load_one(x, user_ops.attach(loader.source(x)), loader) for x in graphs}

    def _load_one(self, fused: Graph, source: Graph, loader: Loader) -> Part:
        """Uses the stored code if it is valid here, and else plans the stored graph."""
        changes = (
            settings.apply_overrides(source, fused),
            settings.force_float32(source, self._config),
        )
        level = not any(changes) and loader.stored_level(fused, self._shaping)
        is_wanted = self.options.stored_code != "ignore" and self.options.cpu in (None, level)
        if not level or not is_wanted or self._exports:
            for node, reason in self.refusals(source).items():
                raise error_in(source, f"the compiled model holds it, but {reason}", node)
            unit = self._unit(source, self.target)
            return Part(unit, self._plan(unit), *loader.names(fused))
        unit = self._unit(source, self._target_for(level))
        stored, executor = loader.restore(fused, unit)
        first, sampled = next(iter(stored), None), stored[1:]
        has_lost_outputs = len(source.outputs) != len(fused.nodes[0].outputs)
        if unit.keeps_plans or has_lost_outputs or user_ops_in(source):
            first, sampled = planner_for(unit).plan_ahead(), []
        return Part(unit, first, *loader.names(fused), executor, sampled)


def _with_sampled_variants(part: Part) -> Part:
    if (needed := samples.needed_by(part.unit.graph)) is None:
        return part
    if len(needed) + bool(part.first) > MAX_VARIANTS:
        message = f"the samples need more than the {MAX_VARIANTS} variants that a session keeps"
        raise error_in(part.unit.graph, message)
    return dataclasses.replace(part, sampled=list(map(planner_for(part.unit).plan, needed)))
