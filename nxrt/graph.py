"""The ONNX graph as plain data. It is a copy, since ORT's is valid only during a callback."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from nxrt.dtypes import Array, DType, SubByte

DeclaredDim = int | str | None
"""A fixed size, a symbolic name, or unknown."""
STRING_TENSOR = "a string tensor"


@dataclass(frozen=True)
class ValueType:
    """What the model declares about a value."""

    dtype: DType | None
    """None for anything but a tensor of a whole-byte numeric type."""
    shape: tuple[DeclaredDim, ...] | None
    """None when even the rank is unknown."""
    description: str = ""
    """What the value is when `dtype` is None, such as "a string tensor" or "a sequence"."""
    sub_byte: SubByte | None = None
    """The type of a tensor of under 8 bits. Its initializer is the vector of its packed bytes."""

    @property
    def holds_strings(self) -> bool:
        return self.dtype is None and self.description == STRING_TENSOR

    @property
    def packed_shape(self) -> tuple[int]:
        """The shape of a sub-byte constant's initializer: a vector of bytes."""
        count = math.prod(cast(tuple[int, ...], self.shape))
        return (-(-count * cast(SubByte, self.sub_byte).bits // 8),)


@dataclass(eq=False)
class Initializer:
    """A constant tensor whose bytes are read only on demand."""

    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[], Array]
    """Gives an array of `dtype.storage`. It may borrow ORT's memory: copy what you keep."""
    is_outer: bool = False
    """Whether it belongs to an outer scope of the body that lists it."""
    share: Callable[[], Array] | None = None
    """Like `read`, but the array may be kept. Set only if its memory lasts, as a mapped file's."""


@dataclass(frozen=True)
class LongList:
    """A list attribute as an array, since a forest's may have millions of items."""

    values: Initializer
    """Float32, or integers of the narrowest type that holds them."""
    words: tuple[str, ...] | None = None
    """For a list of strings, the different ones. `values` then has positions among these."""

    def __len__(self) -> int:
        return self.values.shape[0]

    def __iter__(self) -> Iterator[Any]:
        items = self.values.read().tolist()
        return iter(items) if self.words is None else map(self.words.__getitem__, items)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self.values.read()
        return values.astype(dtype or values.dtype)


class UserLowering(Protocol):
    def lower(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        """From the tensors of a node's inputs to those of its outputs."""


@dataclass(eq=False)
class Node:
    name: str
    op_type: str
    domain: str
    """Empty for `ai.onnx`."""
    version: int
    """The opset in which this version of the op appeared."""
    inputs: tuple[str | None, ...]
    """None marks an omitted optional input, here and in `outputs`."""
    outputs: tuple[str | None, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Each is an int, float or str, a tuple of one of those, an Initializer or a Graph.

    In a tree ensemble or an SVM, a `LongList` takes the place of a long tuple.
    None stands for any other kind, such as a sparse or a string tensor.
    """
    implicit_inputs: tuple[str, ...] = ()
    """Outer values that the node's subgraphs read."""
    assigned_to: str = ""
    """The provider that has taken the node already, if any. Such a node cannot be claimed."""
    obstacle: str = ""
    """Why this release of ORT could not hand the node over, if it could not."""
    user_lowering: UserLowering | None = None
    """Set if the node's session has a user's definition of its op."""

    @property
    def label(self) -> str:
        """How messages name the node."""
        if self.name:
            return f"{self.op_type} node {self.name!r}"
        return f"{self.op_type} node with output {next(filter(None, self.outputs), '')!r}"

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.implicit_inputs) if name is not None]

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    """In topological order."""
    inputs: tuple[str, ...]
    """Values fed at run time, overridable initializers included."""
    outputs: tuple[str, ...]
    types: dict[str, ValueType]
    """An entry for every value that the nodes, inputs and outputs name."""
    constants: dict[str, Initializer]
    """Initializers that cannot be overridden, those of outer scopes included."""
    name: str = ""
    is_subgraph: bool = False
    """True for the body of a control-flow node."""
    parent_op: tuple[str, str] | None = None
    """The domain and the type of the node that owns a body, if ORT offers the body by itself."""
    final_outputs: tuple[str, ...] = ()
    """The outputs of a partition that go to the user, and to no node outside it."""
    find_override: Callable[[str, ValueType], Initializer | None] | None = None
    """For the constants inside an EPContext node: what the session's options put in their place."""

    def final_positions(self) -> list[int]:
        return [i for i, name in enumerate(self.outputs) if name in self.final_outputs]

    def all_graphs(self) -> Iterator[Graph]:
        """This graph, and the bodies in it at every depth."""
        yield self
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.all_graphs()

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.all_graphs() for node in graph.nodes)

    def all_constants(self) -> list[Initializer]:
        return [constant for graph in self.all_graphs() for constant in graph.constants.values()]
