"""Copies between host and device: `OrtDataTransferImpl`, and the kernels of the Memcpy nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from nxrt.abi import guard
from nxrt.abi.api import ort, read_words, write_word
from nxrt.abi.generated import OrtDeviceMemoryType, OrtMemoryInfoDeviceType, OrtMemType
from nxrt.abi.getters import result_of
from nxrt.abi.gpu import context
from nxrt.abi.gpu.backend import NVIDIA, Direction, Gpu
from nxrt.abi.gpu.streams import handle_of
from nxrt.abi.structs import Struct
from nxrt.abi.values import tensor_layout
from nxrt.errors import NxrtError

_LAST_OPSET = 2**31 - 1
_CPU = OrtMemoryInfoDeviceType.OrtMemoryInfoDeviceType_CPU
_GPU = OrtMemoryInfoDeviceType.OrtMemoryInfoDeviceType_GPU


def is_host(place: int) -> bool:
    """Whether an `OrtMemoryDevice` is the host's memory."""
    device, memory = ort.MemoryDevice_GetDeviceType(place), ort.MemoryDevice_GetMemoryType(place)
    return bool(device == _CPU or memory == OrtDeviceMemoryType.OrtDeviceMemoryType_HOST_ACCESSIBLE)


def ordinal_at(place: int) -> int | None:
    """The ordinal of the NVIDIA GPU whose memory an `OrtMemoryDevice` is, if any."""
    kind = ort.MemoryDevice_GetDeviceType(place), ort.MemoryDevice_GetVendorId(place)
    if kind != (_GPU, NVIDIA) or is_host(place):
        return None
    return int(ort.MemoryDevice_GetDeviceId(place))


class Transfers:
    def __init__(self, provider_name: str, gpus: Sequence[Gpu], no_op: int) -> None:
        self._provider_name = provider_name
        self._gpus: dict[int | None, Gpu] = {gpu.ordinal: gpu for gpu in gpus}
        # Neither struct has state, so ORT may take and release it any number of times.
        self.transfer = Struct("OrtDataTransferImpl", Release=no_op)
        self.transfer.implement("CanCopy", self._can_copy, must_finish=True)
        self.transfer.implement("CopyTensors", self._copy_tensors)
        kernel = Struct("OrtKernelImpl", Release=no_op)
        kernel.implement("Compute", self._compute_memcpy)
        self._create_kernel = guard.status_callback(
            lambda state, info, result: write_word(result, kernel.address), 3
        )

    @functools.cached_property
    def kernel_registry(self) -> int:
        """Our Memcpy kernels: ORT's own MemcpyFromHost would leave its result on the host."""
        registry = result_of(ort.CreateKernelRegistry)
        for op_type, mark_host_side, kind in (
            (b"MemcpyFromHost", ort.KernelDefBuilder_SetInputMemType, "OrtMemTypeCPUInput"),
            (b"MemcpyToHost", ort.KernelDefBuilder_SetOutputMemType, "OrtMemTypeCPUOutput"),
        ):
            builder = result_of(ort.CreateKernelDefBuilder)
            ort.KernelDefBuilder_SetOperatorType(builder, op_type)
            ort.KernelDefBuilder_SetDomain(builder, b"")
            ort.KernelDefBuilder_SetSinceVersion(builder, 1, _LAST_OPSET)
            ort.KernelDefBuilder_SetExecutionProvider(builder, self._provider_name.encode())
            mark_host_side(builder, 0, OrtMemType[kind])
            definition = result_of(ort.KernelDefBuilder_Build, builder)
            ort.KernelRegistry_AddKernel(registry, definition, self._create_kernel.address, None)
            ort.ReleaseKernelDef(definition)
            ort.ReleaseKernelDefBuilder(builder)
        return registry

    def _route(self, source: int, destination: int) -> tuple[Gpu, Direction] | None:
        """How to copy between two memories. None between two GPUs, or within the host."""
        sender, receiver = (self._gpus.get(ordinal_at(place)) for place in (source, destination))
        if receiver and is_host(source):
            return receiver, "upload"
        if sender and is_host(destination):
            return sender, "download"
        return (sender, "within") if sender and sender is receiver else None

    def _can_copy(self, this: int, source: int, destination: int) -> bool:
        return self._route(source, destination) is not None

    def _copy_tensors(
        self, this: int, sources: int, destinations: int, streams: int, count: int
    ) -> None:
        handles = map(handle_of, read_words(streams, count) if streams else [0] * count)
        pairs = read_words(sources, count), read_words(destinations, count)
        self._copy(zip(*pairs, handles, strict=True))

    def _compute_memcpy(self, this: int, kernel_context: int) -> None:
        source = context.input_of(kernel_context, 0)
        destination = context.new_output(kernel_context, 0, tensor_layout(source)[1])
        self._copy([(source, destination, context.stream_of(kernel_context))])

    def _copy(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Waits for them, since ORT may reuse or read the host's side at once."""
        busy: set[tuple[Gpu, int]] = set()
        try:
            for source, destination, stream in copies:
                route = self._route(*map(ort.Value_GetMemoryDevice, (source, destination)))
                size, room = map(context.byte_size, (source, destination))
                if route is None:
                    raise NxrtError("nxrt copies only between the host and a GPU, or within a GPU")
                if size != room:
                    raise NxrtError(f"cannot copy a tensor of {size} bytes to one of {room}")
                gpu, direction = route
                to, origin = map(context.data_address, (destination, source))
                if size and to != origin:
                    busy.add((gpu, stream))
                    gpu.copy(direction, to, origin, size, stream)
        finally:
            for gpu, stream in busy:
                gpu.synchronize(stream)
