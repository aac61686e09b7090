"""Unroll and jam: several iterations (*turns*) of an outer loop share one pass of the inner loops.

The counter is an `Unrolled`, and so is all that is computed from it. So in

    for i in blocks(0, n, 4):
        total.include(load(x + i * stride + j, span), load(w + j, span))

`x` is loaded four times, into four accumulators, and `w` only once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nxrt.kernels.dsl.values import Value


class Unrolled:
    """One value or pointer for each turn."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = list(items)

    @property
    def items(self) -> list[Any]:
        return self._items

    def __len__(self) -> int:
        return len(self.items)

    def __add__(self, other: Any) -> Any:
        return for_each(operator.add)(self, other)

    def __radd__(self, other: Any) -> Any:
        return for_each(operator.add)(other, self)

    def __mul__(self, other: Any) -> Any:
        return for_each(operator.mul)(self, other)


class Progression(Unrolled):
    """`first + turn * step`. With a step of 1, the turns can be accessed as one vector."""

    def __init__(self, first: Any, step: Value | int, count: int) -> None:
        self.first, self.step, self._count = first, step, count

    @property
    def items(self) -> list[Any]:
        items = [self.first]
        while len(items) < self._count:
            items.append(items[-1] + self.step)
        return items

    def __len__(self) -> int:
        return self._count

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Unrolled):
            return super().__add__(other)
        return Progression(self.first + other, self.step, len(self))

    def __radd__(self, other: Any) -> Any:
        return Progression(other + self.first, self.step, len(self))

    def __mul__(self, other: Any) -> Any:
        return Progression(self.first * other, other * self.step, len(self))


class Packed(Unrolled):
    """One scalar for each turn, held in the lanes of a vector so that one instruction does all."""

    def __init__(self, vector: Value) -> None:
        self.vector = vector

    @property
    def items(self) -> list[Any]:
        return [self.vector.lane(lane) for lane in range(len(self))]

    def __len__(self) -> int:
        return self.vector.count or 1


def items_of(value: Any, count: int) -> list[Any]:
    return value.items if isinstance(value, Unrolled) else [value] * count


def are_adjacent(pointers: Any) -> bool:
    if not isinstance(pointers, Progression):
        return False
    return isinstance(pointers.step, int) and pointers.step == 1 and len(pointers) > 1


def for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, applied once for each turn if an argument is `Unrolled`."""

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        count = next((len(x) for x in arguments if isinstance(x, Unrolled)), None)
        if count is None:
            return function(*arguments)
        turns = zip(*(items_of(x, count) for x in arguments), strict=True)
        return Unrolled([function(*turn) for turn in turns])

    return mapped


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`for_each`, but scalars that are `Packed` stay so, and take a single call."""
    separately = for_each(function)

    @functools.wraps(function)
    def mapped(*arguments: Any) -> Any:
        if any(isinstance(x, Packed) for x in arguments) and all(map(_is_scalar, arguments)):
            return Packed(function(*map(_as_vector, arguments)))
        return separately(*arguments)

    return mapped


def _is_scalar(argument: Any) -> bool:
    if isinstance(argument, Unrolled):
        return isinstance(argument, Packed) or _is_scalar(argument.items[0])
    return not isinstance(argument, Value) or argument.count is None


def _as_vector(argument: Any) -> Any:
    if isinstance(argument, Packed):
        return argument.vector
    if not isinstance(argument, Unrolled):
        return argument
    vector = argument.items[0].spread(len(argument))
    for lane, item in enumerate(argument.items[1:], 1):
        vector = vector.with_lane(lane, item)
    return vector
