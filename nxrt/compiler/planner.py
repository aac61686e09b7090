"""Builds the programs of one partition. The compiler is imported only when one is needed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nxrt.compiler.arena import Arena
from nxrt.compiler.passes import watched_by
from nxrt.errors import NxrtError
from nxrt.graph import Graph, Node
from nxrt.program import Program
from nxrt.target import Target

if TYPE_CHECKING:
    from nxrt.compiler.debug import Dump
    from nxrt.compiler.launch import Wave
    from nxrt.compiler.lowering import Feed
    from nxrt.compiler.weights import Weights


@dataclass(frozen=True)
class Planned:
    program: Program
    waves: Sequence[Wave] = ()
    dump: Dump | None = None


def _debug_folder() -> str:
    return os.environ.get("NXRT_DEBUG", "")


@contextmanager
def dumping(graph: Graph) -> Iterator[Dump | None]:
    """If `NXRT_DEBUG` names a folder, the passes that run meanwhile are written there."""
    if not _debug_folder():
        yield None
        return
    from nxrt.compiler.debug import Dump

    with watched_by(dump := Dump(_debug_folder(), graph)):
        yield dump


class Planner:
    def __init__(self, graph: Graph, target: Target, arena: Arena, keeps_plans: bool) -> None:
        self.graph, self.target = graph, target
        self._arena, self.keeps_plans = arena, keeps_plans or bool(_debug_folder())
        self.restore: Callable[[Weights], None] | None = None
        """Fills `weights` with the packed arrays of a compiled model."""

    @functools.cached_property
    def weights(self) -> Weights:
        from nxrt.compiler.weights import Weights

        weights = Weights(self._arena)
        if self.restore:
            self.restore(weights)
        return weights

    def plan(self, feeds: Sequence[Feed] | None) -> Planned:
        from nxrt.compiler.pipeline import compile_for_cpu

        try:
            with dumping(self.graph) as dump:
                program, waves = compile_for_cpu(self.graph, feeds, self.weights, self.target)
        except OverflowError:
            raise self.overflow(feeds) from None
        return Planned(program, waves if self.keeps_plans else (), dump)

    def overflow(self, feeds: Sequence[Feed] | None) -> NxrtError:
        from nxrt.compiler.assemble.oversize import first_to_overflow
        from nxrt.compiler.lowering import lower_graph

        node = first_to_overflow(lower_graph(self.graph, feeds).outputs)
        return self.error("a tensor's size overflows 64 bits", node)

    def no_workspace(self, feeds: Sequence[Feed], depth: int, size: int) -> NxrtError:
        from nxrt.compiler.assemble.oversize import largest_user
        from nxrt.compiler.lowering import lower_graph
        from nxrt.compiler.pipeline import plan_for_cpu

        waves = plan_for_cpu(lower_graph(self.graph, feeds).outputs, self.weights, self.target)
        node = largest_user(waves, depth, size)
        return self.error(f"cannot allocate {size:,} bytes of workspace", node)

    def error(self, message: str, node: Node | None = None) -> NxrtError:
        where = node.label if node else f"the partition that ends with {self.graph.nodes[-1].label}"
        return NxrtError(f"{where}: {message}")

    def plan_ahead(self) -> Planned | None:
        """Compiles for symbolic sizes, before any run. None if it needs a run's actual inputs."""
        from nxrt.shape.guards import NeedsValue

        try:
            return self.plan(None)
        except NeedsValue:
            return None

    def keep_constants(self) -> None:
        """Copies each initializer that is not packed yet, before ORT frees its own copy."""
        for initializer in self.graph.all_constants():
            self.weights.keep(initializer)


@dataclass(frozen=True)
class Part:
    """A partition that is planned, and not yet linked."""

    planner: Planner
    first: Planned | None
    """The variant that was compiled ahead. If None, the first run compiles one."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    """The names that ORT's graph has for the planner's outputs, as `inputs` are for its inputs."""
    executor: Sequence[str] = ()
    """The executor's symbols, if a compiled model has brought its code."""
