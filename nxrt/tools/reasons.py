"""Adds advice to the reasons for declining nodes, and traces each decline to its root cause."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nxrt.compiler.claim.declines import Declined
from nxrt.graph import Node

_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_BORDER = re.compile(r"at its border with ORT's (\S+) than")

# By a pattern in the reason. A reason with a colon gives its own advice.
_ADVICE = {
    "has no lowering": "leave it to ORT, or write it with `nxrt.kernel` or `nxrt.elementwise`",
    "must be a fixed size": "fix that size with `add_free_dimension_override_by_name`",
    "control input|only at run time": "make it an initializer; the node reads {inputs}",
    "attribute": "leave it to ORT, or export the model without this attribute",
    "": "leave it to ORT, or change the node",
}


@dataclass(frozen=True)
class Reason:
    text: str
    cause: Node | None = None
    """The earlier declined node without which this one might have been claimed."""


def advised(declined: Sequence[Declined]) -> list[Reason]:
    """Each node's reason, with advice. `declined` is in topological order.

    A decline spreads in three ways: the node's output has no known rank, or is of a type that nxrt
    does not take, or its neighbours are no longer worth a partition.
    """
    reasons: dict[Node, Reason] = {}
    producers: dict[str, Node] = {}
    for each in declined:
        node = each.node
        blamed = next((x for x in node.reads if x in producers and _blames(each.reason, x)), None)
        reasons[node] = Reason(_with_advice(each.reason, node))
        if blamed is not None:
            reasons[node] = _following(reasons[node], blamed, producers[blamed], reasons)
        producers.update((name, node) for name in node.outputs if name)
    _blame_borders(reasons)
    return list(reasons.values())


def without_names(reason: str) -> str:
    return _QUOTED.sub("'…'", reason)


def _blames(reason: str, value: str) -> bool:
    return reason.startswith((f"the rank of {value!r} is unknown", f"{value!r} is "))


def _is_about_rank(reason: Reason) -> bool:
    return reason.text.startswith(("the rank of ", "ranks are unknown "))


def _following(own: Reason, value: str, producer: Node, known: dict[Node, Reason]) -> Reason:
    """The reason of a node that was declined because of `value`, which `producer` gives."""
    before = known[producer]
    cause = before.cause or producer
    if not _is_about_rank(own):
        return Reason(own.text, cause)
    if _is_about_rank(before):
        return Reason(before.text, cause)
    return Reason(
        f"ranks are unknown after the declined {producer.op_type} node: "
        f"declare the shape of its output {value!r} in the model",
        cause,
    )


def _blame_borders(reasons: dict[Node, Reason]) -> None:
    """A component that is unprofitable beside one of ORT's nodes follows from that node."""
    touching: dict[str, list[Node]] = {}
    for node in reasons:
        for name in _values(node):
            touching.setdefault(name, []).append(node)
    borders = {x: found[1] for x in reasons if (found := _BORDER.search(reasons[x].text))}
    while borders:
        first, op_type = borders.popitem()
        component, culprits = [first], []
        for node in component:
            for other in (x for name in _values(node) for x in touching[name]):
                if borders.get(other) == op_type:
                    component.append(other)
                    del borders[other]
                elif other.op_type == op_type and not _BORDER.search(reasons[other].text):
                    culprits.append(other)
        for node in component if culprits else ():
            reasons[node] = Reason(reasons[node].text, reasons[culprits[0]].cause or culprits[0])


def _values(node: Node) -> Collection[str]:
    return {*node.reads, *filter(None, node.outputs)}


def _with_advice(reason: str, node: Node) -> str:
    plain = without_names(reason)
    if ": " in plain:
        return reason
    advice = next(text for key, text in _ADVICE.items() if re.search(key, plain))
    return f"{reason}: {advice.format(inputs=', '.join(map(repr, node.reads)))}"
