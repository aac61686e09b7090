"""The CPU as the provider's device. `build` takes each partition through these stages:

1. Plan it (compiler/), or find its program in the plan cache or a compiled model (epcontext/).
2. If the session compiles its model, write the programs out (epcontext/).
3. Get each kernel's machine code (jit/), and link the program for the executor (runtime/).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nxrt import target
from nxrt.abi import backend
from nxrt.compiler.arena import Arena
from nxrt.compiler.unit import Part, Planned, Unit, error_in
from nxrt.custom_ops import Snapshot
from nxrt.ep import samples, settings
from nxrt.ep.variants import MAX_VARIANTS, Partition, planner_for
from nxrt.epcontext import plan_cache
from nxrt.epcontext.compatibility import user_ops as user_ops_in
from nxrt.epcontext.loading import Loader
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Node
from nxrt.jit import cache
from nxrt.options import Options, given_options
from nxrt.runtime.entry_points import EXECUTOR
from nxrt.runtime.slots import RunSlots

_CHOOSING_NODES = {"claim", "include_ops", "exclude_ops", "replacements"}
_NOT_SHAPING = _CHOOSING_NODES | {"cpu", "cores", "stored_code"}
"""Any other option may change a program, so a compiled model records it."""


class CpuDevice:
    def __init__(self, session_config: Mapping[str, str]) -> None:
        self._config, self._name = session_config, session_config[backend.NAME_KEY]
        self.options = Options.from_session_config(session_config, self._name)
        self._exports = settings.exports(session_config)
        self._shaping = _shaping(given_options(session_config, self._name))
        self.target = self._target_for(self.options.cpu)
        self._slots, self._arena = RunSlots(settings.borrows_memory(session_config)), Arena()
        self.keeps_plans = False
        """Set by a profiler before `build`: each variant is then planned, and keeps its waves."""
        self.partitions: list[Partition] = []
        self.export: backend.Export | None = None

    def warm_up(self, graph: Graph) -> None:
        """A cache that lacks the executor lacks all else: workers can start during planning."""
        is_compiled = self._config[backend.MODEL_COMPATIBILITY_KEY]
        if not is_compiled and cache.prepare(EXECUTOR, self.target, more_follow=True):
            from nxrt.compiler.cpu.gemm.usual import likely_kernels

            cache.prepare(likely_kernels(graph, self.target), self.target)

    def refusals(self, graph: Graph) -> dict[Node, str]:
        return {}

    def shared_compute(self) -> int:
        compute, _ = cache.addresses(EXECUTOR, self.target).values()
        return compute

    def build(self, graphs: Sequence[Graph], user_ops: Snapshot) -> list[Partition]:
        stored = [graph for graph in graphs if backend.is_context(graph.nodes[0], self._name)]
        loaded = self._load(stored, user_ops) if stored else {}
        parts = [loaded.get(graph) or self._from_source(graph) for graph in graphs]
        # Partitions that are too small to start the workers may do so together.
        planned = [part.first for part in parts if part.first and part.unit.target == self.target]
        cache.prepare([x for each in planned for x in each.program.kernels.values()], self.target)
        if self._exports:
            from nxrt.epcontext.export import export

            parts = list(map(_with_sampled_variants, parts))
            self.export = export(parts, self.target, self._shaping, self._config)
        return list(map(self._link, graphs, parts))

    def _target_for(self, cpu: str | None) -> target.Target:
        level = target.host() if cpu is None else target.LEVELS[cpu]
        if not (self._exports or _can_run(level)):
            raise NxrtError(
                f"code for {cpu} cannot run on this machine: only nxrt.compile can build for it"
            )
        precision = Options.parse(self._shaping).precision
        cores = self.options.cores or settings.pool_size(self._config) or target.core_count()
        level = dataclasses.replace(level, zeroes_padding=self._shaping.get("padding") == "skip")
        adders = cpu is None and target.host_has_spare_adders()
        return dataclasses.replace(level, precision=precision, has_spare_adders=adders, cores=cores)

    def _unit(self, graph: Graph, level: target.Target) -> Unit:
        return Unit(graph, level, self._arena, self.keeps_plans)

    def _from_source(self, graph: Graph) -> Part:
        unit = self._unit(graph, self.target)
        return Part(unit, self._plan(unit), graph.inputs, graph.outputs)

    def _plan(self, unit: Unit) -> Planned | None:
        def plan() -> Planned | None:
            return planner_for(unit).plan_ahead()

        first = plan() if self._exports else plan_cache.cached(unit, plan)
        if first:
            cache.prepare(first.program.kernels.values(), unit.target)
        unit.keep_constants()
        return first

    def _load(self, graphs: Sequence[Graph], user_ops: Snapshot) -> dict[Graph, Part]:
        loader = Loader(graphs, self._config)
        self._shaping = _shaping(loader.options) | self._shaping
        self.target = self._target_for(self.options.cpu)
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
            unit = self._unit(source, self.target)
            return Part(unit, self._plan(unit), *loader.names(fused))
        unit = self._unit(source, self._target_for(level))
        stored, executor = loader.restore(fused, unit)
        first, sampled = next(iter(stored), None), stored[1:]
        has_lost_outputs = len(source.outputs) != len(fused.nodes[0].outputs)
        if unit.keeps_plans or has_lost_outputs or user_ops_in(source):
            first, sampled = planner_for(unit).plan_ahead(), []
        return Part(unit, first, *loader.names(fused), executor, sampled)

    def _link(self, fused: Graph, part: Part) -> Partition:
        if not _can_run(part.unit.target):
            # The session that compiled for another machine builds its own code if it is run.
            unit = self._unit(part.unit.graph, self._target_for(None))
            part = dataclasses.replace(part, unit=unit, first=None, sampled=None)
        self.partitions.append(Partition(part, fused, self._slots))
        return self.partitions[-1]


def _with_sampled_variants(part: Part) -> Part:
    if (needed := samples.needed_by(part.unit.graph)) is None:
        return part
    if len(needed) + bool(part.first) > MAX_VARIANTS:
        message = f"the samples need more than the {MAX_VARIANTS} variants that a session keeps"
        raise error_in(part.unit.graph, message)
    return dataclasses.replace(part, sampled=list(map(planner_for(part.unit).plan, needed)))


def _shaping(options: Mapping[str, str]) -> dict[str, str]:
    return {name: options[name] for name in sorted(options.keys() - _NOT_SHAPING)}


def _can_run(level: target.Target) -> bool:
    return any(level.name == each.name for each in target.runnable())
