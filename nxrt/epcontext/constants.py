"""Stores each constant once, in its packed layout, with tables that let any release unpack it.

Element `(i, j, ...)` lies at `offsets[0][i] + offsets[1][j] + ...`. That describes panels,
transposes and padding without naming the code that made them.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nxrt.dtypes import Array, DType
from nxrt.epcontext.archive import Archive, Writer, bytes_of
from nxrt.graph import Initializer

if TYPE_CHECKING:
    from nxrt.compiler.weights import Holder

_GATHERED_AT_ONCE = 1 << 18
_OFFSET = np.dtype("<i8")


class ConstantWriter:
    def __init__(self, archive: Writer, lent: Sequence[Initializer] = ()) -> None:
        """The reader will have the `lent` constants already: they are numbered, not written."""
        self._archive, self._first = archive, len(lent)
        self.entries: list[dict[str, Any]] = []
        self._numbers: dict[object, int] = {each: number for number, each in enumerate(lent)}

    def add(self, constant: Initializer, holder: Holder | None = None) -> int:
        """Gives the constant's number. Writes `holder`'s packed array, if offsets describe it."""
        if constant not in self._numbers:
            values = bytes_of(constant.read())
            key = constant.dtype, constant.shape, hashlib.sha256(values).digest()
            if key not in self._numbers:
                self._numbers[key] = self._first + len(self.entries)
                self.entries.append(self._write(constant, values, holder))
            self._numbers[constant] = self._numbers[key]
        return self._numbers[constant]

    def _write(
        self, constant: Initializer, values: memoryview, holder: Holder | None
    ) -> dict[str, Any]:
        entry: dict[str, Any] = {"dtype": constant.dtype.value, "shape": list(constant.shape)}
        plain = np.frombuffer(values, np.uint8)
        if holder is not None and not _same_bits(holder.array, plain):
            offsets = _find_offsets(holder, constant)
            if offsets and _same_bits(_gather(holder.array.reshape(-1), offsets), plain):
                entry["offsets"] = [self._archive.add(table) for table in offsets]
                return entry | {"data": self._archive.add(holder.array)}
        return entry | {"data": self._archive.add(plain)}


def _same_bits(array: Array, plain: Array) -> bool:
    own = np.frombuffer(bytes_of(array), np.uint8)
    return own.size == plain.size and (
        own.ctypes.data == plain.ctypes.data or np.array_equal(own, plain)
    )


def _find_offsets(holder: Holder, constant: Initializer) -> list[Array] | None:
    """Guesses the offset tables by unpacking `arange(size)`. The caller verifies the guess."""
    array, rank = holder.array, len(constant.shape)
    if array.dtype != constant.dtype.storage or 0 in constant.shape:
        return None
    positions = np.arange(array.size, dtype=np.min_scalar_type(array.size)).reshape(array.shape)
    try:
        positions = holder.recover(positions)
    except (TypeError, ValueError):  # The packing does more than move elements.
        return None
    if positions.shape != constant.shape or positions.dtype.kind != "u" or not rank:
        return None
    origin = int(positions[(0,) * rank])
    tables = [
        np.moveaxis(positions, axis, -1)[(0,) * (rank - 1)].astype(_OFFSET) - origin
        for axis in range(rank)
    ]
    tables[0] += origin
    return tables if _lie_within(tables, array.size) else None


def _lie_within(offsets: list[Array], size: int) -> bool:
    lowest = sum(int(table.min()) for table in offsets)
    return lowest >= 0 and sum(int(table.max()) for table in offsets) < size


def _gather(elements: Array, offsets: list[Array]) -> Array:
    first, *others = offsets
    row = functools.reduce(np.add.outer, others, np.zeros((), _OFFSET))
    values = np.empty((first.size, *row.shape), elements.dtype)
    step = max(_GATHERED_AT_ONCE // row.size, 1)
    for start in range(0, first.size, step):
        rows = slice(start, start + step)
        values[rows] = elements[np.add.outer(first[rows], row)]
    return values


def read_constant(archive: Archive, entry: dict[str, Any]) -> Initializer:
    dtype, shape = DType(entry["dtype"]), tuple(entry["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"a constant has the shape {shape}")
    elements = archive.blob(entry["data"]).view(dtype.storage)
    if "offsets" not in entry:
        values = elements.reshape(shape)
        return Initializer(dtype, shape, lambda: values)
    offsets = [archive.blob(span).view(_OFFSET) for span in entry["offsets"]]
    if not (
        shape
        and tuple(table.size for table in offsets) == shape
        and math.prod(shape) <= elements.size
        and _lie_within(offsets, elements.size)
    ):
        raise ValueError("a constant's offsets do not fit its shape or its data")
    return Initializer(dtype, shape, functools.partial(_gather, elements, offsets))
