"""A compilation unit and what is planned from it. A compiled model loads with this alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nxrt.compiler.arena import Arena
from nxrt.dtypes import Array
from nxrt.errors import NxrtError
from nxrt.geometry import AnyTarget
from nxrt.graph import Graph, Node
from nxrt.program import Program

if TYPE_CHECKING:
    from nxrt.compiler.debug import Dump
    from nxrt.compiler.launch import Wave
    from nxrt.compiler.weights import Weights


def debug_folder() -> str:
    return os.environ.get("NXRT_DEBUG", "")


def error_in(graph: Graph, message: str, node: Node | None = None) -> NxrtError:
    """An error that names the node, or else the partition."""
    where = node.label if node else f"the partition that ends with {graph.nodes[-1].label}"
    return NxrtError(f"{where}: {message}")


class Unit:
    """One partition for one CPU or GPU, with the packed weights that all its variants share."""

    def __init__(self, graph: Graph, target: AnyTarget, arena: Arena, keeps_plans: bool) -> None:
        self.graph, self.target = graph, target
        self._arena, self.keeps_plans = arena, keeps_plans or bool(debug_folder())
        self.stored_weights: Callable[[], dict[Any, Array]] = dict
        """Gives the weights that a compiled model holds already packed, by their keys."""
        self.later_plans: Any = None
        """The plan cache's `LaterPlans`, if it holds this unit's variants."""

    @functools.cached_property
    def weights(self) -> Weights:
        from nxrt.compiler.weights import Packed, Weights

        weights = Weights(self._arena)
        weights.entries.update({key: Packed(x) for key, x in self.stored_weights().items()})
        return weights

    @property
    def has_packed(self) -> bool:
        """Whether `weights` has been used. A compiled model may run without it."""
        return "weights" in vars(self)

    def keep_constants(self) -> None:
        """Copies each initializer that is not packed yet, before ORT frees its own copy."""
        for initializer in self.graph.all_constants():
            self.weights.keep(initializer)


@dataclass(frozen=True)
class Planned:
    program: Program
    waves: Sequence[Wave] = ()
    dump: Dump | None = None


@dataclass(frozen=True)
class Part:
    """A partition that is planned, and not yet linked."""

    unit: Unit
    first: Planned | None
    """The variant that was compiled ahead. If None, the first run compiles one."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    """The names that ORT's graph has for the unit's outputs, as `inputs` are for its inputs."""
    executor: Sequence[str] = ()
    """The executor's symbols, if a compiled model has brought its code."""
    sampled: Sequence[Planned] | None = None
    """The further variants that sample inputs need. None if no sample has tried the partition."""

    @property
    def variants(self) -> list[Planned]:
        return [each for each in (self.first, *(self.sampled or ())) if each]
