"""Runs a graph's nodes through their op functions, giving primitives over symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nxrt.errors import Decline, NxrtError
from nxrt.graph import Graph, Node
from nxrt.ops import registry
from nxrt.primitives.tensor import Constant, Input, Tensor, walk
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.guards import NeedsValue, Symbols, require

MAX_RANK = 32


@dataclass(frozen=True)
class Feed:
    """An input of the run that asks for a variant."""

    shape: tuple[int, ...]
    element: Callable[[int], int]
    """The bits of an element, as a signed integer."""


@dataclass(frozen=True)
class Lowered:
    inputs: list[Input]
    outputs: list[Tensor]
    guards: list[Expr]


class Lowering:
    """The values of one graph, lowered node by node."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.symbols = Symbols()
        self.values: dict[str, Tensor] = {}
        self._named_sizes: dict[str, Expr] = {}
        self._input_count = 0

    def new_input(self, name: str, feed: Feed | None = None) -> Input:
        """A value that arrives from outside.

        Declared sizes and shared names are trusted, under a guard, unless `feed` belies them.
        """
        declared = self.graph.types[name]
        if declared.dtype is None:
            raise Decline(f"{name!r} is {declared.description or 'of an unknown type'}")
        sizes = declared.shape
        if feed is not None and (sizes is None or len(sizes) != len(feed.shape)):
            sizes = (None,) * len(feed.shape)
        if sizes is None:
            raise Decline(f"the rank of {name!r} is unknown: declare its shape in the model")
        if len(sizes) > MAX_RANK:
            raise Decline(f"{name!r} has more than {MAX_RANK} axes")
        position, self._input_count = self._input_count, self._input_count + 1
        shape: list[Dim] = []
        for axis, size in enumerate(sizes):
            label = size if isinstance(size, str) else f"{name}[{axis}]"
            fed = None if feed is None else feed.shape[axis]
            own = self.symbols.input_size(position, axis, label, fed)
            expected = self._named_sizes.setdefault(size, own) if isinstance(size, str) else size
            if expected is None or dim.actual(dim.equal(own, expected)) == 0:
                expected = own
            require(dim.equal(own, expected), "")
            shape.append(expected)
        width = declared.dtype.itemsize

        @functools.cache
        def element(index: int) -> Dim:
            fed = None if feed is None else feed.element(index)
            return self.symbols.input_element(position, index, width, f"{name}({index})", fed)

        return Input(declared.dtype, tuple(shape), (), position, element)

    def value(self, name: str) -> Tensor:
        if name not in self.values:
            data = self.graph.constants.get(name)
            self.values[name] = (
                self.new_input(name)
                if data is None
                else Constant(data.dtype, data.shape, (), f"initializer {name}", data)
            )
        return self.values[name]

    def lower(self, node: Node, replaced: Mapping[str, Tensor] | None = None) -> None:
        """Record the node's outputs, or raise `Decline`. `replaced` overrides some inputs."""
        lowering, replaced = registry.find(node), replaced or {}
        inputs = [
            None if name is None else replaced[name] if name in replaced else self.value(name)
            for name in node.inputs
        ]
        results = lowering.lower(node, inputs)
        outputs: dict[str, Tensor] = {}
        for position, name in enumerate(node.outputs):
            if name is None:
                continue
            result = results[position] if position < len(results) else None
            if result is None:
                raise Decline(f"its output {position} ({name!r}) is not supported")
            declared = self.graph.types[name].dtype
            if declared not in (None, result.dtype):
                raise Decline(f"{name!r} is declared as {declared} but would be {result.dtype}")
            if result.rank > MAX_RANK:
                raise Decline(f"{name!r} has more than {MAX_RANK} axes")
            outputs[name] = result
        for tensor in walk(outputs.values(), stop=lambda tensor: tensor.origin is not None):
            tensor.origin = node
        self.values.update(outputs)


def lower_graph(graph: Graph, feeds: Sequence[Feed] | None = None) -> Lowered:
    """Lower a whole partition. Without `feeds`, `NeedsValue` means that it must wait for a run."""
    lowering = Lowering(graph)
    inputs = [
        lowering.new_input(name, None if feeds is None else feeds[position])
        for position, name in enumerate(graph.inputs)
    ]
    lowering.values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        try:
            lowering.lower(node)
        except NeedsValue:
            raise
        except Decline as error:
            raise NxrtError(f"{node.label}: {error}") from None
    return Lowered(
        inputs, [lowering.value(name) for name in graph.outputs], lowering.symbols.guards
    )
