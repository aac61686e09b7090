"""What a partition needs of a GPU, real or simulated: loading and launching kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from nxrt.abi.gpu.backend import Gpu
from nxrt.dtypes import Array
from nxrt.geometry import Geometry
from nxrt.program import Kernel


class Grid(NamedTuple):
    """One launch, with its sizes worked out."""

    function: Any
    """What `Device.load` gave."""
    blocks: int
    first_word: int
    """Where its parameters start, among those of all launches."""


class Device(Gpu, Protocol):
    @property
    def geometry(self) -> Geometry: ...

    def load(self, kernel: Kernel) -> Any:
        """Compiles a kernel unless it is known. It stays loaded for the process."""

    def listings(self, kernel: Kernel) -> list[str]:
        """The kernel's PTX, if this device runs any."""

    def launch(self, grids: Iterable[Grid], words: Array, stream: int) -> None:
        """Each parameter of a kernel is one of the int64 `words`."""
