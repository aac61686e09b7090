"""Control flow: branches and loops.

`trace` lowers a body, which may read any tensor of the scopes around it. Closure conversion
(`_Captures`) then makes each such tensor an input, so that the body compiles as a graph of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from nxrt.dtypes import DType
from nxrt.errors import ShapeError
from nxrt.graph import Graph
from nxrt.primitives import tensor as t
from nxrt.primitives import views
from nxrt.primitives.calls import External
from nxrt.primitives.tensor import Tensor, walk
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr, Shape
from nxrt.shape.guards import Symbols, Violation

_TYPICAL_TRIPS = 64


class Subgraph(Protocol):
    """How an op receives a graph attribute."""

    graph: Graph
    symbols: Symbols

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Lower its nodes. They read the values of outer scopes directly."""


class Parameter(Tensor):
    """A loop's state at the start of an iteration, while the body is being lowered."""


@dataclass(frozen=True, eq=False)
class Body:
    outputs: tuple[Tensor, ...]
    """Computed from `Input`s that index the `Control`'s inputs. Empty if there is an `error`."""
    guards: Sequence[Expr]
    checks: Sequence[tuple[Dim, str]]
    """What must hold each time that the body starts, and the error if it does not."""
    error: ShapeError | None = None
    """Why the body cannot run at these sizes, if it cannot."""


@dataclass(frozen=True)
class Iteration:
    counter: Expr
    trips: Dim
    states: int
    """How many leading inputs, body outputs and results are carried from one trip to the next.

    The other outputs are stacked. The last results are a spare buffer for each state.
    """
    is_conditional: bool
    """Whether the first state is a flag, and the loop ends once that is false."""


class Control(t.Call):
    """A loop over one body or, with no `iteration`, a choice of two bodies by the first input.

    To the passes around it, it is a call that reads and writes whole row-major buffers.
    """

    bodies: tuple[Body, ...]
    iteration: Iteration | None


def trace(symbols: Symbols, lower: Callable[[], Sequence[Tensor]]) -> Body:
    """Calls `lower`, and moves the guards and checks that it adds from the variant into a `Body`.

    A `ShapeError` is recorded and not raised: it is an error only if the body runs.
    """
    guards, checks = symbols.guards, symbols.guards.checks
    first_guard, first_check = len(guards), len(checks)
    try:
        outputs = tuple(lower())
        return Body(outputs, guards[first_guard:], list(dict.fromkeys(checks[first_check:])))
    except ShapeError as error:
        message = error.general if isinstance(error, Violation) else str(error)
        return Body((), guards[first_guard:], [(0, f"{guards.label}: {message}")], error)
    finally:
        del guards[first_guard:], checks[first_check:]


def _stays_inside(tensor: Tensor) -> bool:
    """Whether a body gets its own copy of this outer tensor: true of views and constants."""
    base = views.before_views(tensor)
    return isinstance(tensor, t.View) or isinstance(base, t.Constant | t.Fill | t.Iota)


class _Captures:
    """Closure conversion: replaces each outer tensor that a body reads by an `Input`."""

    def __init__(self, leading: Sequence[Tensor]) -> None:
        self.positions = {tensor: position for position, tensor in enumerate(leading)}

    def close(self, body: Body, graph: Graph) -> Body:
        own = {None, *(node for each in graph.all_graphs() for node in each.nodes)}
        closed: dict[Tensor, Tensor] = {}

        def is_captured(x: Tensor) -> bool:
            is_outer = isinstance(x, t.Input | Parameter) or x.origin not in own
            return is_outer and not _stays_inside(x)

        def inside(x: Tensor) -> Tensor:
            if x not in closed:
                position = self.positions.setdefault(x, len(self.positions))
                closed[x] = t.Input(x.dtype, x.shape, (), position, origin=x.origin)
            return closed[x]

        for x in walk(body.outputs, stop=is_captured):
            closed[x] = dataclasses.replace(x, inputs=tuple(map(inside, x.inputs)))
        return dataclasses.replace(body, outputs=tuple(map(inside, body.outputs)))


def _results(
    inputs: Sequence[Tensor],
    results: Sequence[tuple[DType, Shape]],
    bodies: Sequence[Body],
    iteration: Iteration | None,
) -> list[Tensor]:
    work = max(sum(dim.typical(x.size) for x in walk(body.outputs)) for body in bodies)
    trips = 1 if iteration is None else min(dim.typical(iteration.trips), _TYPICAL_TRIPS)
    operation = External("branch" if iteration is None else "repeat", None, (), 1, work * trips)
    held = tuple(views.buffered(x, dense_axes=x.rank) for x in inputs)
    control = Control(DType.uint8, (), held, operation, tuple(results), 0, tuple(bodies), iteration)
    return control.outputs()


def branch(condition: Tensor, bodies: Sequence[Body], graphs: Sequence[Graph]) -> list[Tensor]:
    """The outputs of the first body if `condition` holds, else the second's, which match them."""
    captures = _Captures([condition])
    closed = [captures.close(body, graph) for body, graph in zip(bodies, graphs, strict=True)]
    outputs = bodies[0].outputs or bodies[1].outputs
    return _results(list(captures.positions), [(x.dtype, x.shape) for x in outputs], closed, None)


def repeat(
    subgraph: Subgraph,
    trips: Dim,
    initial: Sequence[Tensor],
    step: Callable[[Expr, Sequence[Tensor]], Sequence[Tensor]],
    is_conditional: bool = False,
) -> list[Tensor]:
    """A loop whose states keep their shapes:

        for i in range(trips):
            states, scan_outputs[i] = step(i, states)   # One list, with the states first.

    It gives the last states, then each scan output stacked on a new first axis.
    """
    counter, count = subgraph.symbols.counter(trips), len(initial)
    states = [Parameter(x.dtype, x.shape, ()) for x in initial]

    def lower() -> list[Tensor]:
        outputs = step(counter, states)
        return [*outputs[:count], *(_steady(x, counter) for x in outputs[count:])]

    body = trace(subgraph.symbols, lower)
    subgraph.symbols.guards.extend(body.guards)
    if body.error is not None:
        raise body.error
    captures = _Captures(states)
    body = captures.close(body, subgraph.graph)
    carried = [(x.dtype, x.shape) for x in initial]
    stacks = [(x.dtype, (trips, *x.shape)) for x in body.outputs[count:]]
    inputs = [*initial, *list(captures.positions)[count:]]
    iteration = Iteration(counter, trips, count, is_conditional)
    return _results(inputs, carried + stacks + carried, [body], iteration)[: count + len(stacks)]


def _steady(x: Tensor, counter: Expr) -> Tensor:
    """Requires a scan output to have the shape of the first iteration in every iteration."""
    first = [dim.maximum(dim.at_start(n, counter), 0) if dim.varies(n) else n for n in x.shape]
    return views.with_shape(x, first, "a scan output")
