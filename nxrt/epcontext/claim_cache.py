"""Caches which nodes of a graph are claimed, so that a warm start lowers none of them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable

from nxrt.compiler.claim.declines import Claims, Declined
from nxrt.epcontext.archive import to_json
from nxrt.epcontext.fingerprints import Fingerprint, is_cached
from nxrt.epcontext.graphs import read_type, write_type
from nxrt.graph import Graph
from nxrt.jit import sources, store

_NAMED_ELEMENTS = 16
"""Constants up to this size are mostly shapes and axes, which tell similar models apart."""


def cached(graph: Graph, facts: object, find: Callable[[], Claims]) -> Claims:
    """`find()`, or what that gave for the same graph and `facts` in an earlier process."""
    if not is_cached(graph):
        return find()
    states = [(node.assigned_to, node.obstacle) for node in graph.all_nodes()]
    facts = facts, states, graph.is_subgraph, graph.parent_op
    mark = Fingerprint(graph, facts, lambda x: math.prod(x.shape) <= _NAMED_ELEMENTS, threads=1)
    name, nodes = f"claims_{mark.name}", graph.nodes
    if (entry := store.read(name)) and mark.matches(*(stored := json.loads(entry))["reads"]):
        return Claims(
            [[nodes[position] for position in each] for each in stored["partitions"]],
            [Declined(nodes[position], reason) for position, reason in stored["declined"]],
            graph.types | {x: read_type(*kind) for x, kind in stored["types"].items()},
        )
    with mark.noting_reads():
        claims = find()
    if sources.package_is_unchanged():
        positions = {node: position for position, node in enumerate(nodes)}
        stored = {
            "reads": mark.reads(),
            "partitions": [[positions[node] for node in each] for each in claims.partitions],
            "declined": [(positions[each.node], each.reason) for each in claims.declined],
            "types": {x: write_type(claims.types[x]) for _, x in claims.entering()},
        }
        store.write(name, to_json(stored))
    return claims
