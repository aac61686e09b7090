"""`nxrt.check`: compares nxrt with ORT's CPU provider, and finds the node at fault."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nxrt.compiler.claim.declines import NodeKey, key_of
from nxrt.custom_ops import needs_nxrt
from nxrt.ep import sessions
from nxrt.graph import Graph, Node
from nxrt.tools import feeds as feeding
from nxrt.tools.bench.accuracy import leaves, relative_error
from nxrt.tools.models import InputError, Model, model_files, model_name, opening, session_options
from nxrt.tools.report.base import Report
from nxrt.tools.report.document import Block, Table, Text
from nxrt.tools.report.wording import one_line, type_text

_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2}


@dataclass(frozen=True)
class Output:
    """`error` is the relative L2 error. It is infinite if types, shapes or NaNs disagree."""

    name: str
    type: str
    error: float
    tolerance: float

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
    """True if nxrt ran some nodes and every output matches."""

    model: str
    inputs: str
    claimed: int
    outputs: list[Output]
    failure: str | None
    """nxrt's error, if it gave no outputs."""
    first_mismatch: Culprit | None
    """None if all match, or if ORT differs from itself."""

    @property
    def ok(self) -> bool:
        return bool(self.claimed) and not self.failure and all(x.ok for x in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    @property
    def _title(self) -> str:
        return f"Check of {self.model} against ORT"

    def _blocks(self, graphical: bool) -> Iterator[Block]:
        yield Text(self._verdict(), "good" if self.ok else "bad")
        if self.failure:
            yield Text(f"nxrt failed: {self.failure}", "bad")
        else:
            rows = [
                [x.name, x.type, f"{x.error:.1e}", f"{x.tolerance:g}", "ok" if x.ok else "differs"]
                for x in self.outputs
            ]
            yield Table(("Output", "Type", ">Relative L2 error", ">Tolerance", ""), rows)
        yield Text(f"Nodes on nxrt: {self.claimed:,}. Inputs: {self.inputs}.", "faint")

    def _verdict(self) -> str:
        if self.ok:
            return "The outputs match."
        if (node := self.first_mismatch) is not None:
            return (
                f"The first node that differs is the {node.op_type} {node.name!r}: with it on "
                f"nxrt, the error goes from {node.error_before:.1e} to {node.error:.1e}. "
                f"exclude_ops={node.op_type} leaves it to ORT."
            )
        if self.claimed:
            return "The outputs differ even with every node on ORT: the model may be random."
        return "nxrt claimed no node, so nothing was checked. `explain` gives the reasons."


class _Restricted:
    """Lets the provider claim only the `allowed` nodes, and lists those that it takes."""

    def __init__(self, real: Any, allowed: set[NodeKey] | None, taken: list[Node]) -> None:
        self._real, self._taken = real, taken
        if allowed is not None:
            real.refusal = lambda node: (
                None if key_of(node) in allowed or needs_nxrt(node) else "it is not on trial"
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def claim(self, graph: Graph) -> Any:
        groups = self._real.claim(graph)
        self._taken += [graph.nodes[i] for i in sorted(i for group in groups for i in group)]
        return groups


@dataclass(frozen=True)
class _Trial:
    claimed: list[Node]
    outputs: list[Output]
    failure: str | None = None

    @property
    def differs(self) -> bool:
        return self.failure is not None or not all(x.ok for x in self.outputs)

    @property
    def error(self) -> float:
        return max((x.error for x in self.outputs), default=math.inf)


def check(
    model: Model,
    feeds: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Check:
    """Runs a model on nxrt and on ORT's CPU provider, and compares the outputs.

    `tolerance` bounds each output's relative L2 error. By default it follows the dtype, and
    integers must be equal. On a mismatch, nxrt is given ever fewer nodes until one is to blame.
    """
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"the tolerance must be 0 or more, not {tolerance}")
    inputs, expected = _on_ort(model, feeds, dims)

    def trial(allowed: set[NodeKey] | None, options: Mapping[str, Any]) -> _Trial:
        taken: list[Node] = []
        try:
            with sessions.intercepted(lambda real: _Restricted(real, allowed, taken)):
                session = sessions.session(model, session_options(), **options)
            results = session.run(list(expected), inputs.values)
        except Exception as error:
            if not taken:
                raise
            return _Trial(taken, [], one_line(str(error)))
        pairs = zip(expected.items(), results, strict=True)
        return _Trial(taken, [_compare(name, x, wanted, tolerance) for (name, wanted), x in pairs])

    whole, culprit = trial(None, options), None
    if whole.differs and whole.claimed:
        partial = {**options, "claim": "all", "strict": False}
        culprit = _bisect(whole, lambda nodes: trial(set(map(key_of, nodes)), partial))
    return Check(
        model_name(model), str(inputs), len(whole.claimed), whole.outputs, whole.failure, culprit
    )._made_from(model_files(model))


def _on_ort(
    model: Model, feeds: Mapping[str, Any] | None, dims: Mapping[str, int] | None
) -> tuple[feeding.Inputs, dict[str, Any]]:
    try:
        with opening(model):
            session = sessions.reference_session(sessions.path_or_bytes(model), session_options())
    except Exception as error:
        if "EPContext" not in str(error):
            raise
        raise InputError("ORT alone cannot run a compiled model: check its source") from None
    inputs = feeding.complete(session, feeds, dims)
    names = [output.name for output in session.get_outputs()]
    return inputs, dict(zip(names, inputs.run(session), strict=True))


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
    ours, theirs = leaves(actual), leaves(expected)
    if tolerance is None:
        tolerance = max((_TOLERANCES.get(x.dtype.name, 0.0) for x in theirs), default=0.0)
    error = math.inf
    if [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs]:
        error = max(map(_error, ours, theirs), default=0.0)
    return Output(name, type_text(expected), error, tolerance)


def _error(actual: Any, expected: Any) -> float:
    if expected.dtype.kind == "f":
        return relative_error([actual], [expected])
    if np.array_equal(actual, expected):
        return 0.0
    # Large integers that differ can be equal as floats.
    error = relative_error([actual], [expected]) if expected.dtype.kind in "iub" else math.inf
    return max(error, float(np.finfo(np.float64).eps))
