"""What the compiler produces: launches of kernels, with arguments that are still symbolic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

from nxrt.compiler.fusion.steps import CallStep
from nxrt.compiler.fusion.storage import Buffer
from nxrt.dtypes import DType
from nxrt.graph import Node
from nxrt.kernels.specs import Spec
from nxrt.primitives.control import Control
from nxrt.program import Foreign, Kernel, Parameter
from nxrt.shape.dim import Dim, Expr, Shape
from nxrt.target import Target


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: Dim = 0
    reads: bool = True
    writes: bool = False


@dataclass(frozen=True)
class Operand(Address):
    shape: Shape = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


def operands_of(step: CallStep) -> list[Operand]:
    """The results, then the inputs that no result updates."""
    call, operands = step.call, []
    for position, (place, (_, shape)) in enumerate(zip(step.results, call.results, strict=True)):
        operands.append(Operand(place.buffer, place.offset, position < call.updates, True, shape))
    for place, x in zip(step.inputs, call.inputs[call.updates :], strict=True):
        operands.append(Operand(place.buffer, place.offset, reads=x.size != 0, shape=x.shape))
    return operands


@dataclass(frozen=True)
class Closure:
    """A kernel with its frame, for another kernel to call."""

    kernel: Kernel
    arguments: tuple[Argument, ...]


Argument = Dim | Address | Closure | tuple[Dim, ...]
"""A tuple is passed as a pointer to its numbers."""


def parameter_for(argument: Argument) -> Parameter:
    if isinstance(argument, Address):
        return argument.buffer.dtype
    return DType.int64 if isinstance(argument, Closure | tuple) else None


def bind(
    name: str,
    arguments: Sequence[Argument],
    *,
    direct: tuple[Parameter, ...] = (None, None),
    source: str = "",
    foreign: Foreign | None = None,
) -> Closure:
    """For generated or foreign code. By default the caller passes `start` and `stop`."""
    kernel = Kernel(
        name, (*direct, *map(parameter_for, arguments)), len(direct), source, foreign=foreign
    )
    return Closure(kernel, tuple(arguments))


def closures_in(closure: Closure) -> Iterator[Closure]:
    yield closure
    for argument in closure.arguments:
        if isinstance(argument, Closure):
            yield from closures_in(argument)


@dataclass(eq=False)
class Launch:
    closure: Closure
    items: Dim
    """How many independent pieces the work has. Threads share them out."""
    cycles: Dim
    """Roughly what one item costs."""
    errors: tuple[str, ...] = ()
    """The message for each error code, from 1."""
    nodes: tuple[Node, ...] = ()
    shared_input: Buffer | None = None
    """Products with the same left operand run together."""
    step: object = None
    """The fused step that it came from, for the tools that count its work."""

    copied_input: tuple[int, int] | None = None
    """An input and an output, if it only moves elements to the same positions in the output."""
    measures: tuple[Expr, Address] | None = None
    """A measured size that it finds, and where it writes that as an int64."""
    nested: Nested | None = None
    """Set for If, Loop and Scan, which need no kernel: the closure only lists their operands."""

    @property
    def addresses(self) -> list[Address]:
        arguments = (a for closure in closures_in(self.closure) for a in closure.arguments)
        return [argument for argument in arguments if isinstance(argument, Address)]


def launch_of(
    spec: Spec, target: Target, errors: tuple[str, ...] = (), nodes: tuple[Node, ...] = ()
) -> Launch:
    """The launch of a hand-written CPU kernel."""
    return Launch(Closure(spec.kernel(), arguments_of(spec)), *spec.work(target), errors, nodes)


def arguments_of(spec: Spec) -> tuple[Argument, ...]:
    return tuple(_checked(spec, name, *kind) for name, kind in spec.signature().items())


def _checked(spec: Spec, name: str, role: str, dtype: Parameter) -> Argument:
    """Native code trusts its arguments, so one of the wrong kind must not get that far."""
    value: Argument = getattr(spec, name)
    match role, value:
        case "scratch", None:
            assert dtype is not None
            space = Buffer(dtype, spec.scratch(), reason="it is a kernel's scratch space")
            return Address(space, reads=False, writes=True)
        case (
            ("size", Integral() | Expr())
            | ("table", tuple())
            | ("callback", Closure())
            | ("prefetched buffer", Address())
        ):
            return value
        case (
            ("input", Address(buffer, writes=False))
            | ("output", Address(buffer, writes=True))
            | ("updated output", Address(buffer, reads=True, writes=True))
        ) if buffer.dtype is dtype:
            return value
    wanted = f"{dtype} {role}" if dtype else role
    raise TypeError(f"{type(spec).__name__}.{name} is declared as {wanted}, and got {value!r}")


Wave = list[Launch]
"""Launches that do not depend on each other, and so need no barrier between them."""


@dataclass(frozen=True)
class Nested:
    control: Control
    plans: tuple[list[Wave], ...]
    """The waves of each body. Their inputs and outputs are the body's, not the partition's."""
