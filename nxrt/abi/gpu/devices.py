"""The members of `OrtEpFactory` that offer GPUs, with their allocators, transfers and streams."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

from nxrt.abi.api import decode, is_available, ort, read_words, write_word
from nxrt.abi.generated import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
)
from nxrt.abi.getters import released, result_of
from nxrt.abi.gpu.backend import NVIDIA, SELECTED_KEY, Gpu, GpuBackend
from nxrt.abi.gpu.streams import stream_for
from nxrt.abi.gpu.transfers import Transfers, ordinal_at
from nxrt.abi.structs import Struct
from nxrt.errors import NxrtError

_GPU = OrtHardwareDeviceType.OrtHardwareDeviceType_GPU
_ORDINAL_KEY = "cuda_device_id"
"""The metadata by which ORT's own CUDA plugin names a GPU."""
_BUS_ID_LENGTH = len("0000:00:00.0")


@contextlib.contextmanager
def _pairs(entries: Mapping[str, str]) -> Iterator[int]:
    with released("KeyValuePairs", result_of(ort.CreateKeyValuePairs)) as pairs:
        for key, value in entries.items():
            ort.AddKeyValuePair(pairs, key.encode(), value.encode())
        yield pairs


def _implement_release(
    struct: Struct, member: str, function: Callable[..., object], no_op: int
) -> None:
    """Installs a release callback. At exit it becomes a no-op, as Python may be gone."""
    struct.implement(member, function, must_finish=True)
    atexit.register(struct.set, member, no_op)


def _implement_sync(ep: Struct, gpu: Gpu) -> None:
    """`synchronize_inputs` and `synchronize_outputs` wait for the device, as with ORT's own CUDA.

    ORT 1.24 does not pass them on, so there each run starts and ends with that wait.
    """
    # `Sync` came with the profiler, for which `Trace` has raised the struct's version.
    members = ["Sync"] if is_available("CreateProfilingEvent") else ["OnRunStart", "OnRunEnd"]
    for member in members:
        ep.implement(member, lambda *_: gpu.synchronize_device())
    ep.pinned.update(members)


def _is_hardware_of(device: int, gpu: Gpu) -> bool:
    if ort.HardwareDevice_Type(device) != _GPU or ort.HardwareDevice_VendorId(device) != NVIDIA:
        return False
    bus_id = decode(ort.GetKeyValue(ort.HardwareDevice_Metadata(device), b"pci_bus_id"))
    # Tools differ in the case of the digits, and in how many the domain has.
    return bool(bus_id) and bus_id[-_BUS_ID_LENGTH:].lower() == gpu.bus_id[-_BUS_ID_LENGTH:].lower()


class _Offer:
    """One GPU as ORT knows it. ORT keeps pointers to all of this, so it lasts for the process."""

    def __init__(self, gpu: Gpu, no_op: int) -> None:
        self.gpu, self._no_op = gpu, no_op
        self.memory_info = result_of(
            ort.CreateMemoryInfo_V2,
            *(b"NxrtCuda", OrtMemoryInfoDeviceType.OrtMemoryInfoDeviceType_GPU, NVIDIA),
            *(gpu.ordinal, OrtDeviceMemoryType.OrtDeviceMemoryType_DEFAULT, 0),
            OrtAllocatorType.OrtDeviceAllocator,
        )
        self.allocator = struct = Struct("OrtAllocator")
        memory = gpu.memory
        struct.answer("Info", self.memory_info)
        struct.implement("Alloc", lambda this, size: memory.allocate(size))
        struct.implement("Reserve", lambda this, size: memory.reserve(size))
        _implement_release(struct, "Free", lambda this, address: memory.free(address), no_op)

    @functools.cached_property
    def stream(self) -> Struct:
        """Made on first use, as that creates a context. If threads race, all get the first's."""
        made: Struct = vars(self).setdefault("stream", stream_for(self.gpu, self._no_op))
        return made

    @functools.cached_property
    def own_hardware(self) -> int:
        """An `OrtHardwareDevice` for a GPU that ORT misses, as under WSL and on Jetson."""
        with _pairs({"pci_bus_id": self.gpu.bus_id} if self.gpu.bus_id else {}) as metadata:
            return result_of(
                ort.CreateHardwareDevice, _GPU, NVIDIA, self.gpu.ordinal, b"NVIDIA", metadata
            )

    def create_ep_device(self, factory: int, discovered: list[int]) -> int:
        gpu = self.gpu
        hardware = next((device for device in discovered if _is_hardware_of(device, gpu)), None)
        facts = {
            _ORDINAL_KEY: str(gpu.ordinal),
            "name": gpu.name,
            "simulated": str(int(gpu.is_simulated)),
        }
        with _pairs(facts) as metadata, _pairs({"device_id": str(gpu.ordinal)}) as options:
            device = result_of(
                ort.CreateEpDevice, factory, hardware or self.own_hardware, metadata, options
            )
        ort.EpDevice_AddAllocatorInfo(device, self.memory_info)
        return device


class Devices:
    def __init__(self, backend: GpuBackend, factory: Struct, no_op: int) -> None:
        self._backend, self._no_op = backend, no_op
        factory.answer("GetVendorId", NVIDIA)
        factory.answer("IsStreamAware", True)
        factory.implement("GetSupportedDevices", self._get_supported_devices, must_finish=True)
        factory.implement("CreateAllocator", self._create_allocator, must_finish=True)
        factory.implement("CreateDataTransfer", self._create_transfer, must_finish=True)
        factory.implement("CreateSyncStreamForDevice", self._create_stream)
        _implement_release(factory, "ReleaseAllocator", self._release_allocator, no_op)

    def selection(self, metadata: int, count: int) -> dict[str, str]:
        """The config entry that tells a new provider which device ORT chose for it."""
        [first] = read_words(metadata, min(count, 1))
        return {SELECTED_KEY: decode(ort.GetKeyValue(first, _ORDINAL_KEY.encode()))}

    def equip(self, ep: Struct, config: Mapping[str, str]) -> None:
        _implement_sync(ep, self._offers[int(config[SELECTED_KEY])].gpu)
        ep.implement(
            "GetKernelRegistry",
            lambda this, result: write_word(result, self._transfers.kernel_registry),
            must_finish=True,
        )

    @functools.cached_property
    def _offers(self) -> dict[int | None, _Offer]:
        return {gpu.ordinal: _Offer(gpu, self._no_op) for gpu in self._backend.find_gpus()}

    @functools.cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._backend.name, self._backend.find_gpus(), self._no_op)

    def _offer_at(self, place: int) -> _Offer:
        if (offer := self._offers.get(ordinal_at(place))) is None:
            raise NxrtError(f"{self._backend.name} serves only the memory of its own GPUs")
        return offer

    def _get_supported_devices(
        self, this: int, devices: int, device_count: int, ep_devices: int, capacity: int, count: int
    ) -> None:
        offers = list(self._offers.values())[:capacity]
        discovered = read_words(devices, device_count)
        for index, offer in enumerate(offers):
            write_word(ep_devices, offer.create_ep_device(this, discovered), index)
        write_word(count, len(offers))

    def _create_allocator(self, this: int, memory_info: int, options: int, result: int) -> None:
        offer = self._offer_at(ort.MemoryInfo_GetMemoryDevice(memory_info))
        write_word(result, offer.allocator.address)

    def _release_allocator(self, this: int, allocator: int) -> None:
        for offer in self._offers.values():
            if offer.allocator.address == allocator:
                offer.gpu.memory.trim()

    def _create_transfer(self, this: int, result: int) -> None:
        write_word(result, self._transfers.transfer.address if self._offers else 0)

    def _create_stream(self, this: int, place: int, options: int, result: int) -> None:
        write_word(result, self._offer_at(place).stream.address)
