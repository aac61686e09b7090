"""Linear attention: the recurrence of `delta_net.py`, on a state with a row for each key channel.

Columns are independent, so an item takes a block of them through every token, in a compact copy
that stays in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable

from nxrt.dtypes import DType
from nxrt.kernels.cpu.gemm.tile import ceil_divide
from nxrt.kernels.dsl.arithmetic import multiply_add, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Span, Value, Variable, loop, when
from nxrt.kernels.specs.recurrent import LinearAttention
from nxrt.target import Target


def linear_attention(spec: LinearAttention, target: Target) -> Callable[..., int]:
    lanes, block = target.lanes(DType.float32), spec.block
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
            return x * load(decay + i * decay_step) if spec.gated else x

        update = read(v, count)
        if spec.delta:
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

    def kernel(start: int, stop: int, args: LinearAttention) -> int:
        heads, depth, width = args.heads, args.depth, args.width
        state, readers = args.workspace + start * depth * block, max(args.query_heads // heads, 1)
        for item in range(start, stop):
            matrix, part = quotient_and_remainder(item, ceil_divide(width, block))
            batch, head = quotient_and_remainder(matrix, heads)
            query_head = head * args.query_heads // heads
            key_head, left = head * args.key_heads // heads, part * block
            count, corner = min(block, width - left), matrix * depth * width + left
            copy_rows(state, block, block, args.past + corner, width, count, depth)
            for token in range(batch * args.tokens, (batch + 1) * args.tokens):
                here = token * heads + head
                advance(
                    args.y + (here * readers * width + left), state,
                    args.q + (token * args.query_heads + query_head) * depth,
                    args.k + (token * args.key_heads + key_head) * depth,
                    args.v + (here * width + left),
                    args.decay + here * args.decays, int(args.decays > 1), args.beta + here,
                    args.scale[0], readers, depth, width, count,
                )  # fmt: skip
            copy_rows(args.present + corner, width, count, state, block, block, depth)
        return 0

    return kernel
