"""If, Loop and Scan. Every shape that leaves a body must be known before the body runs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import cast

from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.errors import Decline, ShapeError
from nxrt.ops.arguments import decline_given, scalar
from nxrt.ops.registry import op
from nxrt.primitives import Tensor, control
from nxrt.primitives import tensor as t
from nxrt.primitives.control import Body, Subgraph
from nxrt.primitives.tensor import walk
from nxrt.primitives.views import is_fixed
from nxrt.shape import dim
from nxrt.shape.dim import Dim, Expr
from nxrt.shape.guards import MAX_SIZE, Symbols, assume, describe
from nxrt.shape.rules import same_size

_CONDITION_TYPES = DType.bool_, DType.int32, DType.int64
_COMPARISONS = "equal", "not_equal", "less", "less_equal", "invert", "bitwise_and", "bitwise_or"


def _truth(condition: Tensor) -> Dim:
    """A single bool as a symbolic condition, so that one variant serves both of its values."""
    base = condition
    while isinstance(base, t.View) and all(offset == 0 for offset in base.offsets):
        base = base.source
    if isinstance(base, t.Input):
        return 1 - dim.equal(base.element(0), 0)
    return p.dims_of(condition)[0]


def _truth_without_data(condition: Tensor) -> Dim | None:
    """The condition as a `Dim`, if it depends only on constants and sizes. Otherwise None."""
    pending, seen = [condition], {condition}
    while pending:
        if isinstance(x := pending.pop(), t.Input | t.Call | control.Parameter):
            return None
        pending += set(x.inputs) - seen
        seen.update(x.inputs)
    with contextlib.suppress(Decline):
        if not dim.varies(truth := _truth(condition)):
            return truth
    return None


def _truth_from_inputs(condition: Tensor) -> Dim | None:
    """The condition as a `Dim`, if it only compares integer inputs and constants."""
    for x in walk([condition]):
        is_arithmetic = isinstance(x, t.Map) and x.op in _COMPARISONS
        is_plain = isinstance(x, t.Input | t.Constant | t.Fill | t.View | t.Reshape)
        if not ((is_arithmetic or is_plain) and is_fixed(x) and x.dtype in _CONDITION_TYPES):
            return None
    with contextlib.suppress(Decline):
        return _truth(condition)
    return None


def _is_known_equal(a: Dim, b: Dim) -> bool:
    """Whether `a == b` is provable, is guarded already, or holds in the run being lowered."""
    same = dim.equal(a, b)
    if isinstance(same, int):
        return bool(same)
    return same in same.guards or (dim.actual(same) == 1 and assume(same))


def _agree(bodies: Sequence[Body], equal: Callable[[Dim, Dim], bool]) -> bool:
    """Whether both branches give outputs of the same shapes."""
    pairs = zip(bodies[0].outputs, bodies[1].outputs, strict=False)
    return all(a.rank == b.rank and all(map(equal, a.shape, b.shape)) for a, b in pairs)


def _expects_then(truth: Dim, bodies: Sequence[Body], symbols: Symbols) -> bool:
    """Guesses the branch. A run's own sizes, where there are any, overrule the guess."""
    if any(body.error is not None for body in bodies):
        return bodies[0].error is None
    first, second = (sum(x.rank for x in body.outputs) for body in bodies)
    if first == second or dim.actual(truth) is not None:
        return bool(dim.typical(truth))
    # PyTorch exports `squeeze(axis)` as an If on that size, which nearly always is 1.
    symbols.rank_guesses += 1
    return (first > second) == symbols.guesses_higher_rank


def _branch_guards(truth: Dim | None, bodies: Sequence[Body]) -> list[Dim]:
    """If a run knows the condition at its start, only the guards of its own branch count."""
    excuses = (0, 0) if truth is None else (1 - truth, truth)
    shared = set(bodies[0].guards).intersection(bodies[1].guards)
    return [
        guard if guard in shared else dim.either(excuse, guard)
        for body, excuse in zip(bodies, excuses, strict=True)
        for guard in body.guards
    ]


def _only_taken_branch(truth: Dim, bodies: Sequence[Body], symbols: Symbols) -> list[Tensor]:
    """Inlines one branch under a guard. A run that takes the other gets another variant."""
    expected = _expects_then(truth, bodies, symbols)
    taken = bodies[0] if (assume(truth) if expected else not assume(1 - truth)) else bodies[1]
    symbols.guards.extend(taken.guards)
    if taken.error is not None:
        raise taken.error
    symbols.guards.checks.extend(taken.checks)
    return list(taken.outputs)


@op()
def If(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    condition, symbols = scalar(condition, "the condition"), then_branch.symbols
    truth = _truth_without_data(condition)
    if isinstance(truth, int):
        return then_branch() if truth else else_branch()
    # Both, since a later run may need either, and it is too late to decline by then.
    elements = symbols.elements_read
    bodies = [control.trace(symbols, each) for each in (then_branch, else_branch)]
    # A guard on the size of a control tensor protects the reading of it, and so always counts.
    is_excusable = symbols.elements_read == elements and any(body.guards for body in bodies)
    errors = [body.error for body in bodies if body.error is not None]
    if truth is None and (errors or not _agree(bodies, operator.eq)):
        try:
            truth = _truth(condition)
            if dim.varies(truth):
                raise Decline("the shapes of its results change from one iteration to the next")
        except Decline:
            if len(errors) == 2 or not _agree(bodies, _is_known_equal):
                raise
            truth = None
    if truth is not None:
        return _only_taken_branch(truth, bodies, symbols)
    guards = _branch_guards(_truth_from_inputs(condition) if is_excusable else None, bodies)
    symbols.guards.extend(guard for guard in guards if isinstance(guard, Expr))
    return control.branch(condition, bodies, (then_branch.graph, else_branch.graph))


def _carried(body: Subgraph, position: int, before: Tensor, after: Tensor) -> Tensor:
    """Checks that a Loop's state keeps its shape, which nxrt needs and ONNX does not."""
    names = body.graph.inputs[2 + position], body.graph.outputs[1 + position]
    given, promised = (body.graph.types[name].shape or () for name in names)
    declared = {d for d, (a, b) in enumerate(zip(given, promised, strict=False)) if a and a == b}
    if before.rank != after.rank or not all(
        _is_known_equal(a, b) or (d in declared and dim.equal(a, b) != 0)
        for d, (a, b) in enumerate(zip(before.shape, after.shape, strict=True))
    ):
        shapes = f"from {describe(before.shape)} to {describe(after.shape)}"
        raise Decline(f"its state {names[0]!r} may change shape, {shapes}")
    return p.with_shape(after, before.shape, f"the state {names[1]!r}")


def _loop_step(body: Subgraph, counter: Expr, states: Sequence[Tensor]) -> list[Tensor]:
    """Lowers one iteration. Gives the condition, the next states and the scan outputs."""
    shapes = [(1,) * len(body.graph.types[name].shape or ()) for name in body.graph.inputs[:2]]
    number, true = p.full(shapes[0], counter, DType.int64), p.full(shapes[1], 1, DType.bool_)
    goes_on, *outputs = body(number, true, *states)
    for position, state in enumerate(states):
        outputs[position] = _carried(body, position, state, outputs[position])
    return [scalar(goes_on, "the body's condition"), *outputs]


def _counted_loop(
    body: Subgraph, limit: Tensor | None, starts: Tensor | None, states: Sequence[Tensor]
) -> list[Tensor]:
    """A Loop with scan outputs. They are allocated first, so the trip count must be known ahead."""
    trips = MAX_SIZE if limit is None else dim.maximum(p.dims_of(limit)[0], 0)

    def step(counter: Expr, current: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *outputs = _loop_step(body, counter, current)
        if limit is None or _truth_without_data(goes_on) != 1:
            raise Decline("the length of its scan outputs depends on a condition in its body")
        return outputs

    trips = trips if starts is None else dim.select(_truth(starts), trips, 0)
    return control.repeat(body, trips, states, step)


def _conditional_loop(
    body: Subgraph, limit: Tensor | None, starts: Tensor | None, states: Sequence[Tensor]
) -> list[Tensor]:
    """A Loop without scan outputs, as a while loop. A data-dependent limit joins its condition."""
    trips: Dim = MAX_SIZE
    flag = p.full((), 1, DType.bool_) if starts is None else starts
    if limit is not None:
        try:
            trips, limit = dim.maximum(p.dims_of(limit)[0], 0), None
        except Decline:
            flag &= cast(Tensor, limit) > 0

    def step(counter: Expr, current: Sequence[Tensor]) -> list[Tensor]:
        goes_on, *outputs = _loop_step(body, counter, current[1:])
        return [goes_on if limit is None else goes_on & (limit > counter + 1), *outputs]

    return control.repeat(body, trips, [flag, *states], step, is_conditional=True)[1:]


@op()
def Loop(
    limit: Tensor | None = None, starts: Tensor | None = None, *states: Tensor, body: Subgraph
) -> list[Tensor]:
    """As in ORT, the body's condition counts even when the node has none."""
    limit = None if limit is None else scalar(limit, "the trip count")
    starts = None if starts is None else scalar(starts, "the condition")
    if len(body.graph.outputs) <= len(states):
        raise ShapeError("its body gives fewer values than it takes")
    has_scan_outputs = len(body.graph.outputs) > 1 + len(states)
    return (_counted_loop if has_scan_outputs else _conditional_loop)(body, limit, starts, states)


def _each(values: tuple[int, ...], count: int, what: str) -> tuple[int, ...]:
    if values and len(values) != count:
        raise ShapeError(f"{what} has {len(values)} entries but must have {count}")
    return values or (0,) * count


def _directed(x: Tensor, backward: int) -> Tensor:
    return p.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backward else x


def _scan(
    body: Subgraph,
    function: Callable[..., list[Tensor]],
    states: Sequence[Tensor],
    scanned: Sequence[Tensor],
) -> list[Tensor]:
    """Runs `function` on the states and each slice along the first axis."""
    if not scanned or not all(x.rank for x in scanned):
        raise ShapeError("it has no axis to scan")
    length, lengths = scanned[0].shape[0], [x.shape[0] for x in scanned]
    for other in lengths:
        length = same_size(length, other, "its scan inputs differ in length: {}", lengths)

    def step(counter: Expr, current: Sequence[Tensor]) -> list[Tensor]:
        slices = (p.select(x, 0, counter) for x in scanned)
        outputs = function(*current, *slices)
        pairs = zip(current, outputs, strict=False)
        following = [p.with_shape(new, old.shape, "a state") for old, new in pairs]
        return [*following, *outputs[len(current) :]]

    return control.repeat(body, length, states, step)


@op(since=9)
def Scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> list[Tensor]:
    count = len(inputs) - num_scan_inputs
    axes = _each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    directions = _each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    rows = zip(inputs[count:], axes, directions, strict=True)
    scanned = [_directed(p.move_axis(x, axis, 0), backward) for x, axis, backward in rows]
    results = _scan(body, body, inputs[:count], scanned)
    axes = _each(scan_output_axes, len(results) - count, "scan_output_axes")
    directions = _each(scan_output_directions, len(results) - count, "scan_output_directions")
    rows = zip(results[count:], axes, directions, strict=True)
    stacks = (p.move_axis(_directed(x, backward), 0, axis) for x, axis, backward in rows)
    return [*results[:count], *stacks]


@op("Scan", since=8)
def scan_in_batches(
    lengths: Tensor | None = None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
) -> list[Tensor]:
    """Opset 8's Scan, whose inputs have a batch axis in front: a scan of scans."""
    decline_given(sequence_lens=lengths)

    def scan_one(*sample: Tensor) -> list[Tensor]:
        return Scan(
            *sample, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return _scan(body, scan_one, [], inputs)
