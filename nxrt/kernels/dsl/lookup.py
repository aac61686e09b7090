"""Looks up a vector of bytes in a small table that lies in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from nxrt.dtypes import DType
from nxrt.kernels.dsl.shuffles import joined
from nxrt.kernels.dsl.values import Value, call_llvm, current_target, intrinsic

_TABLE = 16


def _look_up(table: Value, indices: Value) -> Value:
    """One instruction's worth of lanes. An index outside the table gives 0."""
    kind, count = indices.llvm.type, indices.count or 1
    if current_target().triple.startswith("aarch64"):
        name, overloads = "aarch64.neon.tbl1", [kind]
    else:
        name, overloads = "x86.ssse3.pshuf.b.128" if count == _TABLE else "x86.avx2.pshuf.b", []
        # x86 gives 0 if an index's top bit is set, and has a table for each 16 lanes.
        indices = intrinsic("uadd.sat", indices.bits(DType.uint8), 128 - _TABLE)
        table = table.shuffle([lane % _TABLE for lane in range(count)])
    return table.holding(
        call_llvm(table.builder, name, overloads, kind, [table.llvm, indices.llvm])
    )


def look_up_bytes(tables: Sequence[Value], indices: Value) -> Value:
    """`concatenate(tables)[indices]`, for tables of 16 bytes, and a multiple of 32 indices."""
    width, pieces = min(current_target().vector_bytes, 2 * _TABLE), []
    for first in range(0, indices.count or 0, width):
        piece = indices.shuffle(range(first, first + width))
        found = (_look_up(table, piece ^ number * _TABLE) for number, table in enumerate(tables))
        pieces.append(functools.reduce(operator.or_, found))
    return joined(pieces)
