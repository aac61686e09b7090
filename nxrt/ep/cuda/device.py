"""A GPU as the provider's device: it runs every node whose primitives have CUDA kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nxrt import target
from nxrt.abi.backend import EP_NAME, is_context
from nxrt.abi.gpu.backend import SELECTED_KEY
from nxrt.compiler.arena import Staging
from nxrt.compiler.claim.declines import key_of
from nxrt.compiler.unit import Part
from nxrt.ep.building import Builder
from nxrt.ep.cuda.memory import SessionMemory
from nxrt.ep.cuda.partition import CudaPartition
from nxrt.epcontext.loading import Loader
from nxrt.errors import NxrtError
from nxrt.geometry import GpuTarget
from nxrt.graph import Graph, Node
from nxrt.jit.cuda import toolkit
from nxrt.options import OptionError, Options
from nxrt.runtime import cuda

_DEVICE_ID_KEY = f"ep.{cuda.EP_NAME.lower()}.device_id"
_FOR_CPU = 'it was compiled for the CPU: load it there, or compile its source with device="cuda"'


class CudaDevice(Builder):
    target: GpuTarget

    def __init__(self, session_config: Mapping[str, str]) -> None:
        config, selected = dict(session_config), session_config[SELECTED_KEY]
        if (asked := config.pop(_DEVICE_ID_KEY, selected)) != selected:
            raise OptionError(
                f"device_id is {asked}, but the device given to ORT is GPU {selected}"
            )
        options = Options.from_session_config(config, cuda.EP_NAME)
        # What "auto" leaves to ORT follows from the speed of nxrt's CPU kernels.
        self.options = dataclasses.replace(options, claim="all", cpu=None)
        super().__init__(session_config, Staging())
        [gpu] = (gpu for gpu in cuda.devices() if str(gpu.ordinal) == selected)
        if gpu.is_simulated and self._exports:
            raise NxrtError("the simulator has no machine code to write into a compiled model")
        # The executor does little but call the driver, so the least CPU level serves.
        host = target.runnable()[-1]
        self.target = GpuTarget(gpu.capability, gpu.geometry, host, toolkit.releases())
        self._memory, self._caches_plans = SessionMemory(gpu), not gpu.is_simulated

    def warm_up(self, graph: Graph) -> None:
        """Its kernels are compiled in this process, so nothing can start early."""

    def refusals(self, graph: Graph) -> dict[Node, str]:
        from nxrt.compiler.cuda import support  # A compiled model loads without the compiler.

        reasons = support.refusals(graph)
        found = {node: reason for node in graph.nodes if (reason := reasons.get(key_of(node)))}
        return found | {node: _FOR_CPU for node in graph.nodes if is_context(node, EP_NAME)}

    def shared_compute(self) -> None:
        """None, since bodies are never claimed with their If, Loop or Scan."""

    def _target_for(self, cpu: str | None) -> GpuTarget:
        return self.target

    def _open(self, graphs: Sequence[Graph]) -> Loader:
        return Loader(graphs, self._config, self.target.name)

    def _link(self, fused: Graph, part: Part) -> CudaPartition:
        return CudaPartition(part, fused, self._memory)
