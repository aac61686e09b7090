"""The protocols through which this package calls the code that drives a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nxrt.abi.backend import Backend
from nxrt.abi.gpu.pool import Pool

NVIDIA = 0x10DE
"""The PCI vendor, by which ORT tells kinds of device memory apart."""
SELECTED_KEY = "nxrt.selected_gpu"
"""A config entry that a new provider gets: the ordinal of the GPU that ORT allocates on."""

Direction = Literal["upload", "download", "within"]


class Gpu(Protocol):
    """One device. Streams and events are the driver's handles, and stream 0 is the default."""

    ordinal: int
    name: str
    bus_id: str
    is_simulated: bool
    memory: Pool

    def copy(self, direction: Direction, to: int, source: int, size: int, stream: int) -> None: ...

    def create_stream(self) -> int: ...

    def destroy_stream(self, stream: int) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def create_event(self) -> int: ...

    def destroy_event(self, event: int) -> None: ...

    def record(self, event: int, stream: int) -> None: ...

    def wait_in_stream(self, event: int, stream: int) -> None: ...

    def wait_on_host(self, event: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class GpuBackend(Backend):
    find_gpus: Callable[[], Sequence[Gpu]]
    """In order of their ordinals, and the same ones at every call. It must not raise."""
