"""The extension point: ops that are defined outside nxrt, in Python or by a plugin."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nxrt.dtypes import DType
from nxrt.graph import Graph, Node, UserLowering

ORT_DOMAINS = frozenset({"", "ai.onnx.ml", "com.microsoft"})
"""ORT has its own schemas for these, so a definition there replaces a built-in op."""


@dataclass(frozen=True)
class Schema:
    """What ORT must know of an op to load a model that uses it."""

    domain: str
    op_type: str
    input_count: int
    output_types: tuple[DType | None, ...]
    """None stands for the type of the first input."""

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.op_type}".lstrip(".")

    def types_for(self, first: DType) -> list[DType]:
        return [dtype or first for dtype in self.output_types]


class Extension(ABC):
    _schema: Schema
    _reference: Callable[..., Any] | None = None
    """A NumPy function that gives the op's outputs, for `nxrt.check`."""

    @abstractmethod
    def _for_session(self, shared: dict[Hashable, Any]) -> UserLowering:
        """Freezes the definition for one session. `shared` is a cache for that session's ops."""

    def _digest(self) -> str:
        """A hash of the definition, equal in every process. Empty if its code is never stored."""
        return ""

    def _register(self) -> None:
        _defined[self._schema.domain, self._schema.op_type] = self

    def unregister(self) -> None:
        """New sessions no longer see this definition. Those that exist keep it."""
        key = self._schema.domain, self._schema.op_type
        if _defined.get(key) is self:
            del _defined[key]


_defined: dict[tuple[str, str], Extension] = {}


def defined() -> dict[tuple[str, str], Extension]:
    return dict(_defined)


@contextmanager
def in_force(*ops: Extension) -> Iterator[None]:
    """Meanwhile these define their ops, even if they have been replaced or unregistered."""
    before = {
        key: _defined.get(key) for key in ((x._schema.domain, x._schema.op_type) for x in ops)
    }
    try:
        for op in ops:
            op._register()
        yield
    finally:
        for key, previous in before.items():
            _defined.pop(key, None)
            if previous is not None:
                previous._register()


def new_schemas() -> list[Schema]:
    return [each._schema for key, each in defined().items() if key[0] not in ORT_DOMAINS]


def needs_nxrt(node: Node) -> bool:
    """Whether ORT has no kernel that could run the node instead."""
    return node.user_lowering is not None and node.domain not in ORT_DOMAINS


class Snapshot:
    """The definitions as one session sees them, whatever is defined or changed later."""

    def __init__(self, replaces: bool) -> None:
        self._unused = {k: x for k, x in defined().items() if replaces or k[0] not in ORT_DOMAINS}
        self._used: dict[tuple[str, str], UserLowering] = {}
        self._shared: dict[Hashable, Any] = {}

    def attach(self, graph: Graph) -> Graph:
        for node in (node for each in graph.all_graphs() for node in each.nodes):
            key = node.domain, node.op_type
            if key in self._unused:
                self._used[key] = self._unused.pop(key)._for_session(self._shared)
            node.user_lowering = self._used.get(key)
        return graph
