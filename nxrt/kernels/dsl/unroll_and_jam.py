"""Register blocking: a few turns of a loop at once, written as if they were one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nxrt.kernels.dsl.values import Value


class Unrolled:
    """One value or pointer for each turn of a blocked loop."""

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
    """Evenly spaced counters or pointers. A step of 1 lets them be read as one vector."""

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
    """Scalars that sit in the lanes of one vector, so that arithmetic takes them together."""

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
    """`for_each`, for a function that treats the lanes of a vector separately."""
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
