"""What this layer needs from the code that claims and compiles graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from nxrt.graph import Graph


class Compiled(Protocol):
    """One fused node, ready to run. It is kept alive as long as its session."""

    @property
    def compute(self) -> int:
        """The address of a native `OrtStatus* (this, state, kernel_context)`."""

    @property
    def state(self) -> int:
        """What `compute` gets as its state. Never 0."""


class Provider(Protocol):
    """Serves one session."""

    def claim(self, graph: Graph) -> Sequence[Sequence[int]]:
        """Convex groups of positions in `graph.nodes`, each to become one fused node."""

    def compile(self, graphs: Sequence[Graph]) -> Sequence[Compiled]:
        """Each graph lists its inputs and outputs in the order of the kernel context."""


@dataclass(frozen=True)
class Backend:
    """An execution provider as ORT lists it."""

    name: str
    vendor: str
    version: str
    create_provider: Callable[[Mapping[str, str], Callable[[str], None]], Provider]
    """Takes the session's config entries and a function that logs a line at INFO level."""
