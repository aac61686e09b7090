"""The lines of one generated CPU kernel, and the names of its variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from nxrt.compiler.fusion.indexing import Loop
from nxrt.compiler.fusion.nest import Block
from nxrt.compiler.fusion.scalars import Scalar
from nxrt.compiler.launch import Closure, bind
from nxrt.compiler.spelling import Spelling
from nxrt.program import Parameter


class Text(Spelling):
    def __init__(self) -> None:
        super().__init__(errors=[])
        self._lines: list[str] = []
        self._depth = 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def closure(self, name: str, direct: Mapping[str, Parameter]) -> Closure:
        """The lines so far as a function, whose caller passes the `direct` parameters."""
        header = f"def {name}({', '.join([*direct, *self.parameters])}):"
        source = "\n".join([header, *self._lines, ""])
        return bind(name, [*self.parameters.values()], direct=(*direct.values(),), source=source)

    def counter(self, loop: Loop) -> str:
        return self.name("i", loop)

    def size(self, loop: Loop) -> str:
        return self.parameter("size", loop, loop.size)

    def span(self, block: Block) -> str:
        """The active lanes of the vectorised loop around `block`."""
        return self.name("span", block.vector_block)

    def value(self, node: Scalar, block: Block) -> str:
        return self.name("v", (node, block.home_of(node)))
