"""A model's inputs: checked when they are given, and made up when they are not."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nxrt.dtypes import Array
from nxrt.tools.models import InputError
from nxrt.tools.report.wording import one_line, shape_text, type_text

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_DEFAULT_SIZE = 64


@dataclass(frozen=True)
class FromFile:
    """Stands for an input's name in the feeds, for a file that was given without one."""

    path: str
    stored_name: str = ""

    @property
    def number(self) -> int | None:
        """ONNX's test data sets number their files."""
        found = re.fullmatch(r"input_([0-9]{1,9})", Path(self.path).stem)
        return int(found[1]) if found else None

    def name_among(self, known: Collection[str]) -> str | None:
        return next((x for x in (self.stored_name, Path(self.path).stem) if x in known), None)

    def choose(self, required: list[str], known: Collection[str], by_number: bool) -> str:
        """The input that the file is for. With `by_number`, `input_N` is a position, not a name."""
        if self.stored_name in known:
            return self.stored_name
        if by_number and self.number is not None and self.number < len(required):
            return required[self.number]
        if name := self.name_among(known):
            return name
        if len(required) == 1:
            return required[0]
        raise InputError(
            f"cannot tell which input {self.path!r} is: write NAME={self.path}, "
            f"where the model's inputs are {_listed(required)}"
        )


@dataclass(frozen=True)
class Encoded:
    """A .pb file that holds no tensor. It is decoded once the input's type is known."""

    path: str
    content: bytes

    def decode(self, kind: str) -> Any:
        import onnx
        from google.protobuf.message import DecodeError

        helper = onnx.numpy_helper
        with contextlib.suppress(DecodeError, LookupError, TypeError, ValueError, OSError):
            if kind.startswith("seq"):
                return helper.to_list(onnx.SequenceProto.FromString(self.content))
            if kind.startswith("optional"):
                return helper.to_optional(onnx.OptionalProto.FromString(self.content))
            if kind.startswith("map"):
                pairs = helper.to_dict(onnx.MapProto.FromString(self.content)).items()
                return {k.decode() if isinstance(k, bytes) else k: x.item() for k, x in pairs}
        wanted = "tensor" if kind.startswith("tensor") else kind
        raise InputError(f"the input file {self.path!r} does not hold a whole ONNX {wanted}")


@dataclass(frozen=True)
class Inputs:
    values: dict[str, Any]
    generated: list[str]
    sizes: dict[str, int]
    """Of the free dimensions, by name."""

    def __str__(self) -> str:
        shown = [
            f"{name} {shape_text(x.shape) if isinstance(x, np.ndarray) else f'({type_text(x)})'}"
            + " (generated)" * (name in self.generated and len(self.generated) < len(self.values))
            for name, x in self.values.items()
        ]
        text = ", ".join(shown[:8]) + ", …" * (len(shown) > 8) or "none"
        return text + ", generated" * (0 < len(self.generated) == len(self.values))

    def run(self, session: Any) -> list[Any]:
        try:
            return list(session.run(None, self.values))
        except Exception as error:
            if not self.generated:
                raise
            raise InputError(
                f"the model fails on these inputs: {self}. Supply real ones, or other sizes. "
                f"The cause: {one_line(str(error))}"
            ) from None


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

    @property
    def is_text(self) -> bool:
        return self.type == "tensor(string)"

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    def label(self, axis: int) -> str:
        """The key in `dims` for this axis: its symbolic name, or else such as `x[1]`."""
        size = (self.shape or ())[axis]
        return size if isinstance(size, str) else f"{self.name}[{axis}]"


def complete(
    session: Any, feeds: Mapping[Any, Any] | None, dims: Mapping[str, int] | None = None
) -> Inputs:
    """`feeds`, checked against the session's inputs, plus seeded values for those left out."""
    check_dims(session, dims or {})
    required = _declared(session.get_inputs())
    inputs, sizes = required | _declared(session.get_overridable_initializers()), dict(dims or {})
    given = {}
    # Keras names its inputs from input_1, and their test data sets count from input_0.
    numbered = (key for key in feeds or {} if isinstance(key, FromFile) and key.number is not None)
    by_number = not all(key.name_among(inputs) for key in numbered)
    for key, value in (feeds or {}).items():
        name = key.choose(list(required), inputs, by_number) if isinstance(key, FromFile) else key
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}; its inputs are {_listed(required)}")
        if name in given:
            raise InputError(f"the input {name!r} is given twice")
        given[name] = _checked(inputs[name], value, sizes, dims or {})
    generator = np.random.default_rng(0)
    wanted = (x for x in required.values() if not (x.name in given or x.is_optional))
    drawn = {declared.name: _draw(declared, sizes, generator) for declared in wanted}
    return Inputs(given | drawn, list(drawn), sizes)


def random_array(shape: tuple[int, ...], dtype: np.dtype[Any], generator: Any) -> Array:
    """Normal floats, or integers that are 0 or 1, and so valid indices into nearly any table."""
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype)
    high = 256 if dtype == np.uint8 else 2
    return np.asarray(generator.integers(0, high, shape)).astype(dtype)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _declared(inputs: Iterable[Any]) -> dict[str, Declared]:
    # ORT shows an unknown rank as a scalar's.
    return {x.name: Declared(x.name, x.type, tuple(x.shape) or None) for x in inputs}


def check_dims(session: Any, dims: Mapping[str, int]) -> None:
    free = dict.fromkeys(
        declared.label(axis)
        for declared in _declared(session.get_inputs()).values()
        for axis, size in enumerate(declared.shape or ())
        if not isinstance(size, int)
    )
    for name, size in dims.items():
        if name not in free:
            raise InputError(
                f"the model has no dimension {name!r}; its free ones are {_listed(free)}"
            )
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"the dimension {name!r} must be a whole number, not {size!r}")


def _checked(declared: Declared, value: Any, sizes: dict[str, int], dims: Mapping[str, int]) -> Any:
    """A given value, checked against its declaration. Its free dimensions are added to `sizes`."""
    if isinstance(value, Encoded):
        value = value.decode(declared.type)
    if declared.dtype is None and not declared.is_text:
        return value
    where = f"the input {declared.name!r}"
    array = np.asarray(value)
    if declared.is_text:
        if array.dtype.kind not in "OSTU":
            raise InputError(f"{where} must be strings, not {array.dtype}")
    elif array.dtype.newbyteorder("=") != declared.dtype:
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
            label, fed = declared.label(axis), array.shape[axis]
            if dims.get(label, fed) != fed:
                raise InputError(f"{where} has {label} = {fed}, not {dims[label]}")
            sizes.setdefault(label, fed)
    if declared.is_text:
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
        return np.array(texts, object).reshape(array.shape)
    # ORT would read another byte order as its own.
    return np.asarray(array, declared.dtype, order="C")


def _draw(declared: Declared, sizes: dict[str, int], generator: Any) -> Array:
    if declared.dtype is None and not declared.is_text:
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
        if declared.dtype is None:
            return np.asarray(generator.integers(0, 2, shape)).astype(str).astype(object)
        if "mask" in declared.name.lower() or (declared.dtype.kind == "f" and shape in ((), (1,))):
            # A lone float is mostly a scale or a rate, which must be positive.
            return np.ones(shape, declared.dtype)
        return random_array(shape, declared.dtype, generator)
    except (MemoryError, ValueError):
        raise InputError(f"{declared.name!r} {shape_text(shape)} does not fit in memory") from None
