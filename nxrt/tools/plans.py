"""The fused steps of a partition, planned but not compiled."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nxrt.compiler.arena import Arena
from nxrt.compiler.assemble.memory import plan_workspace
from nxrt.compiler.launch import Wave, closures_in
from nxrt.compiler.lowering import lower_graph
from nxrt.compiler.planner import Planner
from nxrt.compiler.unit import Unit
from nxrt.graph import Graph, ValueType
from nxrt.program import Kernel
from nxrt.shape import dim
from nxrt.shape.dim import Atom, Dim
from nxrt.target import Target
from nxrt.tools import work
from nxrt.tools.report.wording import shape_text


class Listing(str):
    """Code, which a notebook shows as it is instead of in quotes."""

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Value:
    """An input or an output of a partition. A size is a number, a formula, or None if unknown."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"


@dataclass(frozen=True)
class Step:
    """Kernels that run together, with no barrier between them."""

    name: str
    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    _kernels: tuple[Kernel, ...] = field(repr=False)
    _target: Target = field(repr=False)

    @property
    def source(self) -> str:
        """The Python of its kernels, both generated and hand-written."""
        return Listing(
            "\n\n".join(k.source or _written_source(k, self._target) for k in self._kernels)
        )

    @property
    def llvm_ir(self) -> str:
        """Optimised. Asking for it compiles the kernels."""
        return Listing(
            "\n".join(
                k.foreign.llvm_ir() if k.foreign else str(self._module(k)) for k in self._kernels
            )
        )

    @property
    def assembly(self) -> str:
        from nxrt.jit import build

        texts = (
            k.foreign.assembly() if k.foreign else build.assembly(self._module(k), self._target)
            for k in self._kernels
        )
        return Listing("\n".join(texts))

    def _module(self, kernel: Kernel) -> object:
        from nxrt.jit import cache

        return cache.optimized_module(kernel, self._target)


def _written_source(kernel: Kernel, target: Target) -> str:
    if kernel.foreign:
        return kernel.foreign.source()
    function = kernel.build(target)
    # A nested function comes with the one that specializes it.
    outermost = function.__qualname__.partition(".")[0]
    return inspect.getsource(function.__globals__[outermost])


@dataclass(frozen=True)
class Plan:
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Step] | None
    workspace_bytes: int | str | None


def plan_of(graph: Graph, target: Target | None, dims: Mapping[str, int]) -> Plan:
    """`target` is None for a GPU, whose steps are not shown."""
    inputs = [_declared(name, graph.types[name]) for name in graph.inputs]
    unit = Unit(graph, target, Arena(), keeps_plans=True) if target else None
    planned = Planner(unit).plan_ahead() if unit else None
    if target is None or planned is None:
        return Plan(inputs, [_declared(x, graph.types[x]) for x in graph.outputs], None, None)
    lowered, waves = lower_graph(graph), planned.waves
    outputs = [
        Value(name, str(tensor.dtype), tuple(map(_shown, tensor.shape)))
        for name, tensor in zip(graph.outputs, lowered.outputs, strict=True)
    ]
    return Plan(inputs, outputs, [_step(wave, target) for wave in waves], _workspace(waves, dims))


def _step(wave: Wave, target: Target) -> Step:
    nodes = work.source_nodes(wave)
    closures = (x for launch in work.launches_in(wave) for x in closures_in(launch.closure))
    return Step(
        work.describe(wave, _shown),
        tuple(node.name or node.label for node in nodes),
        tuple(node.op_type for node in nodes),
        tuple(dict.fromkeys(closure.kernel for closure in closures)),
        target,
    )


def _workspace(waves: Sequence[Wave], dims: Mapping[str, int]) -> int | str:
    def symbol(atom: Atom) -> int:
        if _bare(atom.name) not in dims:
            raise work.UnknownSize
        return dims[_bare(atom.name)]

    total = sum(functools.reduce(dim.maximum, slot.byte_sizes) for slot in plan_workspace(waves))
    try:
        return work.sizes_given(symbol)(total)
    except work.UnknownSize:
        return _shown(total)


def _declared(name: str, declared: ValueType) -> Value:
    shape = declared.shape and tuple(
        _bare(size) if isinstance(size, str) else size for size in declared.shape
    )
    return Value(name, str(declared.dtype or declared.description), shape)


def _shown(size: Dim) -> int | str:
    return size if isinstance(size, int) else _bare(str(size))


def _bare(formula: str) -> str:
    """Partitioning wraps each size that it hands on in parentheses."""
    formula = re.sub(r"(?<![\w])\(([\w.\[\]]+)\)", r"\1", formula)
    if formula.startswith("(") and formula.endswith(")"):
        depths = itertools.accumulate((c == "(") - (c == ")") for c in formula[:-1])
        if all(depths):
            return _bare(formula[1:-1])
    return formula
