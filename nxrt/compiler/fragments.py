"""Finds the parts of a partly claimed graph that are better left to ORT."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from nxrt.graph import Graph, Node
from nxrt.primitives.tensor import Tensor


def losing_fragments(
    graph: Graph, declined: Collection[Node], values: Mapping[str, Tensor]
) -> dict[Node, str]:
    return {}
