"""What the compiler hands to the JIT and the runtime: a program, and the kernels in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nxrt.dtypes import Array, DType

Parameter = DType | None
"""A pointer to this type, or an int64."""


class Foreign(Protocol):
    """A user's code. It lives only in this process, and is never stored."""

    def address(self) -> int: ...
    def source(self) -> str: ...
    def llvm_ir(self) -> str: ...
    def assembly(self) -> str: ...


@dataclass(frozen=True)
class Kernel:
    """Everything that shapes a kernel's code. Sizes and addresses are not part of it."""

    name: str
    """`module:factory` under `nxrt.kernels`, or the function that `source` defines."""
    parameters: tuple[Parameter, ...]
    direct: int
    """How many of the parameters the caller passes itself. The rest come from a frame."""
    options: tuple[tuple[str, Any], ...] = ()
    source: str = ""
    framed: bool = True

    @property
    def foreign(self) -> Foreign | None:
        return dict(self.options).get("foreign")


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
