"""`nxrt.explain`: what a session would claim, and why it would leave the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from nxrt import graph
from nxrt.abi.backend import is_context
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
from nxrt.tools.plans import Value, derived_dims, plan_of
from nxrt.tools.reasons import advised, without_names
from nxrt.tools.report import picture
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import (
    Block,
    Cell,
    Code,
    Facts,
    Folded,
    Heading,
    Link,
    Table,
    Text,
    Verbatim,
    new_anchor,
)
from nxrt.tools.report.folding import Placed
from nxrt.tools.report.wording import byte_size, clip, counted, fact, node_text, one_line, tally
from nxrt.tools.steps import Step

if TYPE_CHECKING:
    import onnxruntime as ort

_ROWS_SHOWN = 20
_STEPS_SHOWN = 40
_ALIKE_SHOWN = 5


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    domain: str


@dataclass(frozen=True)
class DeclinedNode(Node):
    reason: str
    cause: str | None = None
    """The name of the declined node that this one follows from, or None for a root cause."""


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
    flops: int | None = None
    """The floating-point operations of one run, if the sizes are known."""
    padding: str | None = None
    """If it has masked attention: whether the masked tokens are skipped, or why they are not."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **{
                key: list(map(asdict, getattr(self, key))) for key in ("nodes", "inputs", "outputs")
            },
            "steps": self.steps
            and [{"name": x.name, "nodes": x.nodes, "op_types": x.op_types} for x in self.steps],
            "workspace_bytes": self.workspace_bytes,
            "flops": self.flops,
            "padding": self.padding,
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
        anchors = [new_anchor() for _ in self.steps[:_STEPS_SHOWN]]
        names: list[Cell] = [clip(x.name, 80) for x in self.steps]
        names[:_STEPS_SHOWN] = map(Link, map(str, names), anchors)
        rows = [
            [str(i), name, tally(x.op_types), _example(x.nodes)]
            for i, (x, name) in enumerate(zip(self.steps, names, strict=True))
        ]
        yield Table((">Step", "Kernels", "Ops", "From node"), rows)
        if graphical:
            for number, (step, anchor) in enumerate(zip(self.steps, anchors, strict=False)):
                generated = [Code(kernel.source) for kernel in step._kernels if kernel.source]
                summary = f"Step {number}: {clip(step.name, 80)}"
                yield Folded(summary, [*step._summary(), *generated], anchor)
            hint = f"partitions[{self.index}].steps[i] shows any step with its IR and assembly."
            yield Text(hint, "faint")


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
    _roots: list[int] = field(repr=False)
    """For each declined node, the position of its root cause. Names need not be unique."""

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
            yield Heading("Left to ORT, by root cause")
            causes = [list(_cause(*x, graphical)) for x in _by_cause(self.declined, self._roots)]
            yield from (block for cause in causes[:_ROWS_SHOWN] for block in cause)
            if rest := [block for cause in causes[_ROWS_SHOWN:] for block in cause]:
                more = counted(len(causes) - _ROWS_SHOWN, "more cause")
                yield Folded(more, rest) if graphical else Text(more, "faint")
        if self.partitions:
            yield Heading("Partitions")
            yield from _capped(_partitions_table(self.partitions), "partition", graphical)
            notes = (x.padding for x in self.partitions if x.padding)
            yield from map(Text, list(dict.fromkeys(notes))[:_ALIKE_SHOWN])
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

    With the sizes in `dims`, shapes, step names and workspaces have numbers instead of formulas.
    """
    providers: list[DryProvider] = []
    partitions: list[Partition] = []
    members: list[list[graph.Node]] = []
    sizes = {name: size for name, size in (dims or {}).items() if isinstance(size, Integral)}

    def derive_sizes(whole: graph.Graph) -> None:
        if sizes and not any(is_context(node, sessions.get_ep_name()) for node in whole.nodes):
            sizes.update(derived_dims(whole, sizes))

    def add_partition(fused: graph.Graph) -> None:
        nodes = [Node(node.name, node.op_type, node.domain) for node in fused.nodes]
        target = None if options.get("device") == "cuda" else providers[-1].device.target
        plan = plan_of(fused, target, sizes)
        partitions.append(Partition(len(partitions), nodes, **vars(plan)))
        members.append(fused.nodes)

    def wrap(real: object) -> DryProvider:
        providers.append(DryProvider(real, add_partition, derive_sizes))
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
    reasons, positions = advised(left), {each.node: i for i, each in enumerate(left)}
    declined = [
        DeclinedNode(
            x.node.name,
            x.node.op_type,
            x.node.domain,
            y.text,
            (y.cause.name or y.cause.label) if y.cause else None,
        )
        for x, y in zip(left, reasons, strict=True)
    ]
    roots = [positions[y.cause or x.node] for x, y in zip(left, reasons, strict=True)]
    placed = [Placed(node, index) for index, nodes in enumerate(members) for node in nodes]
    placed += [Placed(x.node, None, y.reason) for x, y in zip(left, declined, strict=True)]
    unmatched = _unmatched(options, [each.node for each in placed])
    placed = [each for each in placed if key_of(each.node) not in providers[-1].in_bodies]
    inputs = model_files(model)
    for step in (step for partition in partitions for step in partition.steps or ()):
        step._made_from(inputs)
    partitions = [partition._made_from(inputs) for partition in partitions]
    found = Explanation(model_name(model), partitions, declined, failure, placed, unmatched, roots)
    return found._made_from(inputs)


def _unmatched(options: dict[str, Any], nodes: Sequence[graph.Node]) -> list[str]:
    filters: dict[str, str] = {
        key: as_text(options[key]) for key in ("include_ops", "exclude_ops") if key in options
    }
    parsed = Options.parse(filters)
    named = {*(parsed.include_ops or ()), *(parsed.exclude_ops or ())}
    return sorted(named.difference(*map(names_of, nodes)))


def _example(names: Sequence[str]) -> Text:
    return Text(node_text(next(iter(names), ""), 32), "faint")


def _ops_text(op_types: Sequence[str]) -> str:
    return op_types[0] if len(set(op_types)) == 1 else tally(op_types, limit=3, by_count=True)


Nodes = list[DeclinedNode]


def _by_cause(declined: Nodes, roots: Sequence[int]) -> list[tuple[Nodes, Nodes]]:
    """Root causes that differ only in names, each group with the nodes that follow from it."""
    groups: dict[str, tuple[Nodes, Nodes]] = defaultdict(lambda: ([], []))
    for position, (node, root) in enumerate(zip(declined, roots, strict=True)):
        groups[without_names(declined[root].reason)][root != position].append(node)
    return sorted(groups.values(), key=lambda group: -sum(map(len, group)))


def _cause(roots: Nodes, followers: Nodes, graphical: bool) -> Iterator[Block]:
    ops = _ops_text([node.op_type for node in roots])
    named = (" from " if roots[1:] else " ") + repr(roots[0].name) if roots[0].name else ""
    if len({node.op_type for node in roots}) == 1:
        head = f"{counted(len(roots), f'{ops} node')}{named}"
    else:
        head = f"{counted(len(roots), 'node')} ({ops}){named}"
    if followers:
        ops = _ops_text([node.op_type for node in followers])
        head += f", and {len(followers):,} more as a result ({ops})"
    yield Text(head, "strong")
    # A follower's advice can be a second remedy, such as to declare the root's output.
    remedies = (x.reason for x in followers if not x.reason.startswith(("'", '"')))
    own = list(dict.fromkeys(x.reason for x in roots))
    others = [f"as a result, {x}" for x in dict.fromkeys(remedies) if x not in own]
    yield from map(Verbatim, own[:_ALIKE_SHOWN] + others[:_ALIKE_SHOWN])
    if rest := own[_ALIKE_SHOWN:] + others[_ALIKE_SHOWN:]:
        more = f"{len(rest):,} more like these"
        yield Folded(more, list(map(Verbatim, rest))) if graphical else Verbatim(f"({more})")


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
