"""The CUDA provider of one session. It claims what the CPU's would, less what has no CUDA form."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from nxrt.abi.backend import Compiled
from nxrt.abi.gpu.backend import SELECTED_KEY
from nxrt.compiler.claim.declines import key_of
from nxrt.compiler.cuda import support
from nxrt.ep.cuda.partition import CudaPartition
from nxrt.ep.provider import Provider
from nxrt.graph import Graph
from nxrt.options import OptionError, Options
from nxrt.runtime import cuda

_DEVICE_ID_KEY = f"ep.{cuda.EP_NAME.lower()}.device_id"


class CudaProvider(Provider):
    def __init__(self, session_config: Mapping[str, str], log: Callable[[str], None]) -> None:
        config, selected = dict(session_config), session_config[SELECTED_KEY]
        if (asked := config.pop(_DEVICE_ID_KEY, selected)) != selected:
            raise OptionError(
                f"device_id is {asked}, but the device given to ORT is GPU {selected}"
            )
        options = Options.from_session_config(config, cuda.EP_NAME)
        # What "auto" leaves to ORT follows from the speed of nxrt's CPU kernels.
        super().__init__(dataclasses.replace(options, claim="all"), config, log)
        [self._device] = (device for device in cuda.devices() if str(device.ordinal) == selected)
        self.cuda_partitions: list[CudaPartition] = []

    def _claim_source(self, graph: Graph) -> list[list[int]]:
        usual, reasons = self.refusal, support.refusals(self._user_ops.attach(graph))
        self.refusal = lambda node: usual(node) or reasons.get(key_of(node))
        try:
            return super()._claim_source(graph)
        finally:
            self.refusal = usual

    def compile(self, graphs: Sequence[Graph]) -> list[Compiled]:
        built = [CudaPartition(self.with_types(x), self._device, self._arena) for x in graphs]
        self.cuda_partitions += built
        return list(built)
