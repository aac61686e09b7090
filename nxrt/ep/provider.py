"""The CPU provider of one session: claims nodes, then compiles the partitions.

The compiler is imported only where it is used: a compiled model loads without it.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nxrt import custom_ops, target
from nxrt.abi import backend, context
from nxrt.abi.backend import Compiled
from nxrt.compiler.arena import Arena
from nxrt.compiler.planner import Part, Planner
from nxrt.ep.bodies import WAIT_KEY, Bodies
from nxrt.ep.variants import Partition
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Node, ValueType
from nxrt.jit import cache
from nxrt.jit.cache import executor_kernels
from nxrt.options import Options
from nxrt.runtime import settings
from nxrt.runtime.slots import RunSlots

if TYPE_CHECKING:
    from nxrt.compiler.claim.declines import Declines
    from nxrt.compiler.claim.partition import Declined
    from nxrt.epcontext.export import Export
    from nxrt.epcontext.loading import Loader

_NOT_SHAPING = {
    "claim",
    "include_ops",
    "exclude_ops",
    "cpu",
    "cores",
    "stored_code",
    "replacements",
}
"""Any other option may shape a program, so a compiled model records it."""

_logger = logging.getLogger("nxrt")


class Provider:
    def __init__(
        self, options: Options, session_config: Mapping[str, str], log: Callable[[str], None]
    ) -> None:
        self._options, self._config, self._log = options, session_config, log
        self._name = session_config[backend.NAME_KEY]
        self._exports = settings.exports(session_config)
        self._shaping = _shaping_options(session_config, self._name)
        self._target = self._target_for(options.cpu)
        self._slots, self._arena = RunSlots(settings.borrows_memory(session_config)), Arena()
        self._types: dict[tuple[str, str], ValueType] = {}
        """What lowering found out about each partition's inputs, by reading op and name."""
        self._bodies, self._is_in_body = Bodies(session_config.get(WAIT_KEY) == "1"), False
        self._user_ops = custom_ops.Snapshot(replaces=options.replacements == "use")
        self._declined: list[Declined] = []
        self._left_by_model: list[Node] = []
        self.keeps_plans = False
        """Set by a profiler before `compile`: each variant is then planned, and keeps its waves."""
        self.refusal: Callable[[Node], str | None] = options.refusal
        if reason := settings.reason_to_claim_nothing(session_config):
            _logger.warning("nxrt leaves this model to ORT. %s", reason)
            self.refusal = lambda node: None if custom_ops.needs_nxrt(node) else reason
        self._has_warned_of_order = False
        self.partitions: list[Partition] = []
        self.export: Export | None = None

    def _target_for(self, cpu: str | None) -> target.Target:
        if cpu is not None and cpu not in target.LEVELS:
            raise NxrtError(f"unknown CPU level {cpu!r}; valid levels: {', '.join(target.LEVELS)}")
        level = target.host() if cpu is None else target.LEVELS[cpu]
        if not (self._exports or _can_run(level)):
            raise NxrtError(
                f"code for {cpu} cannot run on this machine: only nxrt.compile can build for it"
            )
        rounds = Options.parse(self._shaping).precision == "bf16"
        cores = self._options.cores or settings.pool_size(self._config) or target.core_count()
        return dataclasses.replace(level, rounds_products=rounds, cores=cores)

    @property
    def declined(self) -> list[Declined]:
        from nxrt.compiler.claim.partition import Declined

        reason = "the compiled model leaves it to ORT: pass claim=all to compile it now"
        return [Declined(node, reason) for node in self._left_by_model] or self._declined

    @functools.cached_property
    def _declines(self) -> Declines:
        from nxrt.compiler.claim.declines import Declines

        return Declines()

    def claim(self, graph: Graph) -> list[list[int]]:
        self._is_in_body = graph.is_subgraph
        free = {node: position for position, node in enumerate(graph.nodes) if not node.assigned_to}
        stored = [[free.pop(node)] for node in list(free) if backend.is_context(node, self._name)]
        if self._exports and (graph.is_subgraph or self.export):
            # ORT writes EPContext nodes for the main graph only, and from one `Compile` only.
            return []
        if self._bodies.must_wait(graph):
            return stored
        is_compiled = stored or self._config[backend.MODEL_COMPATIBILITY_KEY]
        if is_compiled and not (free and self._options.claim == "all"):
            if stored:
                self._left_by_model = list(free)
            return stored
        nodes = list(graph.nodes)
        for [position] in stored:
            nodes[position] = dataclasses.replace(nodes[position], assigned_to=self._name)
        return stored + self._claim_source(dataclasses.replace(graph, nodes=nodes))

    def _claim_source(self, graph: Graph) -> list[list[int]]:
        from nxrt.compiler.claim.partition import find_claims

        self._types.clear()
        self._warn_of_order(graph)
        graph = self._user_ops.attach(self._bodies.restore(graph))
        while True:
            claims = find_claims(graph, self._options.claim == "all", self.refusal)
            claimed = {node for nodes in claims.partitions for node in nodes}
            if not (self._exports and context.mark_unsaveable(graph, claimed)):
                break
        self._declined = self._declines.update(graph, claims)
        for each in claims.declined:
            if not each.node.assigned_to:
                self._log(f"nxrt declined {each.node.label}: {each.reason}")
        for node in (node for node in graph.nodes if node in claimed):
            self._types.update({(node.label, name): claims.types[name] for name in node.reads})
        positions = {node: position for position, node in enumerate(graph.nodes)}
        return [[positions[node] for node in nodes] for nodes in claims.partitions]

    def _warn_of_order(self, graph: Graph) -> None:
        """`ort.get_available_providers()` lists ORT's CPU provider before every plugin."""
        taken = (node for node in graph.nodes if node.assigned_to == "CPUExecutionProvider")
        if graph.is_subgraph or self._has_warned_of_order or all(map(self._declines.has, taken)):
            return
        self._has_warned_of_order = True
        _logger.warning(
            "nxrt gets only the nodes that CPUExecutionProvider cannot run, because that comes "
            "first among the session's providers. Put %s before it.",
            self._name,
        )

    def compile(self, graphs: Sequence[Graph]) -> list[Compiled]:
        graphs = [self.with_types(self._bodies.absorb(graph)) for graph in graphs]
        stored = [graph for graph in graphs if backend.is_context(graph.nodes[0], self._name)]
        if self._is_in_body and not stored:
            compute, _ = cache.addresses(executor_kernels(), self._target).values()
            return [self._bodies.defer(graph, compute, self._build) for graph in graphs]
        parts = self._load(stored) if stored else {}
        parts = {graph: parts.get(graph) or self._plan(graph) for graph in graphs}
        if self._exports:
            from nxrt.epcontext.export import Export

            self.export = Export(list(parts.values()), self._target, self._shaping, self._config)
        return [self._link(graph, part) for graph, part in parts.items()]

    def _planner(self, graph: Graph, level: target.Target) -> Planner:
        return Planner(graph, level, self._arena, self.keeps_plans)

    def _plan(self, graph: Graph) -> Part:
        from nxrt.epcontext import plan_cache

        planner = self._planner(graph, self._target)
        first = planner.plan_ahead() if self._exports else plan_cache.plan_ahead(planner)
        planner.keep_constants()
        return Part(planner, first, graph.inputs, graph.outputs)

    def _load(self, graphs: Sequence[Graph]) -> dict[Graph, Part]:
        from nxrt.epcontext.loading import Loader

        loader = Loader(graphs, self._config)
        inherited = {name: loader.options[name] for name in loader.options.keys() - _NOT_SHAPING}
        self._shaping = inherited | self._shaping
        self._target = self._target_for(self._options.cpu)
        return {graph: self._load_one(graph, loader) for graph in graphs}

    def _load_one(self, graph: Graph, loader: Loader) -> Part:
        source = self._user_ops.attach(loader.source(graph))
        changes = (
            settings.apply_overrides(source, graph),
            settings.force_float32(source, self._config),
        )
        level = not any(changes) and loader.stored_level(graph, self._shaping)
        is_wanted = self._options.stored_code != "ignore" and self._options.cpu in (None, level)
        if level and is_wanted and not self._exports:
            return loader.restored(graph, self._planner(source, self._target_for(level)))
        return loader.rebuilt(graph, self._planner(source, self._target))

    def _build(self, graph: Graph) -> Partition:
        return self._link(graph, self._plan(graph))

    def _link(self, fused: Graph, part: Part) -> Partition:
        if not _can_run(part.planner.target):
            # The session that compiled for another machine builds its own code if it is run.
            planner = self._planner(part.planner.graph, self._target_for(None))
            part = dataclasses.replace(part, planner=planner, first=None)
        self.partitions.append(Partition(part, fused, self._slots))
        return self.partitions[-1]

    def with_types(self, graph: Graph) -> Graph:
        """The graph to plan. ORT often knows less about a value than its producers told us."""
        settings.force_float32(graph, self._config)
        inputs = set(graph.inputs)
        known = {
            name: self._types[node.label, name]
            for node in graph.nodes
            for name in node.reads
            if name in inputs and (node.label, name) in self._types
        }
        return self._user_ops.attach(dataclasses.replace(graph, types=graph.types | known))


def _shaping_options(config: Mapping[str, str], provider_name: str) -> dict[str, str]:
    prefix = f"ep.{provider_name.lower()}."
    given = {key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)}
    return {name: given[name] for name in sorted(given.keys() - _NOT_SHAPING)}


def _can_run(level: target.Target) -> bool:
    return any(level.name == each.name for each in target.runnable())
