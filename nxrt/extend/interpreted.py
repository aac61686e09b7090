"""Runs a user's function in the Python interpreter, as an oracle for its compiled form."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FrameType, SimpleNamespace
from typing import Any

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.extend.frozen import Frozen, thaw

MOST_LINES = 400_000
"""The interpreter gets through this many in about half a second."""
_UNWRITTEN = {4: 0x7FD5A5A5, 8: 0x7FFDA5A5_A5A5A5A5}
"""By the size of an element: a NaN with an odd payload, and an unlikely integer."""

Results = Sequence[tuple[DType, tuple[int, ...]]]


class TooSlow(BaseException):
    """The function ran more than `MOST_LINES` lines. Its `except Exception` must not catch this."""


def over_elements(
    function: Frozen, inputs: Sequence[Array | None], attributes: Mapping[str, Any], count: int
) -> list[Array]:
    """Calls it on each element of the broadcast inputs. It gives `count` results."""
    python = thaw(function, substitute=_like_compiled)
    shape = np.broadcast_shapes(*(x.shape for x in inputs if x is not None))
    if math.prod(shape) > MOST_LINES:
        raise TooSlow
    columns = [np.broadcast_to(np.array(None) if x is None else x, shape).flat for x in inputs]
    with _limited():
        rows = [python(*row, **attributes) for row in zip(*columns, strict=True)]
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    return [np.array([row[i] for row in rows], object).reshape(shape) for i in range(count)]


def over_arrays(
    function: Frozen,
    inputs: Sequence[Array | None],
    attributes: Mapping[str, Any],
    results: Results,
) -> list[Array]:
    """Calls it once, on outputs that are marked so as to show any element that it never sets."""
    outputs = [np.zeros(shape, dtype.storage) for dtype, shape in results]
    marked = {i: y.view(f"u{y.itemsize}") for i, y in enumerate(outputs) if y.itemsize >= 4}
    for bits in marked.values():
        bits.fill(_UNWRITTEN[bits.itemsize])
    python = thaw(function, substitute=_like_compiled)
    with _limited():
        python(*inputs, *outputs, **attributes)
    code = function.original.__code__
    for position, bits in marked.items():
        if count := np.count_nonzero(bits == _UNWRITTEN[bits.itemsize]):
            name = code.co_varnames[len(inputs) + position]
            raise Unwritten(
                f"{count:,} of the {bits.size:,} elements of {name} are never set, or are read "
                "before they are set: outputs start uninitialised"
            )
    return outputs


class Unwritten(Exception):
    """An output still has elements that the function did not set."""


@contextmanager
def _limited() -> Iterator[None]:
    lines = 0

    def count(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal lines
        if (lines := lines + (event == "line")) > MOST_LINES:
            raise TooSlow
        return count

    outer = sys.gettrace()
    with np.errstate(all="ignore"):
        sys.settrace(count)
        try:
            yield
        finally:
            sys.settrace(outer)


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math` that gives NaN or infinity, as compiled code does, and never raises."""
    name = function.__name__
    twin = getattr(np, {"pow": "power"}.get(name, name), None)

    @functools.wraps(function)
    def total(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = function(*arguments, **keywords)
        except (ValueError, OverflowError) as error:
            otherwise = math.nan if isinstance(error, ValueError) else math.inf
            result = twin(*map(float, arguments)) if isinstance(twin, np.ufunc) else otherwise
        return np.float64(result) if isinstance(result, float) else result

    return total


_TOTAL = {x: _total(x) for x in vars(math).values() if isinstance(x, BuiltinFunctionType)}
_MATH = SimpleNamespace(**vars(math) | {x.__name__: total for x, total in _TOTAL.items()})


def _like_compiled(value: Any) -> Any:
    if value is math:
        return _MATH
    return _TOTAL.get(value, value) if isinstance(value, BuiltinFunctionType) else value
