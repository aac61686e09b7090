"""What a partition needs of a GPU, real or simulated: its kernels, and the driver's functions."""

from __future__ import annotations

from typing import Protocol

from nxrt.abi.gpu.backend import Gpu
from nxrt.geometry import Geometry
from nxrt.program import Kernel


class Device(Gpu, Protocol):
    @property
    def capability(self) -> tuple[int, int] | None: ...

    @property
    def geometry(self) -> Geometry: ...

    @property
    def context(self) -> int: ...

    def load(self, kernel: Kernel | str) -> int:
        """The handle that `cuLaunchKernel` takes. It stays loaded for the process.

        A kernel is compiled unless it is cached. A string is the symbol of code that is at hand.
        """

    def function_address(self, name: str) -> int:
        """Of a function of the driver's, for the executor to call."""

    def error(self, function: str, code: int) -> Exception:
        """What went wrong, if such a call has just given this code on this thread."""
