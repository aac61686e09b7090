"""Divides a tree ensemble's rows into blocks, which also chooses the kernel's method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nxrt.kernels.specs import forests
from nxrt.kernels.specs.forests import RANKED_ROWS, STREAMS
from nxrt.primitives import calls
from nxrt.primitives.operations import identity_of
from nxrt.shape import dim
from nxrt.shape.dim import Dim
from nxrt.target import Target

_FEWEST_RANKED = 4
"""Fewer rows for each of two cores walk one by one. A row that tests by ranks takes a third."""
_MOST_WALKING = 8192
_BLOCK_BYTES = 1 << 20
"""Of a block's keys and sums. Each block reads the whole forest, so large blocks read less."""
_WALK_CYCLES, _ACROSS_CYCLES, _RANKED_CYCLES = 30, 15, 4
"""For one row and one tree."""


def _share(rows: Dim, cores: int, unit: int, most: int) -> Dim:
    """A multiple of `unit`, up to `most`, that gives each core about as many rows."""
    blocks = dim.maximum(dim.ceil_divide(rows, cores * most), 1) * cores
    return dim.clamp(dim.ceil_divide(dim.ceil_divide(rows, blocks), unit) * unit, unit, most)


def forest_spec(forest: calls.Forest, operands: Sequence[Any], target: Target) -> forests.Forest:
    y, x, features, nodes, trees, values, columns, bounds, tests, across = operands
    (rows, targets), width, cores = y.shape, values.shape[1], target.cores
    if forest.is_ranked:
        is_alone = dim.less(rows, _FEWEST_RANKED * min(cores, 2) * (3 if forest.rank_tables else 1))
        block = _share(rows, cores, target.vector_bytes, RANKED_ROWS)
    else:
        row_bytes = (features.shape[0] + targets + width) * x.dtype.itemsize
        most = max(min(_BLOCK_BYTES // row_bytes, _MOST_WALKING) // STREAMS, 1) * STREAMS
        is_alone, block = dim.less(rows, STREAMS * cores), _share(rows, cores, STREAMS, most)
    alone = _ACROSS_CYCLES if forest.rank_tables else _WALK_CYCLES
    cycles = dim.select(is_alone, alone, _RANKED_CYCLES if forest.is_ranked else _WALK_CYCLES)
    return forests.Forest(
        dtype=x.dtype, key_type=nodes.dtype, combine=forest.combine, is_ranked=forest.is_ranked,
        identity=identity_of(forest.combine, x.dtype), lanes=forests.leaf_lanes(width),
        y=y, x=x, features=features, nodes=nodes, trees=trees, values=values,
        columns=columns, bounds=bounds, tests=tests, across=across, rank_tables=forest.rank_tables,
        rows=rows, block=dim.select(is_alone, 1, block), row_length=x.shape[1], targets=targets,
        width=width, feature_count=features.shape[0], column_count=columns.shape[0],
        tree_count=trees.shape[0], row_cycles=cycles * trees.shape[0],
    )  # fmt: skip
