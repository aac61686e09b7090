"""Completes the reasons for declining nodes, so that each says what to do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nxrt.compiler.claim.partition import Declined

# By a pattern in the reason. A reason with a colon gives its own advice.
_ADVICE = {
    "has no lowering": "leave it to ORT, or write it with `nxrt.kernel` or `nxrt.elementwise`",
    "must be a fixed size": "fix that size with `add_free_dimension_override_by_name`",
    "control input|only at run time": "make that input an initializer",
    "attribute": "leave it to ORT, or export the model without this attribute",
    "": "leave it to ORT, or change the node",
}


def advised(declined: Sequence[Declined]) -> list[str]:
    """Each node's reason, with advice.

    A declined node can leave the ranks of hundreds after it unknown. Their reasons name that node.
    """
    consequences: dict[str | None, str] = {}
    reasons = []
    for each in declined:
        unranked = (x for x in each.node.reads if f"the rank of {x!r} is unknown" in each.reason)
        inherited = consequences.get(next(unranked, ""))
        reasons.append(inherited or _with_advice(each.reason))
        for name in filter(None, each.node.outputs):
            consequences[name] = inherited or (
                f"ranks are unknown after the declined {each.node.op_type} node: "
                f"declare the shape of its output {name!r} in the model"
            )
    return reasons


def without_names(reason: str) -> str:
    return re.sub(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", "'…'", reason)


def _with_advice(reason: str) -> str:
    plain = without_names(reason)
    if ": " in plain:
        return reason
    return f"{reason}: {next(text for key, text in _ADVICE.items() if re.search(key, plain))}"
