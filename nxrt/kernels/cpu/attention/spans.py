"""The span of each padded sequence that is computed: from its first needed token to its last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.dtypes import DType
from nxrt.kernels.dsl.arithmetic import minimum, quotient_and_remainder
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Pointer, Value, Variable, loop, when, where
from nxrt.kernels.specs.attention import Attention, FindSpans, PackedAttention, TokenFlags


def _span(flags: Pointer, length: Value) -> tuple[Value, Value]:
    def has(token: Value, flag: TokenFlags) -> Value:
        return load(flags + token).to(DType.int64) & int(flag) != 0

    start, end, is_whole = Variable(length), Variable(length.constant(0)), Variable(length < 0)
    with loop(0, length) as token:
        is_whole.value |= has(token, TokenFlags.UNSAFE)
        with when(has(token, TokenFlags.NEEDED)):
            start.value, end.value = minimum(start.value, token), token + 1
    with loop(start.value, end.value) as token:
        is_whole.value |= has(token, TokenFlags.BLIND)
    is_whole.value |= end.value == 0
    return where(is_whole.value, 0, start.value), where(is_whole.value, length, end.value)


@lanewise
def _pack(args: FindSpans) -> None:
    row = Variable(args.length.constant(0))
    with loop(0, args.batch) as sequence:
        start, end = _span(args.flags + sequence * args.length, args.length)
        for word, number in enumerate((start, end, row.value)):
            store(args.spans + (3 * sequence + word), number)
        with loop(0, args.length) as token:
            is_kept = (start <= token) & (token < end)
            store(args.rows + (sequence * args.length + token), where(is_kept, row.value, -1))
            with when(is_kept):
                store(args.sequences + row.value, sequence)
                store(args.tokens + row.value, token)
                row.value += 1
    store(args.count, row.value)


def find_spans(start: int, stop: int, args: FindSpans) -> int:
    _pack(args)
    return 0


def extent_finder(spec: Attention) -> Callable[..., Any]:
    """Builds the function that tells an attention kernel what to compute of one matrix of logits.

    It gives the number of the operands' matrix, what to add to a token for its row there, the
    first query and key, the end of the queries, and the end of the keys.
    """

    @lanewise
    def extent(args: Any, batch: Value) -> tuple[Value, ...]:
        if not isinstance(spec, PackedAttention):
            return batch, batch.constant(0), batch.constant(0), args.queries, args.keys
        sequence, head = quotient_and_remainder(batch, args.heads)
        start, end, row = (load(args.spans + (3 * sequence + word)) for word in range(3))
        return head, row - start, start, end, end

    return extent
