"""The CPU as the provider's device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nxrt import target
from nxrt.abi import backend
from nxrt.compiler.arena import Arena
from nxrt.compiler.unit import Part
from nxrt.ep import settings
from nxrt.ep.building import Builder
from nxrt.ep.variants import Partition
from nxrt.epcontext.loading import Loader
from nxrt.errors import NxrtError
from nxrt.geometry import AnyTarget
from nxrt.graph import Graph, Node
from nxrt.jit import cache
from nxrt.options import Options, given_options
from nxrt.runtime.entry_points import EXECUTOR
from nxrt.runtime.slots import RunSlots
from nxrt.target import Target

_CHOOSING_NODES = {"claim", "include_ops", "exclude_ops", "replacements"}
_NOT_SHAPING = _CHOOSING_NODES | {"cpu", "cores", "stored_code"}
"""Any other option may change a program, so a compiled model records it."""


class CpuDevice(Builder):
    target: Target

    def __init__(self, session_config: Mapping[str, str]) -> None:
        self.options = Options.from_session_config(session_config, session_config[backend.NAME_KEY])
        super().__init__(session_config, Arena())
        self._shaping = _shaping(given_options(session_config, self._name))
        self.target = self._target_for(self.options.cpu)
        self._slots = RunSlots(settings.borrows_memory(session_config))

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

    def _target_for(self, cpu: str | None) -> Target:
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

    def _open(self, graphs: Sequence[Graph]) -> Loader:
        loader = Loader(graphs, self._config)
        self._shaping = _shaping(loader.options) | self._shaping
        self.target = self._target_for(self.options.cpu)
        return loader

    def _link(self, fused: Graph, part: Part) -> Partition:
        if not _can_run(part.unit.target):
            # The session that compiled for another machine builds its own code if it is run.
            unit = self._unit(part.unit.graph, self._target_for(None))
            part = dataclasses.replace(part, unit=unit, first=None, sampled=None)
        return Partition(part, fused, self._slots)


def _shaping(options: Mapping[str, str]) -> dict[str, str]:
    return {name: options[name] for name in sorted(options.keys() - _NOT_SHAPING)}


def _can_run(level: AnyTarget) -> bool:
    return any(level.name == each.name for each in target.runnable())
