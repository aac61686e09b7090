"""Makes the `call` primitive that runs a user's code, for Python kernels and plugins alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline
from nxrt.graph import Graph, Initializer, LongList, Node
from nxrt.primitives import Tensor
from nxrt.primitives.calls import External
from nxrt.program import Foreign
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Shape

_CYCLES_PER_ELEMENT = 4


@dataclass(frozen=True)
class Operand:
    dtype: DType
    rank: int


@dataclass(frozen=True)
class Layout:
    """The kernel's frame: pointers to the outputs and inputs, then to their shapes."""

    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]

    @classmethod
    def of(cls, inputs: Sequence[Tensor | None], results: Sequence[tuple[DType, Shape]]) -> Layout:
        given = tuple(None if x is None else Operand(x.dtype, x.rank) for x in inputs)
        return cls(given, tuple(Operand(dtype, len(shape)) for dtype, shape in results))

    @property
    def count(self) -> int:
        return len(self.outputs) + sum(x is not None for x in self.inputs)

    def slots(self) -> list[tuple[Operand, int] | None]:
        """Each input and then each output, with the position of its data in the frame."""
        positions = iter(range(len(self.outputs), self.count))
        inputs = [(x, next(positions)) if x else None for x in self.inputs]
        return [*inputs, *((x, position) for position, x in enumerate(self.outputs))]


def call(
    name: str,
    code: Foreign,
    inputs: Sequence[Tensor | None],
    results: Sequence[tuple[DType, Shape]],
    extras: Sequence[int] = (),
    by_rows: Tensor | None = None,
) -> list[Tensor]:
    """With `by_rows`, threads share out the first axis of that input and of the outputs."""
    given = [x for x in inputs if x is not None]
    shapes = [*(shape for _, shape in results), *(x.shape for x in given)]
    items: Dim
    items, elements = 1, sum(map(dim.product, shapes))
    if by_rows is not None:
        sliced = *shapes[: len(results)], by_rows.shape
        items, elements = shapes[0][0], sum(dim.product(shape[1:]) for shape in sliced)
    cycles = _CYCLES_PER_ELEMENT * elements
    return p.call(External(name, code, (*shapes, *extras), items, cycles), given, results)


def padded(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    if any(x is not None for x in inputs[count:]):
        raise Decline(f"it has {len(inputs)} inputs, and its user-defined kernel takes {count}")
    if not inputs or inputs[0] is None:
        raise Decline("a user-defined kernel needs the node's first input")
    return [*inputs, *[None] * count][:count]


def attribute_values(node: Node) -> dict[str, Any]:
    values = dict(node.attributes)
    for name, value in values.items():
        is_tensor = isinstance(value, Initializer)
        if value is None or isinstance(value, Graph) or (is_tensor and value.dtype.is_raw_bits):
            raise Decline(f"its attribute {name!r} is of a kind that no user-defined kernel takes")
        if isinstance(value, LongList):
            values[name] = tuple(value)
        if is_tensor:
            values[name] = value.read().copy()
            values[name].flags.writeable = False
    return values


def innermost(error: BaseException) -> TracebackType:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    return last


def describe(error: BaseException) -> str:
    """The exception as one line of text, with the file and line that raised it if known."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if error.__traceback__ is None:
        return text
    last = innermost(error)
    return f"{text} ({last.tb_frame.f_code.co_filename}, line {last.tb_lineno})"
