"""Runs a graph's nodes through their op functions, giving primitives over symbolic sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from nxrt.bytecode import MAX_NESTING
from nxrt.dtypes import Array
from nxrt.errors import Decline, Malformed, NxrtError, ShapeError
from nxrt.graph import Graph, Node
from nxrt.ops import registry
from nxrt.primitives.evaluate import remembering
from nxrt.primitives.strings import Strings
from nxrt.primitives.sub_byte import SubByteValue, from_packed
from nxrt.primitives.tensor import Constant, Input, Tensor, walk
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.guards import NeedsValue, Symbols, Violation, require

MAX_RANK = 32


@dataclass(frozen=True)
class Feed:
    """One input of the run that a variant is being compiled for."""

    shape: tuple[int, ...]
    element: Callable[[int], int]
    """The bits of an element, as a signed integer."""


@dataclass(frozen=True)
class Lowered:
    inputs: list[Input]
    outputs: list[Tensor]
    guards: list[Expr]
    control_inputs: set[int]
    """The inputs whose elements the sizes are computed from."""
    texts: dict[int, bytes] = dataclasses.field(default_factory=dict)
    """For each output of strings, by position, the text that its elements are offsets into."""


@dataclass
class _Guess:
    """A node that has guessed the rank of its results, and the way to lower it again."""

    guards: int
    checks: int
    """How many guards and checks came before it."""
    nodes: list[tuple[Node, Mapping[str, Tensor]]]
    """It and the nodes since, each with its replaced inputs."""


class Lowering:
    """The values of one graph, lowered node by node."""

    def __init__(
        self, graph: Graph, symbols: Symbols | None = None, path: tuple[object, ...] = ()
    ) -> None:
        """`path` has an entry for each enclosing body, and keeps their constants' keys apart."""
        self.graph, self._path = graph, path
        self.symbols = symbols or Symbols()
        self.values: dict[str, Tensor] = {}
        self._named_sizes: dict[str, Expr] = {}
        self._input_count = 0
        self._guess: _Guess | None = None
        self._evaluated: dict[Tensor, Array] = {}

    def new_input(self, name: str, feed: Feed | None = None) -> Input:
        """An input with symbolic sizes. Declared sizes become guards, unless `feed` differs."""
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
        # Not `self`: that cycle would keep the weights until a garbage collection.
        width, symbols = declared.dtype.itemsize, self.symbols

        @functools.cache
        def element(index: int) -> Dim:
            fed = None if feed is None else feed.element(index)
            return symbols.input_element(position, index, width, f"{name}({index})", fed)

        return Input(declared.dtype, tuple(shape), (), position, element)

    def value(self, name: str) -> Tensor:
        if name not in self.values:
            data, key = self.graph.constants.get(name), f"initializer {name}"
            key += f" in {self._path}" if self._path else ""
            if data is None:
                value: Tensor = self.new_input(name)
            else:
                value = Constant(data.dtype, data.shape, (), key, data)
                if (declared := self.graph.types[name]).sub_byte:
                    shape = cast(tuple[int, ...], declared.shape)
                    value = from_packed(value, declared.sub_byte, shape)
            self.values[name] = value
        return self.values[name]

    def lower(self, node: Node, replaced: Mapping[str, Tensor] | None = None) -> list[str]:
        """Record the node's outputs, or raise `Decline`. `replaced` overrides some inputs.

        Gives the names of the values that it has set: earlier ones too, if it revised a guess.
        """
        symbols, step = self.symbols, (node, dict(replaced or {}))
        guesses, before = symbols.rank_guesses, (len(symbols.guards), len(symbols.guards.checks))
        try:
            names = self._lower(*step)
        except ShapeError:
            guess, self._guess = self._guess, None
            if guess is None or not (names := self._guess_again(guess, step)):
                raise
            return names
        if symbols.rank_guesses > guesses:
            self._guess = _Guess(*before, [])
        if self._guess is not None:
            self._guess.nodes.append(step)
        return names

    def _guess_again(self, guess: _Guess, failed: tuple[Node, Mapping[str, Tensor]]) -> list[str]:
        """Backtracks to the other rank. If that fails too, nothing changes and it gives no name."""
        symbols, guards = self.symbols, self.symbols.guards
        before = dict(self.values), list(guards), list(guards.checks)
        del guards[guess.guards :], guards.checks[guess.checks :]
        self._evaluated = {}
        first, *rest = *guess.nodes, failed
        with contextlib.suppress(Decline):
            symbols.guesses_higher_rank ^= True
            try:
                names = self._lower(*first)
            finally:
                symbols.guesses_higher_rank ^= True
            return names + [name for step in rest for name in self._lower(*step)]
        self.values, guards[:], guards.checks[:] = before
        self._evaluated = {}
        return []

    def _lower(self, node: Node, replaced: Mapping[str, Tensor]) -> list[str]:
        op, guards = node.user_lowering or registry.find(node), self.symbols.guards
        read = {
            name: replaced[name] if name in replaced else self.value(name) for name in node.reads
        }
        inputs = [None if name is None else read[name] for name in node.inputs]
        passes_strings = node.op_type == "Identity" and not node.user_lowering
        if not passes_strings and any(isinstance(x, Strings) for x in read.values()):
            raise Decline("it reads a string tensor")
        outer_label, guards.label = guards.label, node.label
        try:
            with remembering(self._evaluated):
                results = op.lower(self._with_callable_bodies(node, read), inputs)
        except Malformed as error:
            raise Malformed(f"{node.label}: {error}") from None
        finally:
            guards.label = outer_label
        outputs = self._named(node, results)
        for tensor in walk(outputs.values(), stop=lambda tensor: tensor.origin is not None):
            tensor.origin = node
        self.values.update(outputs)
        return list(outputs)

    def _with_callable_bodies(self, node: Node, read: Mapping[str, Tensor]) -> Node:
        if not node.bodies:
            return node
        if len(self._path) == MAX_NESTING:
            raise Decline(f"its body lies more than {MAX_NESTING} levels deep")
        outer = {name: read[name] for name in node.implicit_inputs}
        bodies = {
            name: _Subgraph(body, self.symbols, (*self._path, (node.outputs, name)), outer)
            for name, body in node.bodies.items()
        }
        return dataclasses.replace(node, attributes=node.attributes | bodies)

    def _named(self, node: Node, results: Sequence[Tensor | None]) -> dict[str, Tensor]:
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
            if self.graph.types[name].holds_strings != isinstance(result, Strings):
                raise Decline(f"{name!r} must be declared as strings exactly if it holds them")
            if result.rank > MAX_RANK:
                raise Decline(f"{name!r} has more than {MAX_RANK} axes")
            outputs[name] = result
        return outputs


@dataclass
class _Subgraph:
    graph: Graph
    symbols: Symbols
    path: tuple[object, ...]
    outer: Mapping[str, Tensor]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        graph = self.graph
        if len(inputs) != len(graph.inputs):
            raise Decline(f"its body takes {len(graph.inputs)} inputs, not {len(inputs)}")
        lowering = Lowering(graph, self.symbols, self.path)
        lowering.values.update(
            item for item in self.outer.items() if item[0] not in graph.constants
        )
        lowering.values.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            try:
                if node.assigned_to:
                    raise Decline(f"it belongs to {node.assigned_to}")
                lowering.lower(node)
            except NeedsValue as error:
                # Waiting for a run would leave the rest of the body unchecked.
                raise Decline(f"in its body, {node.label}: {error}") from None
            except Decline as error:
                error.args = (f"in its body, {node.label}: {error}",)
                if isinstance(error, Violation):
                    error.general = f"in its body, {node.label}: {error.general}"
                raise
        outputs = [lowering.value(name) for name in graph.outputs]
        if any(isinstance(x, SubByteValue) for x in outputs):
            raise Decline("its body gives a value of fewer than 8 bits")
        if any(isinstance(x, Strings) for x in outputs):
            raise Decline("its body gives a string tensor")
        return outputs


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
    outputs, symbols = [lowering.value(name) for name in graph.outputs], lowering.symbols
    texts = {position: x.text for position, x in enumerate(outputs) if isinstance(x, Strings)}
    outputs = [x.source if isinstance(x, Strings) else x for x in outputs]
    return Lowered(inputs, outputs, symbols.guards, symbols.control_inputs, texts)
