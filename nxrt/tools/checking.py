"""`nxrt.check`: compares nxrt with ORT's CPU provider, and finds the node at fault."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nxrt import custom_ops
from nxrt.compiler.claim.declines import NodeKey, key_of
from nxrt.custom_ops import needs_nxrt
from nxrt.ep import sessions
from nxrt.ep.profiling import TracingProvider
from nxrt.extend.python import PythonOp
from nxrt.graph import Graph, Node
from nxrt.options import DEVICE_OPTIONS
from nxrt.tools import feeds as feeding
from nxrt.tools import one_node, sweeps
from nxrt.tools.bench.accuracy import comparable, leaves, strict_error, tolerance_of
from nxrt.tools.models import InputError, Model, model_files, model_name, opening, session_options
from nxrt.tools.references import NewOp, Oracles
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Cell, Table, Text
from nxrt.tools.report.wording import one_line, type_text

_SMALL_SHAPE = (17, 33)
_ORACLES = {"reference": "its reference", "python": "its own Python", None: "nothing"}


@dataclass(frozen=True)
class Output:
    """`error` is the relative L2 error. It is infinite if types, shapes or NaNs disagree."""

    name: str
    type: str
    error: float
    tolerance: float
    elements: int = 0
    """How many were compared. NaNs do not count, nor does an output that ORT alone computed."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Culprit:
    """The first node that spoils the outputs when nxrt runs it and all those before it."""

    name: str
    op_type: str
    error_before: float
    error: float


@dataclass(frozen=True, repr=False)
class Check(Report):
    """True if every output matches, and that shows something about each kernel of the user's."""

    model: str
    inputs: str
    claimed: int
    outputs: list[Output]
    failure: str | None
    """nxrt's error, if it gave no outputs."""
    first_mismatch: Culprit | None
    """None if all match, or if ORT differs from itself."""
    new_ops: list[NewOp] = field(default_factory=list)
    """The nodes that only nxrt can run, each compared with an oracle of its own."""

    @property
    def ok(self) -> bool:
        agree = all(x.ok for x in self.outputs) and all(x.ok for x in self.new_ops)
        return agree and not self.failure and any(x.elements for x in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    @property
    def _title(self) -> str:
        return f"Check of {self.model}" + " against ORT" * (not self.new_ops)

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        yield Text(self._verdict(), "good" if self.ok else "bad")
        if self.failure and not any(x.failure for x in self.new_ops):
            yield Text(f"nxrt failed: {self.failure}", "bad")
        figures = ">Elements", ">Relative L2 error", ">Tolerance", ""
        if self.outputs:
            rows = [[x.name, x.type, *_figures(x, not x.ok)] for x in self.outputs]
            yield Table(("Output", "Type", *figures), rows)
        if self.new_ops:
            rows = [
                [x.op_type, x.name, _ORACLES[x.oracle], x.inputs or "", *_figures(x, x.differs)]
                for x in self.new_ops
            ]
            yield Table(("New op", "Node", "Compared with", "On", *figures), rows)
        if alone := sorted({x.op_type for x in self.new_ops if x.oracle == "python"}):
            yield Text(
                f"{', '.join(alone)}: a function's own Python shows faults of compiling, but not "
                "of its algorithm. For those, give it a reference=.",
                "faint",
            )
        yield Text(f"Nodes on nxrt: {self.claimed:,}. Inputs: {self.inputs}.", "faint")

    def _verdict(self) -> str:
        if self.ok:
            return "The outputs match."
        for op in self.new_ops:
            if op.failure:
                return f"The {op.op_type} node {op.name!r} fails its check: {op.failure}."
            if op.differs:
                oracle = _ORACLES[op.oracle]
                return f"The {op.op_type} node {op.name!r} differs from {oracle} by {op.error:.1e}."
        if (node := self.first_mismatch) is not None:
            return (
                f"The first node that differs is the {node.op_type} {node.name!r}: with it on "
                f"nxrt, the error goes from {node.error_before:.1e} to {node.error:.1e}. "
                f"exclude_ops={node.op_type} leaves it to ORT."
            )
        if not self.claimed:
            return "nxrt claimed no node, so nothing was checked. `explain` gives the reasons."
        if self.failure or not all(x.ok for x in self.outputs):
            return "The outputs differ even with every node on ORT: the model may be random."
        if op := next((x for x in self.new_ops if x.is_unchecked), None):  # type: ignore[assignment]
            remedy = "its results are empty or NaN: give other inputs"
            if not op.inputs:
                remedy = "it never ran: give inputs that reach it"
            if op.oracle is None:
                remedy = (
                    f"ORT cannot run it: pass references={{{op.op_type!r}: ...}} to load_plugin"
                )
            return f"The {op.op_type} node {op.name!r} was not checked, since {remedy}."
        return (
            "Nothing was compared: each output is empty, NaN, or owes nothing to a node that nxrt "
            "ran. Give other inputs."
        )


def _figures(found: Output | NewOp, differs: bool) -> list[Cell]:
    if not (found.elements or differs):
        return ["0", "", "", Text("not compared", "faint")]
    verdict = "differs" if differs else "ok"
    return [f"{found.elements:,}", f"{found.error:.1e}", f"{found.tolerance:g}", verdict]


@dataclass
class _Trial:
    """One session on nxrt, and one run of it."""

    claimed: list[Node] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    """The main graph's values that depend on a claimed node."""
    claims_main_graph: bool = False
    outputs: list[Output] = field(default_factory=list)
    failure: str | None = None

    @property
    def differs(self) -> bool:
        return self.failure is not None or not all(x.ok for x in self.outputs)

    @property
    def error(self) -> float:
        return max((x.error for x in self.outputs), default=math.inf)


class _Restricted:
    """Lets the provider claim only the `allowed` nodes, and notes in `trial` what it takes."""

    def __init__(self, real: Any, allowed: set[NodeKey] | None, trial: _Trial) -> None:
        self._real, self._trial = real, trial
        if allowed is not None:
            real.refusal = lambda node: (
                None if key_of(node) in allowed or needs_nxrt(node) else "it is not on trial"
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def claim(self, graph: Graph) -> Any:
        groups, trial = self._real.claim(graph), self._trial
        trial.claimed += [graph.nodes[i] for i in sorted(i for group in groups for i in group)]
        if not graph.is_subgraph:
            trial.claims_main_graph |= bool(groups)
            ours = set(map(key_of, trial.claimed))
            for node in graph.nodes:
                bodies = (each for body in node.bodies.values() for each in body.all_graphs())
                inner = (x for body in bodies for x in body.nodes)
                # By now ORT has put a fused node in place of each partition of a body.
                has_ours = any(
                    x.assigned_to in sessions.get_ep_names() or key_of(x) in ours for x in inner
                )
                if key_of(node) in ours or has_ours or not trial.reached.isdisjoint(node.reads):
                    trial.reached.update(filter(None, node.outputs))
        return groups


def check(
    model: Model | PythonOp,
    feeds: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    tolerance: float | None = None,
    shapes: Sequence[Any] | None = None,
    dtypes: Any = "float32",
    attributes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Check:
    """Runs a model on nxrt and on ORT's CPU provider, and compares the outputs.

    `tolerance` bounds each output's relative L2 error. By default it follows the dtype, and
    integers must be equal. On a mismatch, nxrt is given ever fewer nodes until one is to blame.
    An op that ORT lacks is compared with its `reference`, or else with its own Python function.

    In place of a model it takes a decorated function, with `feeds` by the names of its
    parameters, or with `shapes`, `dtypes` and `attributes` as in `nxrt.bench`.
    """
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"the tolerance must be 0 or more, not {tolerance}")
    if not isinstance(model, PythonOp):
        if shapes is not None or attributes is not None or dtypes != "float32":
            raise InputError("shapes, dtypes and attributes apply to a decorated function")
        return _check_model(model, feeds, dims, tolerance, options)
    if dims is not None or not (feeds is None or shapes is None):
        raise InputError("a decorated function takes either feeds or shapes, and no dims")
    name, given, checks = model._schema.name, attributes or {}, {}
    with custom_ops.in_force(model):
        if feeds is None:
            shapes = [_SMALL_SHAPE] if shapes is None else shapes
            cases = list(sweeps.op_cases(name, shapes, dtypes, given, one_node.OPSET))
        else:
            cases = [sweeps.fed_op_case(model, feeds, given, one_node.OPSET)]
        for case in cases:
            found = _check_model(
                case.model, case.feeds, None, tolerance, {"claim": "all", **options}
            )
            if not found:
                return replace(found, model=name)
            checks[case.label] = found
    outputs = [x for each in checks.values() for x in each.outputs]
    new_ops = [x for each in checks.values() for x in each.new_ops]
    return replace(found, model=name, inputs=", ".join(checks), outputs=outputs, new_ops=new_ops)


def _check_model(
    model: Model,
    feeds: Mapping[str, Any] | None,
    dims: Mapping[str, int] | None,
    tolerance: float | None,
    options: Mapping[str, Any],
) -> Check:
    oracles = Oracles(tolerance, {key: options[key] for key in DEVICE_OPTIONS if key in options})
    inputs, expected = _on_ort(model, feeds, dims, oracles)
    new_ops = list(oracles.found.values())

    def report(claimed: int, outputs: list[Output], failure: str | None, culprit: Any) -> Check:
        found = Check(model_name(model), str(inputs), claimed, outputs, failure, culprit, new_ops)
        return found._made_from(model_files(model))

    if broken := next((x for x in new_ops if x.failure), None):
        return report(
            len(new_ops), [], broken.failure, Culprit(broken.name, broken.op_type, 0.0, math.inf)
        )

    def trial(allowed: set[NodeKey] | None, options: Mapping[str, Any]) -> _Trial:
        found = _Trial()
        try:
            with sessions.intercepted(lambda real: _Restricted(real, allowed, found)):
                session = sessions.session(model, session_options(), **options)
            results = session.run(list(expected), inputs.values) if expected else []
        except Exception as error:
            if not found.claimed:
                raise
            return replace(found, failure=one_line(str(error)))
        for (name, wanted), x in zip(expected.items(), results, strict=True):
            output = _compare(name, x, wanted, tolerance)
            found.outputs.append(output if name in found.reached else replace(output, elements=0))
        return found

    whole, culprit = trial(None, options), None
    if wrong := next((x for x in new_ops if x.differs), None):
        culprit = Culprit(wrong.name, wrong.op_type, 0.0, wrong.error)
    elif whole.differs and whole.claimed:
        partial = {**options, "claim": "all", "strict": False}
        culprit = _bisect(whole, lambda nodes: trial(set(map(key_of, nodes)), partial))
    elif whole.claimed and not (whole.claims_main_graph or _runs_on_nxrt(model, inputs, options)):
        whole.outputs = [replace(x, elements=0) for x in whole.outputs]
    return report(len(whole.claimed), whole.outputs, whole.failure, culprit)


def _on_ort(
    model: Model, feeds: Mapping[str, Any] | None, dims: Mapping[str, int] | None, oracles: Oracles
) -> tuple[feeding.Inputs, dict[str, Any]]:
    """The inputs, and the expected outputs. There are none if one of the `oracles` has failed."""
    try:
        with opening(model), sessions.intercepted(oracles.install):
            session = sessions.reference_session(sessions.path_or_bytes(model), session_options())
    except Exception as error:
        if "EPContext" not in str(error):
            raise
        raise InputError("ORT alone cannot run a compiled model: check its source") from None
    inputs = feeding.complete(session, feeds, dims)
    names = [output.name for output in session.get_outputs()]
    session.disable_fallback()
    try:
        return inputs, dict(zip(names, inputs.run(session), strict=True)) if names else {}
    except Exception:
        if oracles.interrupt:
            raise oracles.interrupt from None
        if not any(x.failure for x in oracles.found.values()):
            raise
    return inputs, {}


def _runs_on_nxrt(model: Model, inputs: feeding.Inputs, options: Mapping[str, Any]) -> bool:
    """Whether a run enters any partition. One in a branch or a loop may be skipped."""
    visits: list[object] = []
    with sessions.intercepted(lambda real: TracingProvider(real, visits.append)):
        session = sessions.session(model, session_options(), **options)
    inputs.run(session)
    return bool(visits)


def _bisect(whole: _Trial, trial: Callable[[Sequence[Node]], _Trial]) -> Culprit | None:
    """Bisects for the least `n` at which the outputs differ if nxrt runs the first `n` nodes.

    Comparing intermediate values would undo fusion, which may be the very fault.
    """
    nodes = whole.claimed
    first = functools.cache(lambda count: whole if count == len(nodes) else trial(nodes[:count]))
    if first(0).differs:
        return None
    count = bisect.bisect_left(range(len(nodes)), True, lo=1, key=lambda n: first(n).differs)
    node = nodes[count - 1]
    name = node.name or next(filter(None, node.outputs), "")
    return Culprit(name, node.op_type, first(count - 1).error, first(count).error)


def _compare(name: str, actual: Any, expected: Any, tolerance: float | None) -> Output:
    if tolerance is None:
        tolerance = max((tolerance_of(x.dtype.name) for x in leaves(expected)), default=0.0)
    error = strict_error(actual, expected)
    return Output(name, type_text(expected), error, tolerance, comparable(expected))
