"""The gated delta rule on a state that has a row for each channel of the value.

Rows never meet, so an item takes a block of them through all of a sequence's tokens, in place
and in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.arithmetic import add, multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.iteration import separate_blocks, vectors
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.totals import Total
from nxrt.kernels.dsl.unroll_and_jam import Unrolled, items_of
from nxrt.kernels.dsl.values import Pointer, Value
from nxrt.target import Target

_ROWS_AT_ONCE = 4


def recur(
    target: Target, per_key: bool, retrieves: bool, records: bool, block: int
) -> Callable[..., int]:
    """`decay` holds factors, for each head or `per_key`. It `records` each token's `deltas`."""
    lanes = target.lanes(DType.float32)

    def read(rows: list[Pointer], probes: list[Pointer], decay: Pointer, depth: Value) -> Any:
        """The product of each probe with each decayed row."""
        total = Total(add, depth.constant(0, DType.float32))
        for i, span in vectors(0, depth, lanes):
            factors = [load(probe + i, span) for probe in probes]
            if per_key:
                factors = [factor * load(decay + i, span) for factor in factors]
            parts = [load(row + i, span) for row in rows]
            total.include(
                Unrolled(parts * len(probes)), Unrolled([x for x in factors for _ in rows])
            )
        sums = items_of(total.across_lanes(), len(rows) * len(probes))
        return sums if per_key else [x * load(decay) for x in sums]

    def learn(
        rows: list[Pointer], changes: list[Value], k: Pointer, decay: Pointer, depth: Value
    ) -> None:
        shared = load(decay)
        for i, span in vectors(0, depth, lanes):
            key, kept = load(k + i, span), load(decay + i, span) if per_key else shared
            for row, change in zip(rows, changes, strict=True):
                store(row + i, multiply_add(change, key, load(row + i, span) * kept), span)

    @lanewise
    def advance(
        y: Pointer, deltas: Pointer, state: Pointer, q: Pointer, k: Pointer, v: Pointer,
        decay: Pointer, beta: Value, overlap: Value, count: Value, depth: Value,
    ) -> None:  # fmt: skip
        """One token. Its output is the old state's answer, plus `q . k` times the change."""
        for group in separate_blocks(count.constant(0), count, _ROWS_AT_ONCE):
            rows = [state + row * depth for row in group.items]
            sums = read(rows, [q, k] if retrieves else [q], decay, depth)
            changes = [load(v + row) for row in group.items]
            if retrieves:
                recalled = sums[len(rows) :]
                changes = [beta * (new - old) for new, old in zip(changes, recalled, strict=True)]
            for row, change, answer in zip(group.items, changes, sums, strict=False):
                store(y + row, multiply_add(change, overlap, answer))
                if records:
                    store(deltas + row, change)
            learn(rows, changes, k, decay, depth)

    def kernel(
        start: int, stop: int, state: Any, y: Any, deltas: Any,
        q: Any, k: Any, v: Any, decay: Any, beta: Any, overlaps: Any, offsets: Any,
        key_heads: int, heads: int, depth: int, width: int,
    ) -> int:  # fmt: skip
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(width, block))
            sequence, head = quotient_and_remainder(matrix, heads)
            key_head, top = head * key_heads // heads, part * block
            for token in range(offsets[sequence], offsets[sequence + 1]):
                own, shared = token * heads + head, token * key_heads + key_head
                first = own * width + top
                advance(
                    y + first, deltas + first, state + (matrix * width + top) * depth,
                    q + shared * depth, k + shared * depth, v + first,
                    decay + own * (depth if per_key else 1), beta[own], overlaps[shared],
                    min(block, width - top), depth,
                )  # fmt: skip
        return 0

    return kernel
