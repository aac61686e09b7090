"""`nxrt.explain`: what a session would claim, and why it would leave the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from nxrt import graph
from nxrt.compiler.claim.declines import key_of
from nxrt.ep import sessions
from nxrt.options import Options, as_text, names_of
from nxrt.tools.feeds import check_dims
from nxrt.tools.models import (
    DryProvider,
    InputError,
    Model,
    model_files,
    model_name,
    opening,
    session_options,
)
from nxrt.tools.plans import Step, Value, plan_of
from nxrt.tools.reasons import advised, without_names
from nxrt.tools.report import picture
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Cell, Code, Facts, Folded, Heading, Table, Text
from nxrt.tools.report.folding import Placed
from nxrt.tools.report.wording import byte_size, clip, counted, fact, one_line, shorten, tally

if TYPE_CHECKING:
    import onnxruntime as ort

_ROWS_SHOWN = 20
_KERNELS_SHOWN = 12


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    domain: str


@dataclass(frozen=True)
class DeclinedNode(Node):
    reason: str


@dataclass(frozen=True, repr=False)
class Partition(Report):
    """Nodes that ORT replaces with one call to nxrt."""

    index: int
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Step] | None
    """None if they depend on the value of an input, so that a run plans them, and for a GPU."""
    workspace_bytes: int | str | None
    """For intermediate results: a number, or a formula over the free dimensions."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **{
                key: list(map(asdict, getattr(self, key))) for key in ("nodes", "inputs", "outputs")
            },
            "steps": self.steps
            and [{"name": x.name, "nodes": x.nodes, "op_types": x.op_types} for x in self.steps],
            "workspace_bytes": self.workspace_bytes,
        }

    @property
    def _title(self) -> str:
        return f"Partition {self.index}"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        values = [("input", x) for x in self.inputs] + [("output", x) for x in self.outputs]
        rows: list[list[Cell]] = [
            [Text(role, "faint"), x.name, clip(str(x), 160)] for role, x in values
        ]
        yield Table(("", "Value", "Type"), rows)
        if self.steps is None:
            yield Text("No steps to show: they depend on the value of an input, or run on a GPU.")
            return
        yield Text(f"Workspace: {_workspace_text(self.workspace_bytes)}", "faint")
        yield Table(
            (">Step", "Kernels", "Ops", "From node"),
            [
                [str(i), clip(x.name, 80), tally(x.op_types), _example(x.nodes)]
                for i, x in enumerate(self.steps)
            ],
        )
        if graphical:
            yield from _generated_code(self.steps)


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The nodes are those that ORT offers, after its basic optimisations."""

    model: str
    partitions: list[Partition]
    declined: list[DeclinedNode]
    failure: str | None
    """Why a real session would fail, such as a declined node that ORT cannot run either."""
    _placed: list[Placed] = field(repr=False)
    _unmatched: list[str] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "partitions": [partition.to_dict() for partition in self.partitions],
            "declined": list(map(asdict, self.declined)),
            "failure": self.failure,
        }

    @property
    def _title(self) -> str:
        return f"What nxrt claims of {self.model}"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        claimed = sum(len(partition.nodes) for partition in self.partitions)
        steps = sum(len(partition.steps or ()) for partition in self.partitions)
        yield Facts(
            [
                (f"{claimed:,} of {claimed + len(self.declined):,}", "nodes claimed"),
                fact(len(self.partitions), "partition"),
                fact(steps, "fused step"),
                (f"{len(self.declined):,}", "left to ORT"),
            ]
        )
        if self.failure:
            yield Text(f"A session would fail: {self.failure}", "bad")
        if self._unmatched:
            yield Text(
                f"The options name ops that no node has: {', '.join(self._unmatched)}", "bad"
            )
        if graphical and self._placed:
            yield from picture.draw(self._placed)
        if self.declined:
            yield Heading("Left to ORT, by reason")
            yield from _capped(_declines_table(self.declined), "reason", graphical)
        if self.partitions:
            yield Heading("Partitions")
            yield from _capped(_partitions_table(self.partitions), "partition", graphical)
        if graphical:
            details = [_folded(partition) for partition in self.partitions]
            yield from details if len(details) <= 4 else [Folded("Each one's steps", details)]


def explain(
    model: Model,
    sess_options: ort.SessionOptions | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    **options: Any,
) -> Explanation:
    """Takes the arguments of `nxrt.session`, and reports on that session. Compiles no kernel.

    With the sizes in `dims`, a workspace is a number instead of a formula.
    """
    providers: list[DryProvider] = []
    partitions: list[Partition] = []
    members: list[list[graph.Node]] = []

    def add_partition(fused: graph.Graph) -> None:
        nodes = [Node(node.name, node.op_type, node.domain) for node in fused.nodes]
        target = None if options.get("device") == "cuda" else providers[-1].device.target
        plan = plan_of(fused, target, dims or {})
        partitions.append(Partition(len(partitions), nodes, **vars(plan)))
        members.append(fused.nodes)

    def wrap(real: object) -> DryProvider:
        providers.append(DryProvider(real, add_partition))
        return providers[-1]

    failure = None
    try:
        with opening(model), sessions.intercepted(wrap):
            session = sessions.session(model, sess_options or session_options(threads=1), **options)
        check_dims(session, dims or {})
    except Exception as error:
        if isinstance(error, InputError) or not providers or not providers[-1].saw_main_graph:
            raise
        failure = one_line(str(error).partition("\nnxrt declined:")[0])
    left = providers[-1].declined if providers else []
    declined = [
        DeclinedNode(x.node.name, x.node.op_type, x.node.domain, reason)
        for x, reason in zip(left, advised(left), strict=True)
    ]
    placed = [Placed(node, index) for index, nodes in enumerate(members) for node in nodes]
    placed += [Placed(x.node, None, y.reason) for x, y in zip(left, declined, strict=True)]
    unmatched = _unmatched(options, [each.node for each in placed])
    placed = [each for each in placed if key_of(each.node) not in providers[-1].in_bodies]
    inputs = model_files(model)
    partitions = [partition._made_from(inputs) for partition in partitions]
    found = Explanation(model_name(model), partitions, declined, failure, placed, unmatched)
    return found._made_from(inputs)


def _unmatched(options: dict[str, Any], nodes: Sequence[graph.Node]) -> list[str]:
    filters: dict[str, str] = {
        key: as_text(options[key]) for key in ("include_ops", "exclude_ops") if key in options
    }
    parsed = Options.parse(filters)
    named = {*(parsed.include_ops or ()), *(parsed.exclude_ops or ())}
    return sorted(named.difference(*map(names_of, nodes)))


def _example(names: Sequence[str]) -> Text:
    return Text(shorten(next(iter(names), ""), 32), "faint")


def _ops_text(op_types: Sequence[str]) -> str:
    return op_types[0] if len(set(op_types)) == 1 else tally(op_types, limit=3, by_count=True)


def _declines_table(declined: Sequence[DeclinedNode]) -> Table:
    groups: dict[str, list[DeclinedNode]] = defaultdict(list)
    for node in declined:
        groups[without_names(node.reason)].append(node)
    rows: list[list[Cell]] = [
        [
            f"{len(nodes):,}",
            _ops_text([node.op_type for node in nodes]),
            nodes[0].reason if len({node.reason for node in nodes}) == 1 else reason,
            _example([node.name for node in nodes]),
        ]
        for reason, nodes in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    return Table((">Nodes", "Ops", "Reason", "First node"), rows)


def _partitions_table(partitions: Sequence[Partition]) -> Table:
    rows: list[list[Cell]] = [
        [
            str(x.index),
            f"{len(x.nodes):,}",
            "?" if x.steps is None else f"{len(x.steps):,}",
            tally((node.op_type for node in x.nodes), limit=4, by_count=True),
            f"{len(x.inputs)} → {len(x.outputs)}",
            "depends on the sizes"
            if isinstance(x.workspace_bytes, str)
            else _workspace_text(x.workspace_bytes),
        ]
        for x in partitions
    ]
    return Table((">#", ">Nodes", ">Steps", "Commonest ops", ">In → out", "Workspace"), rows)


def _capped(table: Table, noun: str, graphical: bool) -> Iterator[Block]:
    yield Table(table.columns, table.rows[:_ROWS_SHOWN])
    if rest := table.rows[_ROWS_SHOWN:]:
        more = counted(len(rest), f"more {noun}")
        yield Folded(more, [Table(table.columns, rest)]) if graphical else Text(more, "faint")


def _workspace_text(size: int | str | None) -> str:
    if isinstance(size, str):
        return f"{clip(size, 400)} bytes"
    return "" if size is None else byte_size(size)


def _folded(partition: Partition) -> Folded:
    summary = f"{partition._title}: inputs, outputs, steps and code"
    return Folded(summary, list(partition._blocks(graphical=True)))


def _generated_code(steps: Sequence[Step]) -> Iterator[Block]:
    """The source of the generated kernels. Showing hand-written ones would import Numba."""
    users: dict[str, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        if source := "\n\n".join(kernel.source for kernel in step._kernels if kernel.source):
            users[source].append(number)
    for source, numbers in list(users.items())[:_KERNELS_SHOWN]:
        which = f"step{'s' * (len(numbers) > 1)} {clip(', '.join(map(str, numbers)), 60)}"
        yield Folded(f"Generated Python of {which}", [Code(source)])
    if len(users) > _KERNELS_SHOWN:
        yield Text("For the other steps, read `partition.steps[i].source`.", "faint")
