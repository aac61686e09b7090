"""Independent oracles for the user-defined ops that ORT has no kernel for.

On the ORT side of `nxrt.check`, each such node calls back into Python:

    expected = the op's reference(inputs), or else its undecorated function in the interpreter
    compare expected with what nxrt gives for this node alone
    pass expected on to ORT's nodes

Where the interpreter is too slow, the comparison uses a corner of the inputs, and ORT's nodes get
nxrt's result.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nxrt import custom_ops
from nxrt import primitives as p
from nxrt.abi.backend import is_context
from nxrt.compiler.claim.declines import NodeKey, key_of
from nxrt.dtypes import Array, DType
from nxrt.ep import sessions
from nxrt.errors import NxrtError
from nxrt.extend import calls
from nxrt.extend.callbacks import Callback
from nxrt.extend.frozen import fingerprint
from nxrt.extend.interpreted import MOST_LINES, TooSlow, Unwritten
from nxrt.extend.lowerings import PythonLowering
from nxrt.graph import Graph, Node, UserLowering
from nxrt.ops.casts import widen
from nxrt.primitives import Tensor
from nxrt.tools.bench import accuracy
from nxrt.tools.bench.functions import bind
from nxrt.tools.models import session_options
from nxrt.tools.one_node import model_of_node
from nxrt.tools.report.wording import one_line, shape_text

Arrays = Sequence[Array | None]

_ROW_LIMITS, _SIZE_LIMITS = (4096, 256, 16, 2), (256, 32, 4)


@dataclass(frozen=True)
class NewOp:
    """One node of an op that only nxrt can run, and how it fared against its oracle."""

    name: str
    op_type: str
    oracle: str | None
    """"reference", "python" for the undecorated function, or None for a plugin without either."""
    inputs: str = ""
    """The shapes on which the two were compared. Empty if the node never ran."""
    elements: int = 0
    error: float = 0.0
    tolerance: float = 0.0
    failure: str | None = None
    """Why the oracle or the kernel gave no usable result."""

    @property
    def differs(self) -> bool:
        return self.error > self.tolerance

    @property
    def is_unchecked(self) -> bool:
        return not self.elements

    @property
    def ok(self) -> bool:
        return not (self.failure or self.differs or self.is_unchecked)


class _Fault(Exception):
    """A finding that ends the run. Its message is complete."""


class Oracles:
    """Goes in place of a provider's snapshot of user-defined ops, and gathers the findings."""

    def __init__(self, tolerance: float | None, device: Mapping[str, Any]) -> None:
        self.tolerance, self.device = tolerance, device
        """`device` holds the keywords of `nxrt.session` that pick one."""
        self.found: dict[NodeKey, NewOp] = {}
        self.interrupt: BaseException | None = None
        """A Ctrl-C that arrived in a callback, which cannot raise it."""
        self.sessions: dict[Hashable, Any] = {}
        self.samples: dict[Hashable, tuple[Arrays, list[Array]]] = {}
        """By op, attributes and shapes: smaller inputs, and the interpreter's results for them."""

    def install(self, provider: Any) -> Any:
        """Has a provider claim only the new ops, and lower them to their oracles."""
        self._snapshot, provider._user_ops = provider._user_ops, self
        claim = provider.claim

        def claim_source(graph: Graph) -> Any:
            if any(is_context(node, sessions.get_ep_name()) for node in graph.nodes):
                raise NxrtError("an EPContext node would be compared with itself")
            return claim(graph)

        provider.claim = claim_source
        provider.refusal = lambda node: None if custom_ops.needs_nxrt(node) else "ORT is the oracle"
        return provider

    def attach(self, graph: Graph) -> Graph:
        for each in self._snapshot.attach(graph).all_graphs():
            for node in filter(custom_ops.needs_nxrt, each.nodes):
                assert node.user_lowering is not None
                node.user_lowering = _StandIn(node.user_lowering, self)
        return graph


@dataclass(frozen=True)
class _StandIn:
    """Takes the types and shapes of the op's own lowering, and none of its code."""

    real: UserLowering
    oracles: Oracles

    def lower(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Any]:
        op, outputs = custom_ops.defined()[node.domain, node.op_type], self.real.lower(node, inputs)
        is_python = isinstance(self.real, PythonLowering)
        oracle = "reference" if op._reference else "python" if is_python else None
        name = node.name or next(filter(None, node.outputs), "")
        self.oracles.found.setdefault(key_of(node), NewOp(name, node.op_type, oracle))
        if oracle is None:
            return outputs
        inputs = calls.padded(inputs, op._schema.input_count)
        given, types = [None if x is None else x.dtype for x in inputs], [y.dtype for y in outputs]
        trial = _NodeTrial(self.oracles, node, self.real, op._reference, given, types)
        wide = [None if x is None else widen(x) for x in inputs]
        results = [(y.dtype.compute, y.shape) for y in outputs]
        code = Callback(calls.Layout.of(wide, results), trial.run)
        return list(map(p.cast, calls.call("oracle", code, wide, results), types))


class _NodeTrial:
    """Arrays here hold narrow floats as float32, as a kernel's do."""

    def __init__(
        self,
        oracles: Oracles,
        node: Node,
        lowering: Any,
        reference: Any,
        given: list[DType | None],
        types: list[DType],
    ) -> None:
        self._oracles, self._key, self._op = oracles, key_of(node), (node.domain, node.op_type)
        self._lowering, self._reference, self._given, self._types = (
            lowering,
            reference,
            given,
            types,
        )
        self._set = calls.attribute_values(node)
        is_python = isinstance(lowering, PythonLowering)
        self._attributes = lowering.attributes(node) if is_python else self._set

    def run(self, borrowed: Arrays, outputs: Sequence[Array]) -> None:
        inputs = [None if x is None else _read_only(x) for x in borrowed]
        try:
            for output, values in zip(outputs, self._results(inputs, outputs), strict=True):
                output[...] = values
        except _Fault as fault:
            self._note(failure=str(fault))
            raise
        except KeyboardInterrupt as interrupt:
            self._oracles.interrupt = interrupt
            raise

    def _results(self, inputs: Arrays, outputs: Sequence[Array]) -> list[Array]:
        """The oracle goes first: where it fails on an index, compiled code could crash."""
        if self._reference:
            expected = self._from_reference(inputs, outputs)
        elif (found := self._in_full(inputs)) is not None:
            expected = found
        else:
            self._compare(*self._oracles.samples[self._signature(inputs)])
            return self._on_nxrt(inputs)
        self._compare(inputs, expected)
        return expected

    def _from_reference(self, inputs: Arrays, outputs: Sequence[Array]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                returned = bind(self._reference, list(inputs), self._attributes)()
            several = len(outputs) > 1 or isinstance(returned, tuple)
            results = [np.asarray(x) for x in (returned if several else [returned])]
        except Exception as error:
            raise _Fault(f"its reference raised {calls.describe(error)}") from None
        if len(results) != len(outputs) or any(x.dtype.kind not in "fiub" for x in results):
            raise _Fault(f"its reference must return {len(outputs)} array(s) of real numbers")
        for x, y in zip(results, outputs, strict=True):
            with np.errstate(all="ignore"):
                fits = y.dtype.kind == "f" or np.array_equal(x, x.astype(y.dtype))
            if x.shape != y.shape or not fits:
                raise _Fault(
                    f"it gives {y.dtype}{shape_text(y.shape)}, "
                    f"and its reference {x.dtype}{shape_text(x.shape)}"
                )
        return [x.astype(y.dtype) for x, y in zip(results, outputs, strict=True)]

    def _interpret(self, inputs: Arrays) -> list[Array]:
        types = [dtype.compute for dtype in self._types]
        try:
            return list(self._lowering.interpret(inputs, self._attributes, types))
        except Unwritten as error:
            raise _Fault(str(error)) from None
        except Exception as error:
            raise _Fault(
                f"in plain Python, on {_shapes(inputs)}, it raised {calls.describe(error)}. "
                "If it is right and only runs when compiled, give it a reference="
            ) from None

    def _in_full(self, inputs: Arrays) -> list[Array] | None:
        """The interpreter's results. If that is too slow, None, with an entry in `samples`."""
        samples, signature = self._oracles.samples, self._signature(inputs)
        if signature in samples:
            return None
        try:
            return self._interpret(inputs)
        except TooSlow:
            fault = _Fault(
                "it is too slow in plain Python, even on small inputs: give it a reference="
            )
        for corner in _corners(inputs):
            try:
                samples[signature] = corner, self._interpret(corner)
            except TooSlow:
                continue
            except _Fault as error:  # Cutting the inputs may have broken a rule or an index.
                fault = error
            else:
                return None
        raise fault

    def _compare(self, inputs: Arrays, expected: list[Array]) -> None:
        errors = list(map(accuracy.strict_error, self._on_nxrt(inputs), expected))
        given = self._oracles.tolerance
        bounds = [accuracy.tolerance_of(str(x)) if given is None else given for x in self._types]
        before = self._oracles.found[self._key]
        # In a loop a node runs many times. Its worst output of all those runs is kept.
        pairs = [
            *zip(errors, bounds, strict=True),
            *[(before.error, before.tolerance)] * bool(before.inputs),
        ]
        error, tolerance = max(pairs, key=lambda pair: (pair[0] > pair[1], pair))
        elements = before.elements + accuracy.comparable(expected)
        self._note(inputs=_shapes(inputs), elements=elements, error=error, tolerance=tolerance)

    def _on_nxrt(self, inputs: Arrays) -> list[Array]:
        known, signature = self._oracles.sessions, self._signature(inputs)
        feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
        try:
            if signature not in known:
                operands = list(zip(self._given, inputs, strict=True))
                model = model_of_node(*self._op, operands, self._types, self._set)
                device = self._oracles.device
                known[signature] = sessions.session(model, session_options(), claim="all", **device)
            return list(known[signature].run(None, feeds))
        except Exception as error:
            raise _Fault(one_line(str(error))) from None

    def _signature(self, inputs: Arrays) -> Hashable:
        return self._op, fingerprint(self._attributes), tuple(self._given), _shapes(inputs)

    def _note(self, **changes: Any) -> None:
        self._oracles.found[self._key] = replace(self._oracles.found[self._key], **changes)


def _read_only(x: Array) -> Array:
    copy = x.copy()
    copy.flags.writeable = False
    return copy


def _shapes(inputs: Arrays) -> str:
    return " ".join(shape_text(x.shape) for x in inputs if x is not None)


def _corners(inputs: Arrays) -> Iterator[Arrays]:
    """Ever smaller leading blocks of the inputs: first fewer rows, then less of every axis.

    Sizes that were equal stay equal, since a kernel may rely on that.
    """
    sizes = [n for x in inputs if x is not None for n in x.shape]
    cuts = [{n: min(n, most) for n in sizes[:1]} for most in _ROW_LIMITS]
    cuts += [{n: min(n, most) for n in sizes} for most in _SIZE_LIMITS]
    seen = {_shapes(inputs)}
    for cut in cuts:
        corner = [
            None if x is None else x[(*(slice(cut.get(n)) for n in x.shape), ...)] for x in inputs
        ]
        if (
            _shapes(corner) not in seen
            and sum(x.size for x in corner if x is not None) < MOST_LINES // 4
        ):
            seen.add(_shapes(corner))
            yield [None if x is None else _read_only(x) for x in corner]
