"""Decides which nodes to claim, and groups them into partitions.

ORT runs a partition as one node, so it must be convex: no path may leave it and come back.

    lower every node; decline those that fail, differ from ORT, or are unprofitable
    repeat until nothing more is declined or cut:
        give each node a phase (`_phases`); each phase of claimed nodes is a partition
        lower each partition alone, knowing only the types on its border
"""

from __future__ import annotations

import dataclasses
import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from nxrt.compiler.claim.declines import Claims, Declined
from nxrt.compiler.claim.half_regions import half_regions
from nxrt.compiler.claim.profitability import unprofitable_nodes
from nxrt.compiler.lowering import Lowering
from nxrt.errors import Decline
from nxrt.graph import STRING_TENSOR, Graph, Node, ValueType
from nxrt.ops.declined import differs_from_ort
from nxrt.ops.declined_shapes import output_shapes
from nxrt.primitives.evaluate import DataDependent
from nxrt.primitives.strings import Strings
from nxrt.primitives.sub_byte import SubByteValue
from nxrt.primitives.tensor import Constant, Input, Tensor, walk
from nxrt.primitives.views import before_views
from nxrt.shape.dim import Dim, Expr, as_atom
from nxrt.shape.guards import NeedsValue

_MOST_DELAYS = 3


@dataclass
class _Findings:
    reasons: dict[Node, str] = field(default_factory=dict)
    cuts: set[tuple[str, Node]] = field(default_factory=set)
    """Edges (value, reader) that must cross a border, since the value decides a shape."""
    waiting: set[Node] = field(default_factory=set)
    """Nodes that lower only once a run supplies a value. All their edges are cut."""
    earliest: dict[Node, int] = field(default_factory=dict)
    """A lower bound on a node's phase, which keeps its float16 region in one partition."""

    def count(self) -> int:
        return len(self.reasons) + len(self.cuts) + len(self.waiting)


def _type_of(name: str, tensor: Tensor, size_names: dict[Expr, str]) -> ValueType:
    """The type to declare on a border. Equal symbolic sizes get the same `dim_param` name."""

    def declared(axis: int, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        atom = as_atom(size)
        return size_names.setdefault(size, (atom and atom.name) or f"{name}[{axis}]")

    shape = tuple(itertools.starmap(declared, enumerate(tensor.shape)))
    if isinstance(tensor, SubByteValue):
        return ValueType(None, shape, f"a tensor of {tensor.kind.name}", tensor.kind)
    if isinstance(tensor, Strings):
        return ValueType(None, shape, STRING_TENSOR)
    return ValueType(tensor.dtype, shape)


def _sources_among(tensor: Tensor, candidates: Collection[Tensor]) -> set[Tensor]:
    """A view of a view reads the source directly, so a candidate counts if its source is read."""
    path = walk([tensor], stop=candidates.__contains__)
    read = {tensor, *(source for step in path for source in step.inputs)}
    return read.intersection(candidates) or {x for x in candidates if before_views(x) in read}


def _lower_or_cut(lowering: Lowering, node: Node, findings: _Findings) -> list[str]:
    """Lower a node. If it needs the elements of a computed input, cut that edge and retry."""
    replaced: dict[str, Tensor] = {}
    while True:
        try:
            names = lowering.lower(node, replaced)
        except (DataDependent, NeedsValue) as error:
            computed = {
                name: value
                for name in node.reads
                if name not in replaced
                and not isinstance(value := lowering.values.get(name), Input | Constant | None)
            }
            # Symbolic sizes cannot express all arithmetic, but can read an input's elements.
            culprits: Collection[Tensor] = set(computed.values())
            if isinstance(error, DataDependent):
                culprits = _sources_among(error.tensor, culprits)
            if not culprits:
                raise
            cut = [name for name, value in computed.items() if value in culprits]
            replaced.update({name: lowering.new_input(name) for name in cut})
        else:
            findings.cuts.update((name, node) for name in replaced)
            return names


def _infer_shapes(node: Node, graph: Graph) -> None:
    for name, shape in output_shapes(node, graph.types).items():
        graph.types[name] = dataclasses.replace(graph.types[name], shape=shape)


def _survey(graph: Graph, nodes: Iterable[Node], findings: _Findings) -> dict[str, Tensor]:
    """Lower each node on trial, and record the outcome in `graph.types` and `findings`."""
    lowering = Lowering(graph)
    size_names: dict[Expr, str] = {}
    for node in nodes:
        if node.assigned_to:
            _infer_shapes(node, graph)
            continue
        try:
            lowered = _lower_or_cut(lowering, node, findings)
        except NeedsValue as error:
            findings.waiting.add(node)
            for name, rank in zip(node.outputs, error.ranks, strict=False):
                if name is not None and graph.types[name].shape is None:
                    graph.types[name] = ValueType(graph.types[name].dtype, (None,) * rank)
        except Decline as error:
            findings.reasons[node] = str(error)
            _infer_shapes(node, graph)
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            findings.reasons[node] = f"internal error in nxrt:\n{traceback.format_exc().rstrip()}"
        else:
            for name in lowered:
                graph.types[name] = _type_of(name, lowering.values[name], size_names)
    return lowering.values


def _phases(graph: Graph, findings: _Findings) -> dict[Node, int]:
    """Give each node the earliest phase that its inputs allow: even for nxrt, and odd for ORT.

        phase = max(phase of each producer, plus 1 over a cut edge), rounded up to the right parity

    Phases never decrease along a path, so each is convex and they form no cycle. ORT starts, at
    -1, so no two of nxrt's phases could be merged.
    """
    producers: dict[str, Node] = {}
    phases: dict[Node, int] = {}
    for node in graph.nodes:
        phase = findings.earliest.get(node, -1)
        for name in node.reads:
            if (producer := producers.get(name)) is not None:
                is_cut = (name, node) in findings.cuts or bool({producer, node} & findings.waiting)
                phase = max(phase, phases[producer] + is_cut)
        phases[node] = phase + (phase + (node in findings.reasons)) % 2
        producers.update((name, node) for name in node.outputs if name is not None)
    return phases


def _keep_whole(graph: Graph, regions: list[list[Node]], findings: _Findings) -> None:
    """Delay each float16 region until all of it is in one partition, or else leave it to ORT."""
    delays: Counter[Node] = Counter()
    while regions:
        phases = _phases(graph, findings)
        for region in regions:
            ours = [node for node in region if node not in findings.reasons]
            if ours and len({phases[node] for node in region}) > 1:
                break
        else:
            return
        delays[region[0]] += 1
        if len(ours) == len(region) and delays[region[0]] <= _MOST_DELAYS:
            findings.earliest |= dict.fromkeys(region, max(phases[node] for node in region))
            continue
        reason = (
            "a float16 value that ORT keeps in float32 would cross the border of its partition, "
            "and might overflow there: set claim=all to take it anyway"
        )
        findings.reasons |= dict.fromkeys(ours, reason)
        findings.earliest |= dict.fromkeys(ours, -1)


def _group(graph: Graph, findings: _Findings) -> list[list[Node]]:
    phases = _phases(graph, findings)
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node not in findings.reasons:
            groups[phases[node]].append(node)
    return [groups[key] for key in sorted(groups)]


def _escaping(graph: Graph, nodes: list[Node]) -> dict[Node, str]:
    """The nodes whose sub-byte results would have to leave this partition."""
    made = {x: node for node in nodes for x in node.outputs if x and graph.types[x].sub_byte}
    if not made:
        return {}
    others = set(graph.nodes).difference(nodes)
    outside = {*graph.outputs, *(name for node in others for name in node.reads)}
    return {
        node: f"{name!r} has fewer than 8 bits and would leave nxrt, which gives only whole bytes"
        for name, node in made.items()
        if name in outside
    }


def _difference(node: Node, graph: Graph) -> str | None:
    inner = ((x, body) for body in node.bodies.values() for x in body.nodes)
    return differs_from_ort(node, graph) or next(
        (f"in its body, {x.label}: {why}" for x, body in inner if (why := _difference(x, body))),
        None,
    )


def find_claims(
    graph: Graph, take_all: bool, refusal: Callable[[Node], str | None] = lambda node: None
) -> Claims:
    """`refusal` gives the reason to leave a node to ORT, whether or not it lowers."""
    graph = dataclasses.replace(graph, types=dict(graph.types))
    findings = _Findings(
        {node: f"it belongs to {node.assigned_to}" for node in graph.nodes if node.assigned_to}
    )
    values = _survey(graph, graph.nodes, findings)
    # After the survey, so that the shapes of their results are still known.
    for node in graph.nodes:
        why = refusal(node) or node.obstacle
        if not (why or take_all or node.user_lowering or node in findings.reasons):
            why = _difference(node, graph) or ""
        if why and not node.assigned_to:
            findings.reasons[node] = why
    if findings.reasons and not take_all:
        findings.reasons.update(unprofitable_nodes(graph, findings.reasons.keys(), values))
    regions = [] if take_all else half_regions(graph)
    while True:
        _keep_whole(graph, regions, findings)
        partitions, before = _group(graph, findings), findings.count()
        for nodes in partitions:
            findings.reasons.update(_escaping(graph, nodes))
            if len(nodes) < len(graph.nodes):
                names = (name for node in nodes for name in (*node.reads, *node.outputs))
                borders = {name: graph.types[name] for name in names if name}
                _survey(dataclasses.replace(graph, types=borders), nodes, findings)
        if findings.count() == before:
            break
    declined = [Declined(n, findings.reasons[n]) for n in graph.nodes if n in findings.reasons]
    return Claims(partitions, declined, graph.types, values)
