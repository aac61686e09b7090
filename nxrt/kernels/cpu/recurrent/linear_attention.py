"""The recurrence of linear attention.

The columns of a head's state never meet, so an item takes a block of them through every token,
in a compact copy that stays in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.arithmetic import multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when
from nxrt.target import Target


def recur(target: Target, gated: bool, delta: bool, block: int) -> Callable[..., int]:
    lanes = target.lanes(DType.float32)
    offsets, span = range(0, block, lanes), Span(lanes)

    def read(row: Pointer, count: Value) -> list[Value]:
        vectors = [Variable(count.constant(0, DType.float32).spread(lanes)) for _ in offsets]
        for j, vector in zip(offsets, vectors, strict=True):
            with when(count > j):
                vector.value = load(row + j, Span(lanes, count - j))
        return [vector.value for vector in vectors]

    def write(row: Pointer, vectors: list[Value], count: Value) -> None:
        for j, vector in zip(offsets, vectors, strict=True):
            with when(count > j):
                store(row + j, vector, Span(lanes, count - j))

    def mix(
        state: Pointer, depth: Value, weigh: Callable[[Value, list[Value]], Value]
    ) -> list[Value]:
        """A weighted sum of the rows. `weigh` gives a row's weight, and may change the row."""
        sums = [Variable(depth.constant(0, DType.float32).spread(lanes)) for _ in offsets]
        with loop(0, depth) as i:
            row = [load(state + (i * block + j), span) for j in offsets]
            weight = weigh(i, row)
            for total, vector in zip(sums, row, strict=True):
                total.value = multiply_add(weight, vector, total.value)
        return [total.value for total in sums]

    @lanewise
    def copy_rows(
        out: Pointer, out_stride: Value, out_count: Value,
        x: Pointer, x_stride: Value, x_count: Value, rows: Value,
    ) -> None:  # fmt: skip
        with loop(0, rows) as i:
            write(out + i * out_stride, read(x + i * x_stride, x_count), out_count)

    @lanewise
    def advance(
        y: Pointer, state: Pointer, q: Pointer, k: Pointer, v: Pointer, decay: Pointer,
        decay_step: Value, beta: Pointer, scale: Value, readers: Value, depth: Value,
        width: Value, count: Value,
    ) -> None:  # fmt: skip
        """One token: update the state, and read it with each of `readers` queries."""

        def decayed(x: Value, i: Value) -> Value:
            return x * load(decay + i * decay_step) if gated else x

        update = read(v, count)
        if delta:
            recalled = mix(state, depth, lambda i, row: decayed(load(k + i), i))
            update = [load(beta) * (new - old) for new, old in zip(update, recalled, strict=True)]

        def learn(i: Value, row: list[Value]) -> Value:
            key = load(k + i)
            row[:] = [multiply_add(key, u, decayed(x, i)) for u, x in zip(update, row, strict=True)]
            for j, vector in zip(offsets, row, strict=True):
                store(state + (i * block + j), vector, span)
            return load(q + i)

        write(y, [x * scale for x in mix(state, depth, learn)], count)
        with loop(1, readers) as reader:
            sums = mix(state, depth, lambda i, row: load(q + (reader * depth + i)))
            write(y + reader * width, [x * scale for x in sums], count)

    def kernel(
        start: int, stop: int, y: Any, present: Any, workspace: Any,
        q: Any, k: Any, v: Any, past: Any, decay: Any, beta: Any, scale: Any,
        tokens: int, query_heads: int, key_heads: int, heads: int, depth: int, width: int,
        decays: int,
    ) -> int:  # fmt: skip
        state, readers = workspace + start * depth * block, max(query_heads // heads, 1)
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(width, block))
            batch, head = quotient_and_remainder(matrix, heads)
            query_head, key_head = head * query_heads // heads, head * key_heads // heads
            left = part * block
            count, corner = min(block, width - left), matrix * depth * width + left
            copy_rows(state, block, block, past + corner, width, count, depth)
            for token in range(batch * tokens, (batch + 1) * tokens):
                here = token * heads + head
                advance(
                    y + (here * readers * width + left), state,
                    q + (token * query_heads + query_head) * depth,
                    k + (token * key_heads + key_head) * depth, v + (here * width + left),
                    decay + here * decays, int(decays > 1), beta + here, scale[0],
                    readers, depth, width, count,
                )  # fmt: skip
            copy_rows(present + corner, width, count, state, block, block, depth)
        return 0

    return kernel
