"""The graphs at ten times their work: time and memory should grow no faster."""

from dataclasses import replace

from benchmarks.workloads.graphs import at_scale

WORKLOADS = [replace(graph, name=f"{graph.name}-x10", target=None) for graph in at_scale(10)]
