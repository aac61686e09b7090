"""A partition on a GPU: it links programs to the driver's handles and to device memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from nxrt.abi import api
from nxrt.abi.structs import Struct
from nxrt.bytecode import Event, Gpu, Slot, State
from nxrt.compiler.unit import Part, Planned, error_in
from nxrt.ep.cuda.memory import NoRoom, SessionMemory, extent
from nxrt.ep.variants import Partition, Variant
from nxrt.errors import NxrtError
from nxrt.geometry import GpuTarget
from nxrt.graph import Graph
from nxrt.jit import cache
from nxrt.jit.cuda.cache import listings
from nxrt.runtime import hooks
from nxrt.runtime.cuda.driver import DriverError
from nxrt.runtime.entry_points import GPU_EXECUTOR


class CudaPartition(Partition):
    target: GpuTarget

    def __init__(self, part: Part, fused: Graph, memory: SessionMemory) -> None:
        self._memory, self._gpu = memory, memory.gpu
        self._words = np.zeros(len(Gpu), np.int64)
        super().__init__(part, fused, memory.slots)

    def attach(self, ep: Struct) -> None:
        """A run that asks to shrink the CPU's arena leaves the workspaces on the GPU alone."""
        hooks.install(ep, None)

    def read(self, address: int, size: int) -> bytes:
        return self._memory.download(address, (size,), np.dtype(np.uint8)).tobytes()

    def _load_executor(self, stored: Sequence[str]) -> int:
        gpu, words = self._gpu, self._words
        words[[Gpu.CONTEXT, Gpu.STREAM]] = gpu.context, gpu.stream
        words[Gpu.THREADS] = gpu.geometry.threads
        for word in list(Gpu)[Gpu.THREADS + 1 :]:
            words[word] = (api if word.name[0].isupper() else gpu).function_address(word.name)
        self._state[State.GPU] = words.ctypes.data
        [compute] = cache.addresses(stored or GPU_EXECUTOR, self.target.host).values()
        return compute

    def _link(self, planned: Planned) -> Variant:
        """Afterwards the host holds no weight that the GPU does."""
        program, weights = planned.program, planned.program.weights
        if planned.dump:
            planned.dump.write_code(lambda kernel: listings(kernel, self.target)[1:], "ptx")
        distinct = {extent(weight): weight for weight in weights.values()}
        try:
            handles = {x: self._gpu.load(x) for x in dict.fromkeys(program.kernels.values())}
            uploaded = {where: self._memory.upload(weight) for where, weight in distinct.items()}
        except NoRoom as error:
            raise self._no_room(error.args[0], "weights") from None
        except DriverError as error:
            raise error_in(self.graph, str(error)) from None
        links = {register: handles[kernel] for register, kernel in program.kernels.items()}
        links |= {register: uploaded[extent(weight)] for register, weight in weights.items()}
        if self._unit.has_packed:
            self._unit.weights.hand_over(functools.partial(self._memory.reader_of, uploaded))
        bare = dataclasses.replace(program, weights={})
        return Variant(dataclasses.replace(planned, program=bare), links)

    def _no_room(self, size: int, purpose: str) -> NxrtError:
        return error_in(self.graph, f"cannot allocate {size:,} bytes of GPU memory for {purpose}")

    def _report(self, event: int, a: int, b: int, c: int) -> None:
        if event == Event.DRIVER_FAILED:
            error = self._gpu.error(Gpu(a).name, b)
            raise error_in(self.graph, str(error)) if isinstance(error, NxrtError) else error
        if event == Event.TOO_MANY_BLOCKS:
            raise error_in(self.graph, "a tensor is too large for a GPU")
        if event == Event.OUT_OF_MEMORY and c >= Slot.COPIES:
            raise self._no_room(b, "copies of inputs" if c == Slot.COPIES else "workspace")
        if event == Event.NO_OUTPUT_MEMORY:
            raise self._output_error(a, f"cannot allocate {b:,} bytes of GPU memory")
        if event == Event.UNALIGNED_OUTPUT:
            name = self._output_names[a]
            raise NxrtError(f"the output {name!r} is bound to unaligned GPU memory")
        if event == Event.MEMORY_IS_SHORT:
            self._gpu.memory.make_room()
        else:
            super()._report(event, a, b, c)
