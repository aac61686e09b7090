"""`Step`: one wave of kernels, with its fused expressions, source, LLVM IR and assembly."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nxrt.compiler.launch import Wave, closures_in
from nxrt.compiler.listing import Listing
from nxrt.errors import NxrtError
from nxrt.geometry import AnyTarget
from nxrt.jit.devices import cache_for
from nxrt.program import Kernel
from nxrt.tools import work
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Code, Folded, Heading, Table, Text
from nxrt.tools.report.wording import counted

_NODES_SHOWN = 12


class CodeText(str):
    """Code, which a notebook shows as it is instead of in quotes."""

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Step(Report):
    """Kernels that run together, with no barrier between them."""

    name: str
    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    listing: str = field(repr=False)
    """What each kernel computes, as `NXRT_DEBUG` lists it after fusion."""
    _kernels: tuple[Kernel, ...] = field(repr=False)
    _target: AnyTarget = field(repr=False)

    @property
    def source(self) -> str:
        """The Python of its kernels, both generated and hand-written."""
        return CodeText("\n\n".join(source_of(x, self._target) for x in self._kernels))

    @property
    def llvm_ir(self) -> str:
        """The optimised IR. Asking for it, or for `assembly`, compiles the kernels."""
        return CodeText("\n".join(ir for ir, _ in self._compiled))

    @property
    def assembly(self) -> str:
        return CodeText("\n".join(assembly for _, assembly in self._compiled))

    @functools.cached_property
    def _compiled(self) -> list[tuple[str, str]]:
        return [cache_for(self._target).listings(kernel, self._target) for kernel in self._kernels]

    def to_dict(self) -> dict[str, Any]:
        keys = "name", "nodes", "op_types", "listing", "source", "llvm_ir", "assembly"
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        return super().__repr__()

    @property
    def _title(self) -> str:
        return f"Step {self.name}"

    def _summary(self, folded: bool = False) -> Iterator[Block]:
        """Its nodes and its fused expressions, which need no Numba."""
        rows = [[x, y] for x, y in zip(self.op_types, self.nodes, strict=True)]
        if rows:
            yield Table(("Op", "Node"), rows[:_NODES_SHOWN])
        if len(rows) > _NODES_SHOWN:
            yield Text(counted(len(rows) - _NODES_SHOWN, "more node"), "faint")
        if self.listing:
            yield _code("Fused expressions", self.listing) if folded else Code(self.listing)

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        yield from self._summary(folded=graphical)
        if not graphical:
            yield from (Heading("Python source"), Code(self.source))
            return
        yield _code("Python source", self.source, is_open=True)
        try:
            if self.llvm_ir.strip():  # A GPU's kernels show only their PTX.
                yield _code("LLVM IR", self.llvm_ir)
            yield _code(f"Assembly for {self._target.name}", self.assembly)
        except NxrtError as error:
            yield from (Text("It does not compile:", "bad"), Code(str(error)))


def step_of(wave: Wave, name: str, target: AnyTarget, listing: Listing) -> Step:
    """The steps of one partition share `listing`, so that a buffer has one name in all of them."""
    nodes, launches = work.source_nodes(wave), list(work.launches_in(wave))
    closures = (x for launch in launches for x in closures_in(launch.closure))
    fused: list[Any] = list({id(x.step): x.step for x in launches if x.step}.values())
    return Step(
        name,
        tuple(node.name or node.label for node in nodes),
        tuple(node.op_type for node in nodes),
        CodeText(listing.text(fused).rstrip()),
        tuple(dict.fromkeys(closure.kernel for closure in closures)),
        target,
    )


def source_of(kernel: Kernel, target: AnyTarget) -> str:
    if kernel.source:
        return kernel.source
    if kernel.foreign:
        return kernel.foreign.source()
    function = kernel.build(target)
    # A nested function comes with the one that specializes it.
    outermost = function.__qualname__.partition(".")[0]
    return inspect.getsource(function.__globals__[outermost])


def _code(title: str, text: str, is_open: bool = False) -> Folded:
    summary = f"{title}: {counted(len(text.splitlines()), 'line')}"
    return Folded(summary, [Code(text)], is_open=is_open)
