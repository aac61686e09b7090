"""The accumulators of a reduction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nxrt.kernels.dsl.arithmetic import fold_halves, multiply_add
from nxrt.kernels.dsl.memory import lane_mask
from nxrt.kernels.dsl.shuffles import is_power_of_two, joined
from nxrt.kernels.dsl.unroll_and_jam import Packed, Unrolled, items_of
from nxrt.kernels.dsl.values import Span, Value, Variable, where

_Key = tuple[int | None, int | None]
"""The turn of an unrolled loop, and the number of lanes."""


class Total:
    """Create it before a loop, `include` terms inside, and read `result` or `across_lanes` after.

    It makes an accumulator on demand for each turn and vector width: a main loop and its remainder
    loop have their own. Reading the result combines the widths.
    """

    def __init__(self, combine: Callable[[Value, Value], Value], identity: Value) -> None:
        self._combine, self._identity = combine, identity
        self._running: dict[_Key, Variable] = {}
        self._settled: dict[_Key, Variable] = {}
        # `_opening` initializes the accumulators, so it gets its terminator only in `_turns`.
        builder = identity.builder
        self._opening, self._body = builder.basic_block, builder.append_basic_block("total")
        builder.position_at_end(self._body)

    def _register(self, registers: dict[_Key, Variable], key: _Key) -> Variable:
        if key not in registers:
            with self._identity.builder.goto_block(self._opening):
                registers[key] = Variable(self._identity.spread(key[1]))
        return registers[key]

    def include(self, *factors: Any, span: Span | None = None, turn: int | None = None) -> None:
        """Accumulate a term, or the product of two. Inactive lanes of `span` are ignored."""
        count = next((len(x) for x in factors if isinstance(x, Unrolled)), None)
        if count is not None:
            for turn, own in enumerate(zip(*(items_of(x, count) for x in factors), strict=True)):
                self.include(*own, span=span, turn=turn)
            return
        lanes = span.count if span else max(factor.count or 0 for factor in factors) or None
        register = self._register(self._running, (turn, lanes))
        old = register.value
        new = multiply_add(*factors, old) if len(factors) == 2 else self._combine(old, *factors)
        if span and span.active is not None:
            new = where(lane_mask(span), new, old)
        register.value = new

    def settle(self) -> None:
        """Blocked summation: add each accumulator to a second one and reset it, to lose less."""
        for key, running in self._running.items():
            settled = self._register(self._settled, key)
            settled.value = self._combine(settled.value, running.value)
            running.value = self._identity

    def _turns(self) -> list[Value]:
        with self._identity.builder.goto_block(self._opening):
            self._identity.builder.branch(self._body)
        turns: dict[int, Value] = {}
        registers = self._settled or self._running
        for turn, lanes in sorted(registers, key=lambda key: -(key[1] or 0)):
            value = registers[turn, lanes].value
            if (wider := turns.get(turn or 0)) is not None:
                value = self._combine(fold_halves(self._combine, wider, lanes or 1), value)
            turns[turn or 0] = value
        return [turns[turn] for turn in sorted(turns)]

    def _as_given(self, turns: list[Value]) -> Any:
        return Unrolled(turns) if len(turns) > 1 else turns[0]

    def result(self) -> Any:
        return self._as_given(self._turns())

    def across_lanes(self) -> Any:
        """The horizontal reduction of each turn to a scalar, in a fixed order."""
        turns = self._turns()
        count, lanes = len(turns), turns[0].count or 1
        if count == 1 or not is_power_of_two(count):
            return self._as_given([fold_halves(self._combine, turn).lane(0) for turn in turns])
        vectors = [self._gathered(turns[i : i + lanes]) for i in range(0, count, lanes)]
        return Packed(joined(vectors))

    def _gathered(self, turns: list[Value]) -> Value:
        """Reduces many vectors at once: each round merges pairs, until lane `i` is turn `i`."""
        count, lanes, block = len(turns), turns[0].count or 1, 1
        while len(turns) > 1:
            kept = [i + lanes if i & block else i for i in range(lanes)]
            swapped = [i ^ block for i in kept]
            pairs = zip(turns[::2], turns[1::2], strict=True)
            turns = [self._combine(a.shuffle(kept, b), a.shuffle(swapped, b)) for a, b in pairs]
            block *= 2
        return fold_halves(self._combine, turns[0], count)
