"""What the executor runs. Loading a compiled model imports this, and none of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nxrt.dtypes import Array

if TYPE_CHECKING:
    from nxrt.compiler.launch import Kernel


@dataclass(frozen=True)
class Program:
    """One variant of a partition, as plain data that a compiled model can store."""

    code: Array
    registers: Array
    kernels: Mapping[int, Kernel | str]
    """The registers that take a kernel's address. A string is the symbol of loaded code."""
    weights: Mapping[int, Array]
    """The registers that take a weight's address."""
    errors: Sequence[tuple[str, ...]]
    """For each launch, the messages of its error codes."""
