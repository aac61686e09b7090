"""Constant folding and packing. A partition's variants share the results."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Protocol, cast

import numpy as np

from nxrt.compiler.arena import Arena as Arena
from nxrt.dtypes import Array
from nxrt.errors import Decline, NxrtError
from nxrt.graph import Initializer
from nxrt.primitives.evaluate import can_compute, evaluate
from nxrt.primitives.tensor import Buffered, Constant, Fill, Reshape, Tensor, Tied, View, walk
from nxrt.primitives.views import fixed_shape, is_fixed, is_rearrangement, permutation

_FREE_GROWTH = 1 << 20
"""Above this many elements, a tensor is folded only if it is no larger than its sources."""
_LINKS = "inputs", "origin"


class Packing(Hashable, Protocol):
    """A layout for a constant. Equal packings give equal results.

    A compiled model names a packing by its class and fields, so make it a frozen dataclass of
    numbers, strings, dtypes and tuples, in a module under `nxrt.compiler`.
    """

    def pack(self, values: Array, arena: Arena) -> Array: ...

    @property
    def unpack(self) -> Callable[[Array, tuple[int, ...]], Array] | None:
        """Gives back the values, from their packed form and shape. None if the packing is lossy."""


@dataclass(frozen=True)
class RowMajor:
    def pack(self, values: Array, arena: Arena) -> Array:
        packed = arena.zeros(values.shape, values.dtype)
        packed[...] = values
        return packed

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        return packed.reshape(shape)


ROW_MAJOR = RowMajor()


class Prepacked(Tensor):
    """A constant in a packed layout, for a reader that is not a product. It has that shape."""

    packing: Packing


def constant_keys(order: list[Tensor]) -> dict[Tensor, str]:
    """The tensors to constant-fold, each with a hash of the expression that computes it."""
    keys: dict[Tensor, str] = {}
    held: dict[Tensor, int] = {}
    for tensor in order:
        can_fold = isinstance(tensor, Prepacked) or can_compute(tensor)
        if not (all(x in keys for x in tensor.inputs) and can_fold and is_fixed(tensor)):
            continue
        size = cast(int, tensor.size)
        source_size = sum(held[source] for source in tensor.inputs)
        if isinstance(tensor, Constant):
            keys[tensor], held[tensor] = tensor.key, size
            continue
        largest = max(cast(int, x.size) for x in (tensor, *tensor.inputs))
        if isinstance(tensor, View | Reshape | Fill):
            held[tensor] = source_size
        elif isinstance(tensor, Prepacked) or largest <= max(source_size, _FREE_GROWTH):
            held[tensor] = size
        else:
            continue
        own = [getattr(tensor, f.name) for f in fields(tensor) if f.name not in _LINKS]
        recipe = type(tensor).__name__, own, [keys[source] for source in tensor.inputs]
        keys[tensor] = hashlib.sha256(repr(recipe).encode()).hexdigest()
    return keys


@dataclass(frozen=True)
class Packed:
    array: Array
    tensor: Tensor | None = None
    """What was packed, unless the array came from a compiled model."""


@dataclass(frozen=True)
class Holder:
    """A packed array, with the function that recovers the original initializer from it."""

    array: Array
    recover: Callable[[Array], Array]

    def read(self) -> Array:
        return self.recover(self.array)


class Weights:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.entries: dict[tuple[str, Packing], Packed] = {}
        self.holders: dict[Initializer, Holder] = {}

    def packed(self, tensor: Tensor, key: str, packing: Packing = ROW_MAJOR) -> Array:
        if isinstance(inner := _unwrapped(tensor), Prepacked):
            source = inner.source
            return self.packed(source, constant_keys(walk([source]))[source], inner.packing)
        if (key, packing) not in self.entries:
            array = _shared(tensor) if packing == ROW_MAJOR else None
            if array is None:
                array = packing.pack(_evaluated(tensor), self._arena)
            self.entries[key, packing] = Packed(array, tensor)
            self._remember_source(tensor, array, packing)
        return self.entries[key, packing].array

    def _remember_source(self, tensor: Tensor, packed: Array, packing: Packing) -> None:
        """If `packed` holds a whole initializer, it can stand in for the original bytes."""
        unpack, shape = packing.unpack, fixed_shape(tensor) or ()
        if unpack is None:
            return
        if isinstance(tensor, Tied):
            for twin in tensor.inputs:
                self._remember_source(twin, packed, packing)
        undo: list[tuple[tuple[int, ...] | None, tuple[int, ...]]] = []
        while is_rearrangement(tensor):
            order = None if isinstance(tensor, Reshape | Buffered) else permutation(tensor)
            tensor = tensor.source
            undo.append((order, fixed_shape(tensor) or ()))

        def recover(array: Array) -> Array:
            values = unpack(array, shape)
            for order, source_shape in undo:
                if order:
                    values = values.squeeze().transpose(np.argsort(order))
                values = values.reshape(source_shape)
            return values

        is_plain = packing == ROW_MAJOR
        if isinstance(tensor, Constant) and (is_plain or tensor.data not in self.holders):
            self.holders[tensor.data] = Holder(packed, recover)

    def keep(self, initializer: Initializer) -> None:
        """Make an initializer outlive ORT's copy, without holding its bytes twice."""
        if initializer not in self.holders:
            share = initializer.share
            array = share() if share else ROW_MAJOR.pack(initializer.read(), self._arena)
            self.holders[initializer] = Holder(array, np.asarray)
        holder = self.holders[initializer]
        initializer.read = holder.read
        if initializer.share:
            initializer.share = holder.read if holder.recover is np.asarray else None

    def hand_over(self, reader_of: Callable[[Array], Callable[[], Array] | None]) -> None:
        """Drops the packed arrays, which a device has copied. A later variant packs them anew.

        `reader_of` gives a function that copies an array back, or None if the device lacks it.
        """
        self.entries.clear()
        for initializer, holder in list(self.holders.items()):
            if not initializer.share and (read := reader_of(holder.array)):
                initializer.read = functools.partial(_recovered, holder.recover, read)
                del self.holders[initializer]


def _recovered(recover: Callable[[Array], Array], read: Callable[[], Array]) -> Array:
    return recover(read())


def _evaluated(tensor: Tensor) -> Array:
    try:
        return evaluate(tensor)
    except Decline as error:
        raise NxrtError(f"{tensor.origin.label if tensor.origin else ''}: {error}") from None


def _unwrapped(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Reshape | Buffered):
        tensor = tensor.source
    return tensor


def _shared(tensor: Tensor) -> Array | None:
    """The tensor's elements without a copy, if their memory lasts, as a mapped file's does."""
    if isinstance(source := _unwrapped(tensor), Constant) and source.data.share:
        return source.data.share().reshape(cast(tuple[int, ...], tensor.shape))
    return None
