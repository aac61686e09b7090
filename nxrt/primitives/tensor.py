"""The primitives: lazy tensors that form a graph. Build them with this package's functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast, dataclass_transform

from nxrt.dtypes import DType
from nxrt.graph import Initializer, Node
from nxrt.shape.dim import Dim, Shape, product, typical
from nxrt.shape.window import Window


def _operator(op: str, swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return Tensor.apply(op, other, self) if swap else Tensor.apply(op, self, other)

    return method


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Tensor:
    """Operators broadcast as NumPy's do. `==` is identity: compare values with `equal`."""

    dtype: DType
    shape: Shape
    inputs: tuple[Tensor, ...]
    origin: Node | None = field(default=None, kw_only=True)
    """The ONNX node that it came from."""

    apply: ClassVar[Callable[[str, Operand, Operand], Tensor]]
    """What the operators call. It broadcasts, so `maps.py` defines it and sets it here."""

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)

    def __init_subclass__(cls) -> None:
        """Each primitive is a dataclass too, which compares by identity."""
        dataclass(cls, eq=False, repr=False)

    def __neg__(self) -> Tensor:
        return Map(self.dtype, self.shape, (self,), "negative")

    def __invert__(self) -> Tensor:
        return Map(self.dtype, self.shape, (self,), "invert")

    def __abs__(self) -> Tensor:
        return Map(self.dtype, self.shape, (self,), "absolute")

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value: compare it with None, or use where()")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def typical_bytes(self) -> int:
        return typical(self.size) * self.dtype.itemsize

    @property
    def source(self) -> Tensor:
        return self.inputs[0]


Operand = Tensor | Dim | float


def _no_element(index: int) -> Dim:
    raise AssertionError("control tensors are read only while a node is lowered")


class Input(Tensor):
    position: int
    element: Callable[[int], Dim] = _no_element
    """The bits of one element as a symbol, for an op that takes this as a control tensor."""


class Constant(Tensor):
    key: str
    """Equal keys mean equal contents, across the variants of a partition."""
    data: Initializer


class Fill(Tensor):
    """One number everywhere: a literal in the kernel, or a size."""

    value: Dim | float


class Iota(Tensor):
    """0, 1, 2 and so on, as int64."""


class View(Tensor):
    """Element `i` is the source's at `offsets[d] + sum(step * i[axis] for axis, step in steps[d])`.

    That covers transposes, slices, broadcasts, diagonals and sliding windows.
    """

    offsets: Shape
    steps: tuple[tuple[tuple[int, Dim], ...], ...]


class Reshape(Tensor):
    """The source's elements in row-major order, under another shape."""


class Map(Tensor):
    """An elementwise operation on inputs of its own shape."""

    op: str
    detail: str = ""
    """The message of a `check`, or the rounding of a `convert`."""


class Reduce(Tensor):
    """Folds `axes` down to size 1 with an elementwise operation."""

    op: str
    axes: tuple[int, ...]


class Take(Tensor):
    """An indexed load: the source, then one int64 index of this shape for each source axis."""


class Assemble(Tensor):
    """Inputs laid side by side, each from its corner, so as to cover the whole."""

    corners: tuple[Shape, ...]
    dense: bool = False
    """Whether it must be stored in row-major order."""


class Buffered(Tensor):
    """The source, held in memory because a kernel reads it through a pointer."""

    whole_axes: int
    """How many of the last axes must each have a single stride."""
    dense_axes: int
    """How many of the last axes must be contiguous in row-major order."""


class Tied(Tensor):
    """Two constants of equal value. A packed copy of it then stands in for both."""


class MatMul(Tensor):
    """`[*batch, *rows, *depth]` times `[*batch, *depth, n]` gives `[*batch, *rows, n]`."""

    batch_rank: int
    depth_rank: int


class Conv(Tensor):
    """`[n, c, *space]` with weights `[m, c / groups, *window]`, padded with zeros."""

    windows: tuple[Window, ...]
    groups: int


class Scores(Tensor):
    """Stands for `query @ key` inside the logits of an `Attention`."""


class Attention(Tensor):
    """`softmax(logits) @ value`. The inputs are query, key, value and logits.

    The logits are an elementwise function of one `Scores` tensor, and are never stored.
    """

    zero_nan: bool
    """Whether probabilities that would be NaN, as in a fully masked row, count as 0."""


class PackedAttention(Attention):
    """Self-attention within each of several sequences, whose tokens lie in one run of rows.

    The logits keep their padded shape. A fifth input has the spans of `calls.FindSpans`.
    """


class Call(Tensor):
    """An operation of `primitives/calls.py`. `Result` picks its outputs."""

    operation: tuple[Any, ...]
    results: tuple[tuple[DType, Shape], ...]
    updates: int
    """How many leading inputs are copied into the leading results instead of being passed."""

    def outputs(self) -> list[Tensor]:
        return [Result(dtype, shape, (self,), i) for i, (dtype, shape) in enumerate(self.results)]


class Result(Tensor):
    position: int

    @property
    def call(self) -> Call:
        return cast(Call, self.source)


def walk(roots: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """The tensors that `roots` need, inputs first, leaving out those that `stop` accepts."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, finished = stack.pop()
        if finished:
            order.append(tensor)
        elif tensor not in seen and not stop(tensor):
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return order
