"""Checks the memory that a user has bound to a run, since kernels trust their addresses."""

from __future__ import annotations

from collections.abc import Sequence

from nxrt.errors import NxrtError
from nxrt.graph import Graph


def inputs_to_copy(graph: Graph, addresses: Sequence[int], sizes: Sequence[int]) -> set[int]:
    """Those that are unaligned or that an output overlaps. Both lists have the inputs first."""
    names, inputs = (*graph.inputs, *graph.outputs), len(graph.inputs)
    unsafe: set[int] = set()
    unfinished: list[tuple[int, int]] = []
    for start, position in sorted((a, i) for i, a in enumerate(addresses) if sizes[i]):
        dtype = graph.types[names[position]].dtype
        if dtype and start % dtype.itemsize:
            if position >= inputs:
                raise NxrtError(f"the output {names[position]!r} is bound to unaligned GPU memory")
            unsafe.add(position)
        unfinished = [span for span in unfinished if span[0] > start]
        for _, other in unfinished:
            first, second = sorted((position, other))
            if first >= inputs:
                pair = f"{names[first]!r} and {names[second]!r}"
                raise NxrtError(f"the outputs {pair} are bound to overlapping memory")
            if second >= inputs:
                unsafe.add(first)
        unfinished.append((start + sizes[position], position))
    return unsafe
