"""Plans a partition without compiling it, and puts the sizes in `dims` into its formulas."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from nxrt.compiler.arena import Arena
from nxrt.compiler.assemble.memory import plan_workspace
from nxrt.compiler.claim.partition import find_claims
from nxrt.compiler.launch import Wave
from nxrt.compiler.listing import Listing
from nxrt.compiler.lowering import lower_graph
from nxrt.compiler.passes import Outcome, watched_by
from nxrt.compiler.planner import Planner
from nxrt.compiler.rewrite.padding import attempts, skip_padding
from nxrt.compiler.unit import Unit
from nxrt.errors import Decline
from nxrt.graph import Graph, ValueType
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim
from nxrt.target import Target
from nxrt.tools import work
from nxrt.tools.report.wording import shape_text
from nxrt.tools.steps import Step, step_of


@dataclass(frozen=True)
class Value:
    """An input or an output of a partition. A size is a number, a formula, or None if unknown."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"


@dataclass(frozen=True)
class Plan:
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Step] | None
    workspace_bytes: int | str | None
    flops: int | None = None
    padding: str | None = None


class _Known:
    """Evaluates symbolic sizes, given some free dimensions by name."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self._dims = {_bare(name): int(size) for name, size in dims.items()}
        self.sizes = work.sizes_given(self._symbol)

    def _symbol(self, atom: Atom) -> int:
        if atom.op == "measured":  # As if no token were padding.
            return self.sizes(atom.operands[0])
        if _bare(atom.name) not in self._dims:
            raise work.UnknownSize
        return self._dims[_bare(atom.name)]

    def shown(self, size: Dim) -> int | str:
        """A number if `dims` settles it. Otherwise a formula, with what is known put in."""
        with contextlib.suppress(work.UnknownSize, ZeroDivisionError):
            return self.sizes(size)
        with contextlib.suppress(ZeroDivisionError):
            size = self._partly(size)
        return size if isinstance(size, int) else _bare(str(size))

    def _partly(self, size: Dim) -> Dim:
        def value(atom: Atom) -> Dim:
            with contextlib.suppress(work.UnknownSize):
                return self.sizes(dim.from_atom(atom))
            return dim.from_atom(atom)

        if isinstance(size, int) or not self._dims:
            return size
        return sum(factor * dim.product(map(value, atoms)) for atoms, factor in size.terms)

    def declared(self, name: str, kind: ValueType) -> Value:
        labels = [_bare(size) if isinstance(size, str) else size for size in kind.shape or ()]
        shape = tuple(
            self._dims.get(f"{name}[{axis}]" if size is None else size, size)  # type: ignore[arg-type]
            for axis, size in enumerate(labels)
        )
        return Value(
            name, str(kind.dtype or kind.description), None if kind.shape is None else shape
        )


def derived_dims(graph: Graph, dims: Mapping[str, int]) -> dict[str, int]:
    """`dims`, and the sizes that follow from them, by the names that later partitions use."""
    claims, known, found = find_claims(graph, take_all=True), _Known(dims), dict(dims)
    for name, tensor in claims.values.items():
        labels = claims.types[name].shape if name in claims.types else None
        for label, size in zip(labels or (), tensor.shape, strict=False):
            if isinstance(label, str) and isinstance(number := known.shown(size), int):
                found.setdefault(label, number)
    return found


def plan_of(graph: Graph, target: Target | None, dims: Mapping[str, int]) -> Plan:
    """`target` is None for a GPU, whose steps are not shown."""
    known = _Known(dims)
    inputs = [known.declared(name, graph.types[name]) for name in graph.inputs]
    unit = Unit(graph, target, Arena(), keeps_plans=True) if target else None
    outcomes: list[Outcome] = []
    with watched_by(outcomes.append):
        planned = Planner(unit).plan_ahead() if unit else None
    if target is None or planned is None:
        return Plan(inputs, [known.declared(x, graph.types[x]) for x in graph.outputs], None, None)
    outputs = [
        known.declared(name, graph.types[name])
        if graph.types[name].holds_strings
        else Value(name, str(tensor.dtype), tuple(map(known.shown, tensor.shape)))
        for name, tensor in zip(graph.outputs, lower_graph(graph).outputs, strict=True)
    ]
    waves, listing = [work.in_use(wave, known.sizes) for wave in planned.waves], Listing()
    steps = [step_of(wave, work.describe(wave, known.shown), target, listing) for wave in waves]
    slots = plan_workspace(planned.waves)
    workspace = sum(functools.reduce(dim.maximum, slot.byte_sizes) for slot in slots)
    flops, padding = _flops(waves, known.sizes), _padding(outcomes, graph)
    return Plan(inputs, outputs, steps, known.shown(workspace), flops, padding)


def _padding(outcomes: list[Outcome], graph: Graph) -> str | None:
    """What becomes of masked tokens. None if the partition has no masked attention."""
    outcome = next(each for each in outcomes if each.name == skip_padding.__name__)
    found = list(attempts(outcome.before, graph.final_positions()))
    reasons = [str(each) for each in found if isinstance(each, Decline)]
    if len(reasons) == len(found):
        return f"Padding is computed, since {reasons[0]}." if reasons else None
    if outcome.after == list(outcome.before):
        return "Padding is computed, since an output shows it. padding=skip would write zeros."
    return "Padding is skipped."


def _flops(waves: list[Wave], sizes: work.Sizes) -> int | None:
    try:
        return sum(work.flops(launch, sizes) for wave in waves for launch in wave)
    except (work.UnknownSize, ZeroDivisionError):
        return None


def _bare(formula: str) -> str:
    """Drops the parentheses that partitioning puts around each size that it hands on."""
    formula = re.sub(r"(?<![\w])\(([\w.\[\]]+)\)", r"\1", formula)
    if formula.startswith("(") and formula.endswith(")"):
        depths = itertools.accumulate((c == "(") - (c == ")") for c in formula[:-1])
        if all(depths):
            return _bare(formula[1:-1])
    return formula
