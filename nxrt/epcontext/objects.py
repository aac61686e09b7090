"""nxrt's own dataclasses and enums as JSON. Only the release that wrote them reads them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

_CONTAINERS = {kind.__name__: kind for kind in (list, frozenset)}


class Unstorable(Exception):
    """A value is not plain data."""


def encode(value: object, special: Callable[[object], Any]) -> Any:
    """Gives JSON data. The hook `special` gives `{tag: content}`, or None for the default."""
    inner = functools.partial(encode, special=special)
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is tuple:
        return list(map(inner, value))
    if (taken := special(value)) is not None:
        return taken
    if isinstance(value, np.generic):
        return {"scalar": [value.dtype.str, value.tobytes().hex()]}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, list | frozenset):
        return {type(value).__name__: list(map(inner, value))}
    if isinstance(value, dict):
        return {"dict": list(map(inner, value.items()))}
    if isinstance(value, Enum):
        return {"enum": [_name_of(type(value)), value.name]}
    if dataclasses.is_dataclass(value) and all(f.init for f in dataclasses.fields(value)):
        fields = {f.name: inner(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"object": [_name_of(type(value)), fields]}
    raise Unstorable(f"a {type(value).__name__}")


def decode(stored: Any, special: Mapping[str, Callable[[Any], object]]) -> Any:
    inner = functools.partial(decode, special=special)
    if type(stored) is list:
        return tuple(map(inner, stored))
    if type(stored) is not dict:
        return stored
    [(tag, content)] = stored.items()
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](map(inner, content))
    match tag:
        case "scalar":
            return np.frombuffer(bytes.fromhex(content[1]), content[0])[0]
        case "float":
            return float.fromhex(content)
        case "dict":
            return dict(map(inner, content))
        case "enum":
            return _class_named(content[0])[content[1]]
        case "object":
            fields = {name: inner(value) for name, value in content[1].items()}
            return _class_named(content[0])(**fields)
    return special[tag](content)


def _name_of(kind: type) -> str:
    if not kind.__module__.startswith("nxrt.") or "." in kind.__qualname__:
        raise Unstorable(f"a {kind.__qualname__}")
    return f"{kind.__module__}:{kind.__name__}"


def _class_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if module.startswith("nxrt."):
        try:
            kind: Any = getattr(importlib.import_module(module), attribute)
        except ImportError as error:
            raise ValueError(error) from None
        if kind.__module__ == module and (issubclass(kind, Enum) or dataclasses.is_dataclass(kind)):
            return kind
    raise ValueError(f"{name} is not one of nxrt's data types")
