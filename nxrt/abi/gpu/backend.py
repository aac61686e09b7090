"""The protocols through which this package calls the code that drives a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
    """One device. A stream is the driver's handle, and stream 0 is the default."""

    ordinal: int
    name: str
    bus_id: str
    is_simulated: bool
    memory: Pool

    @property
    def stream(self) -> int:
        """Takes the work of all sessions, and lasts for the process."""

    @property
    def stream_members(self) -> Mapping[str, int]:
        """Native functions for that stream: `GetHandle`, and `Flush`, which waits for it."""

    def copy(self, direction: Direction, to: int, source: int, size: int, stream: int) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def synchronize_device(self) -> None:
        """Waits for every stream, those of other libraries too."""


@dataclass(frozen=True, kw_only=True)
class GpuBackend(Backend):
    find_gpus: Callable[[], Sequence[Gpu]]
    """In order of their ordinals, and the same ones at every call. It must not raise."""
