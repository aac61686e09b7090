"""A model's inputs: checked when they are given, and made up when they are not."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxrt.dtypes import Array
from nxrt.errors import NxrtError
from nxrt.tools.document import shape_text

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_DEFAULT_SIZE = 64


class InputError(NxrtError, ValueError):
    """A model, a file or an input that a tool cannot use."""


@dataclass(frozen=True)
class Declared:
    name: str
    type: str
    """As ORT spells it, such as `tensor(float)`."""
    shape: tuple[int | str | None, ...] | None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None for anything but a tensor that NumPy has a type for."""
        found = re.fullmatch(r"tensor\((bool|float|float16|double|u?int(8|16|32|64))\)", self.type)
        return np.dtype(_NUMPY_NAMES.get(found[1], found[1])) if found else None

    def label(self, axis: int) -> str:
        """The name by which `dims` sets a size."""
        size = (self.shape or ())[axis]
        return size if isinstance(size, str) else f"{self.name}[{axis}]"


def complete(
    session: Any, feeds: Mapping[str, Any] | None, dims: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """`feeds`, checked against the session's inputs, plus seeded values for those left out."""
    required, optional = (
        # ORT shows an unknown rank as a scalar's.
        {x.name: Declared(x.name, x.type, tuple(x.shape) or None) for x in found}
        for found in (session.get_inputs(), session.get_overridable_initializers())
    )
    inputs, sizes = required | optional, dict(dims or {})
    _check_dims(sizes, list(required.values()))
    given = {}
    for name, value in (feeds or {}).items():
        if name not in inputs:
            known = ", ".join(map(repr, required)) or "none"
            raise InputError(f"the model has no input {name!r}; its inputs are {known}")
        given[name] = _checked(inputs[name], value, sizes)
    missing = [declared for name, declared in required.items() if name not in given]
    generator = np.random.default_rng(0)
    return given | {declared.name: _draw(declared, sizes, generator) for declared in missing}


def summary(feeds: Mapping[str, Any]) -> str:
    arrays = (f"{name} {shape_text(getattr(x, 'shape', None))}" for name, x in feeds.items())
    return ", ".join(arrays) or "none"


def random_array(shape: tuple[int, ...], dtype: np.dtype[Any], generator: Any) -> Array:
    """Integers are 0 or 1, which suits an index into nearly any table."""
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    high = 256 if dtype == np.uint8 else 2
    return np.asarray(generator.integers(0, high, shape)).astype(dtype)


def _check_dims(dims: Mapping[str, int], inputs: list[Declared]) -> None:
    free = dict.fromkeys(
        declared.label(axis)
        for declared in inputs
        for axis, size in enumerate(declared.shape or ())
        if not isinstance(size, int)
    )
    for name, size in dims.items():
        if name not in free:
            known = ", ".join(map(repr, free)) or "none"
            raise InputError(f"the model has no dimension {name!r}; its free ones are {known}")
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"the dimension {name!r} must be a whole number, not {size!r}")


def _checked(declared: Declared, value: Any, sizes: dict[str, int]) -> Any:
    """Adds to `sizes` the free dimensions that the value settles."""
    if declared.dtype is None:
        return value
    where = f"the input {declared.name!r}"
    array = np.asarray(value)
    if array.dtype.newbyteorder("=") != declared.dtype:
        raise InputError(f"{where} must be {declared.dtype}, not {array.dtype}")
    shape = array.shape if declared.shape is None else declared.shape
    if len(shape) != array.ndim or any(
        isinstance(size, int) and size != fed for size, fed in zip(shape, array.shape, strict=True)
    ):
        raise InputError(
            f"{where} must have shape {shape_text(shape)}, not {shape_text(array.shape)}"
        )
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            sizes.setdefault(declared.label(axis), array.shape[axis])
    # ORT would read another byte order as its own.
    return np.asarray(array, declared.dtype, order="C")


def _draw(declared: Declared, sizes: dict[str, int], generator: Any) -> Array:
    if declared.dtype is None:
        raise InputError(f"cannot generate {declared.name!r}, a {declared.type}: supply it")
    sizes_declared = declared.shape or ()
    shape = tuple(
        size
        if isinstance(size, int)
        else sizes.setdefault(
            declared.label(axis), 1 if axis == 0 and len(sizes_declared) > 1 else _DEFAULT_SIZE
        )
        for axis, size in enumerate(sizes_declared)
    )
    try:
        if "mask" in declared.name.lower() or (declared.dtype.kind == "f" and shape in ((), (1,))):
            # A lone float is mostly a scale or a rate, which must be positive.
            return np.ones(shape, declared.dtype)
        return random_array(shape, declared.dtype, generator)
    except (MemoryError, ValueError):
        raise InputError(f"{declared.name!r} {shape_text(shape)} does not fit in memory") from None
