"""What the compiler hands to the JIT and the runtime: a program, and the kernels in it."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from nxrt.dtypes import Array, DType

if TYPE_CHECKING:
    from nxrt.target import Target

Parameter = DType | None
"""A pointer to this type, or an int64."""


class Foreign(Protocol):
    """A user's code. `object_code` gives its symbol and code, or None if it cannot be stored."""

    def address(self, target: Target) -> int: ...
    def object_code(self, target: Target) -> tuple[str, bytes] | None: ...
    def source(self) -> str: ...
    def llvm_ir(self) -> str: ...
    def assembly(self) -> str: ...


@dataclass(frozen=True)
class Kernel:
    """Everything that shapes a kernel's code. Sizes and addresses are not part of it."""

    name: str
    parameters: tuple[Parameter, ...]
    direct: int
    """How many of the parameters the caller passes itself. The rest come from a frame."""
    source: str = ""
    """Generated Python: the function `name`, or those that a CUDA kernel calls."""
    framed: bool = True
    spec: Any = None
    """The class in `kernels/specs` that describes it, if it is hand-written."""
    options: tuple[tuple[str, Any], ...] = ()
    names: tuple[str, ...] = ()
    """Of the arguments that `spec` declares."""
    foreign: Foreign | None = None

    @property
    def module(self) -> str:
        """This and what it imports are the source files that shape the code."""
        return self.spec.__module__ if self.spec else "nxrt.kernels.generated"

    def build(self, target: Any) -> Any:
        return self.spec.unbound(**dict(self.options)).build(target)

    @functools.cached_property
    def args(self) -> Any:
        """The class of `args`. On a GPU, the generated functions' parameters follow, unnamed."""
        unnamed = len(self.parameters) - 2 * self.framed - len(self.names)
        return self.spec and namedtuple("Args", (*self.names, *"_" * unnamed), rename=True)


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
    measured: Sequence[int] = ()
    """For a profiler: the registers of its measured sizes, in order. These are not stored."""
