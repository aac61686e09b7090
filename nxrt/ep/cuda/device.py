"""A GPU as the provider's device: it runs every node whose primitives have CUDA kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nxrt import target
from nxrt.abi.gpu.backend import SELECTED_KEY
from nxrt.compiler.arena import Staging
from nxrt.compiler.claim.declines import key_of
from nxrt.compiler.cuda import support
from nxrt.compiler.unit import Part, Unit
from nxrt.custom_ops import Snapshot
from nxrt.ep.cuda.memory import SessionMemory
from nxrt.ep.cuda.partition import CudaPartition
from nxrt.ep.variants import planner_for
from nxrt.geometry import GpuTarget
from nxrt.graph import Graph, Node
from nxrt.options import OptionError, Options
from nxrt.runtime import cuda

_DEVICE_ID_KEY = f"ep.{cuda.EP_NAME.lower()}.device_id"


class CudaDevice:
    export = None

    def __init__(self, session_config: Mapping[str, str]) -> None:
        config, selected = dict(session_config), session_config[SELECTED_KEY]
        if (asked := config.pop(_DEVICE_ID_KEY, selected)) != selected:
            raise OptionError(
                f"device_id is {asked}, but the device given to ORT is GPU {selected}"
            )
        options = Options.from_session_config(config, cuda.EP_NAME)
        # What "auto" leaves to ORT follows from the speed of nxrt's CPU kernels.
        self.options = dataclasses.replace(options, claim="all")
        [self._gpu] = (gpu for gpu in cuda.devices() if str(gpu.ordinal) == selected)
        self.target = GpuTarget(self._gpu.capability, self._gpu.geometry, target.runnable()[-1])
        self._memory, self.keeps_plans = SessionMemory(self._gpu), False
        self.partitions: list[CudaPartition] = []

    def warm_up(self, graph: Graph) -> None:
        """Its kernels are compiled in this process, so nothing can start early."""

    def refusals(self, graph: Graph) -> dict[Node, str]:
        reasons = support.refusals(graph)
        return {node: reason for node in graph.nodes if (reason := reasons.get(key_of(node)))}

    def shared_compute(self) -> None:
        """Each partition has a `Compute` of its own."""

    def build(self, graphs: Sequence[Graph], user_ops: Snapshot) -> list[CudaPartition]:
        built = list(map(self._build, graphs))
        self.partitions += built
        return built

    def _build(self, graph: Graph) -> CudaPartition:
        unit = Unit(graph, self.target, Staging(), self.keeps_plans)
        part = Part(unit, planner_for(unit).plan_ahead(), graph.inputs, graph.outputs)
        unit.keep_constants()
        return CudaPartition(part, graph, self._memory)
