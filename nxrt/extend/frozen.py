"""Copies a function together with the globals, closure values and helpers that it reads."""

from __future__ import annotations

import copy
import dis
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"numba", "numpy", "scipy"}


@dataclass(eq=False)
class Frozen:
    """A function, with a copy of each global, closure value and default that it reads."""

    original: FunctionType
    dispatcher: Any
    """Numba's wrapper around the function, if it had one."""
    names: dict[str, Any] = field(default_factory=dict)
    cells: list[Any] = field(default_factory=list)
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        code = self.original.__code__
        return f"{code.co_name} ({code.co_filename}, line {code.co_firstlineno})"


@dataclass(eq=False)
class FrozenModule:
    """The attributes of a user's module that a function may read."""

    name: str
    names: dict[str, Any]


def python_function(value: object) -> Any:
    """The function under a decorator of Numba's or nxrt's. Any other value is returned as it is."""
    if type(value).__module__.partition(".")[0] in ("numba", "nxrt"):
        return getattr(value, "py_func", value)
    return value


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of each function or comprehension nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _operands(code: CodeType, *opnames: str) -> frozenset[str]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname in opnames)


def attributes_read(code: CodeType) -> frozenset[str]:
    return _operands(code, "LOAD_ATTR", "LOAD_METHOD")


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_data(value: object) -> bool:
    return isinstance(value, int | float | str | tuple | list | dict | np.ndarray | np.generic)


class _Freezer:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Any] = {}

    def function(self, wrapped: Any) -> Frozen:
        if id(wrapped) in self._seen:
            return self._seen[id(wrapped)]  # type: ignore[no-any-return]
        function = python_function(wrapped)
        dispatcher = wrapped if hasattr(wrapped, "inspect_types") else None
        frozen = self._seen[id(wrapped)] = Frozen(function, dispatcher)
        read = _operands(function.__code__, "LOAD_GLOBAL") & function.__globals__.keys()
        used = attributes_read(function.__code__)
        frozen.names = {name: self.value(function.__globals__[name], used) for name in sorted(read)}
        frozen.cells = [self.value(x.cell_contents, used) for x in function.__closure__ or ()]
        frozen.defaults = tuple(self.value(x, used) for x in function.__defaults__ or ())
        keywords = function.__kwdefaults__ or {}
        frozen.keyword_defaults = {name: self.value(keywords[name], used) for name in keywords}
        return frozen

    def value(self, value: Any, attributes: frozenset[str]) -> Any:
        if isinstance(function := python_function(value), FunctionType):
            return value if _is_library(function.__module__) else self.function(value)
        if isinstance(value, ModuleType):
            return value if _is_library(value.__name__) else self._module(value, attributes)
        if type(value) is tuple:
            return tuple(self.value(item, attributes) for item in value)
        if type(value) is type and not _is_library(value.__module__):
            # A class that holds settings: a subclass keeps their present values.
            names = [x for x in attributes & vars(value).keys() if _is_data(vars(value)[x])]
            held = {name: copy.deepcopy(getattr(value, name)) for name in names}
            return type(value.__name__, (value,), held) if held else value
        if callable(value) and _is_library(type(value).__module__):
            return value
        try:
            return copy.deepcopy(value)
        except (TypeError, ValueError):  # A handle, such as a function of a C library.
            return value

    def _module(self, module: ModuleType, attributes: frozenset[str]) -> Any:
        if (module, attributes) not in self._seen:
            frozen = self._seen[module, attributes] = FrozenModule(module.__name__, {})
            for name in sorted(attributes):
                if hasattr(module, name):
                    frozen.names[name] = self.value(getattr(module, name), attributes)
        return self._seen[module, attributes]


def freeze(function: Any) -> Frozen:
    return _Freezer().function(function)


class _Itself:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other._value is self._value


def fingerprint(value: Any, seen: list[object] | None = None) -> Any:
    """A key for this process's caches. Objects of unknown types compare by identity."""
    seen = [] if seen is None else seen
    if isinstance(value, Frozen | FrozenModule):
        if value in seen:
            return "seen", seen.index(value)
        seen.append(value)
        if isinstance(value, FrozenModule):
            return value.name, fingerprint(value.names, seen)
        code, parts = value.original.__code__, (*value.cells, *value.defaults)
        read = fingerprint((value.names, value.keyword_defaults, parts), seen)
        return code, code.co_filename, _Itself(value.dispatcher), read
    if isinstance(value, dict):
        return dict, fingerprint(tuple(value.items()), seen)
    if isinstance(value, tuple):
        return type(value), *(fingerprint(item, seen) for item in value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return type(value), value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, bool | int | float | complex | str | bytes):
        return type(value), repr(value)
    return _Itself(value)


def thaw(
    root: Frozen,
    wrap: Callable[[Frozen, FunctionType], Any] = lambda frozen, function: function,
    substitute: Callable[[Any], Any] = lambda value: value,
    builtins: dict[str, Any] | None = None,
) -> Any:
    """Builds a callable from the copy. `wrap` maps each function, and `substitute` the rest."""
    built: dict[object, Any] = {}

    def value(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(value, item))
        if not isinstance(item, Frozen | FrozenModule):
            return substitute(item)
        if item not in built:
            (function if isinstance(item, Frozen) else module)(item)
        return built[item]

    def module(frozen: Any) -> None:
        built[frozen] = ModuleType(frozen.name)
        vars(built[frozen]).update({name: value(item) for name, item in frozen.names.items()})

    def function(frozen: Any) -> None:
        names = {"__name__": frozen.original.__module__, **(builtins or {})}
        cells = tuple(CellType() for _ in frozen.cells)
        made = FunctionType(frozen.original.__code__, names, None, value(frozen.defaults), cells)
        made.__kwdefaults__ = {name: value(x) for name, x in frozen.keyword_defaults.items()}
        built[frozen] = wrap(frozen, made)
        names.update({name: value(item) for name, item in frozen.names.items()})
        for cell, item in zip(cells, frozen.cells, strict=True):
            cell.cell_contents = value(item)

    return value(root)
