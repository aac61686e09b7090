"""Asks the compiler which nodes of each offered graph to claim, and reports on the others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

from nxrt.abi.api import ort
from nxrt.abi.obstacles import mark_unsaveable
from nxrt.compiler.claim.declines import Claims, Declined, Declines
from nxrt.epcontext import claim_cache
from nxrt.graph import Graph, Node


class Claimer:
    def __init__(
        self, provider_name: str, claims_all: bool, exports: bool, log: Callable[[str], None]
    ) -> None:
        self._name, self._log = provider_name, log
        self._claims_all, self._exports = claims_all, exports
        self._declines, self._has_warned_of_order = Declines(), False
        self._declined: list[Declined] = []

    def claim(self, graph: Graph, refusal: Callable[[Node], str | None]) -> Claims:
        self._warn_of_order(graph)
        while True:
            claims = self._find(graph, {node: refusal(node) for node in graph.nodes})
            claimed = {node for nodes in claims.partitions for node in nodes}
            if not (self._exports and mark_unsaveable(graph, claimed)):
                break
        self._declined = self._declines.update(graph, claims)
        for each in claims.declined:
            if not each.node.assigned_to:
                self._log(f"nxrt declined {each.node.label}: {each.reason}")
        return claims

    def _find(self, graph: Graph, refusals: Mapping[Node, str | None]) -> Claims:
        def find() -> Claims:
            from nxrt.compiler.claim.partition import find_claims  # A warm start needs no op.

            return find_claims(graph, self._claims_all, refusals.get)

        facts = ort.GetVersionString(), self._claims_all, list(refusals.values())
        return claim_cache.cached(graph, facts, find)

    def declined(self, left_by_model: Sequence[Node]) -> list[Declined]:
        """The nodes that a compiled model leaves to ORT, or else those that `claim` last did."""
        reason = "the compiled model leaves it to ORT: pass claim=all to compile it now"
        return [Declined(node, reason) for node in left_by_model] or self._declined

    def _warn_of_order(self, graph: Graph) -> None:
        """`ort.get_available_providers()` lists ORT's CPU provider before every plugin."""
        taken = (node for node in graph.nodes if node.assigned_to == "CPUExecutionProvider")
        if graph.is_subgraph or self._has_warned_of_order or all(map(self._declines.has, taken)):
            return
        self._has_warned_of_order = True
        logging.getLogger("nxrt").warning(
            "nxrt gets only the nodes that CPUExecutionProvider cannot run, because that comes "
            "first among the session's providers. Put %s before it.",
            self._name,
        )
