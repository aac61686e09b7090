"""The gated delta rule, on a state that has a row for each channel of the value.

    for each token:
        state *= decay
        delta = beta * (v - state @ k)     # or just v, without the delta rule
        state += outer(delta, k)
        y = state @ q

Rows are independent, so an item updates a block of them in place, in the first-level cache.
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
from nxrt.kernels.specs.recurrent import DeltaNet
from nxrt.target import Target

_ROWS_AT_ONCE = 4


def delta_net(spec: DeltaNet, target: Target) -> Callable[..., int]:
    lanes, per_key, block = target.lanes(DType.float32), spec.per_key, spec.block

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
            sums = read(rows, [q, k] if spec.delta else [q], decay, depth)
            changes = [load(v + row) for row in group.items]
            if spec.delta:
                recalled = sums[len(rows) :]
                changes = [beta * (new - old) for new, old in zip(changes, recalled, strict=True)]
            for row, change, answer in zip(group.items, changes, sums, strict=False):
                store(y + row, multiply_add(change, overlap, answer))
                if spec.records:
                    store(deltas + row, change)
            learn(rows, changes, k, decay, depth)

    def kernel(start: int, stop: int, args: DeltaNet) -> int:
        heads, depth, width = args.heads, args.depth, args.width
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(width, block))
            sequence, head = quotient_and_remainder(matrix, heads)
            key_head, top = head * args.key_heads // heads, part * block
            rows = args.state + (matrix * width + top) * depth
            for token in range(args.offsets[sequence], args.offsets[sequence + 1]):
                own, shared = token * heads + head, token * args.key_heads + key_head
                first = own * width + top
                advance(
                    args.y + first, args.deltas + first, rows,
                    args.q + shared * depth, args.k + shared * depth, args.v + first,
                    args.decay + own * (depth if per_key else 1), args.beta[own],
                    args.overlaps[shared], min(block, width - top), depth,
                )  # fmt: skip
        return 0

    return kernel
