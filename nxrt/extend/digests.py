"""A hash of everything that Numba builds into a user's function, as a key for stored code.

It covers the bytecode and, recursively, the globals, closure values, defaults and helpers that the
function reads. It leaves out file names and absolute line numbers, so that a copy of the function
on another machine has the same key. Anything that it cannot cover raises `Uncovered`.
"""

from __future__ import annotations

import enum
import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from nxrt.extend.frozen import Frozen, FrozenModule, attributes_read, codes_in

_VERSIONED = {"builtins", "cmath", "heapq", "math", "numba", "numpy", "operator", "random"}
"""The libraries that Numba implements. The key holds their releases in place of their code."""
_NUMBA_SETTINGS = "BOUNDSCHECK", "DEBUG_JIT", "DEBUG_NRT", "DEBUGINFO", "ENABLE_PROFILING", "OPT"
_SCALARS = type(None), type(...), bool, int, str, bytes, range, slice


class Uncovered(Exception):
    """The code depends on something that no key can cover. The message says what."""


@dataclass(frozen=True)
class Digest:
    text: str
    codes: tuple[CodeType, ...]
    """The function and its helpers, in an order that is the same wherever `text` is."""
    uses: frozenset[object]
    """The same functions, and the name of each attribute and library function that they use."""


def digest_of(function: Frozen, *others: object) -> Digest:
    """The key of `function`, and of any other values that shape its code."""
    walk = _Walk()
    form = sys.implementation.cache_tag, np.__version__, walk.forms((function, *others), ())
    codes = tuple(x.original.__code__ for x in walk.seen if isinstance(x, Frozen))
    found = Digest(hashlib.sha256(ascii(form).encode()).hexdigest(), codes, frozenset(walk.uses))
    check_numba(found)
    return found


def data_form(values: Iterable[object]) -> object:
    """Numbers, strings, tuples and arrays, in a form whose `repr` is exact."""
    return _Walk().forms(values, ())


def check_numba(digest: Digest) -> None:
    """Raises if a setting or an `@overload` changes what Numba makes of the function."""
    changed = [name for name in _NUMBA_SETTINGS if f"NUMBA_{name}" in os.environ]
    extended: set[str] = set()
    if "numba" in sys.modules:
        from nxrt import numba_private

        changed += numba_private.debug_settings()
        extended = numba_private.extended(digest.uses)
    if changed:
        raise Uncovered(f"Numba's setting {changed[0]} is on")
    if extended:
        raise Uncovered(f"{min(extended)} has an implementation from numba.extending")


class _Walk:
    """Turns values into nested tuples of strings and numbers, which are equal in every process."""

    def __init__(self) -> None:
        self.seen: list[object] = []
        self.uses: set[object] = set()

    def forms(self, values: Iterable[object], attributes: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self._form(value, attributes) for value in values)

    def _form(self, value: Any, attributes: Iterable[str]) -> Any:
        """`attributes` are those that the enclosing function may read from a library's module."""
        kind = type(value)
        if isinstance(value, Frozen | FrozenModule):
            if value in self.seen:
                return "seen", self.seen.index(value)
            self.seen.append(value)
            if isinstance(value, Frozen):
                return self._function(value)
            return "module", self.forms(value.names.items(), attributes)
        if kind in _SCALARS:
            return repr(value)
        if kind in (float, complex):
            return kind.__name__, np.array(value).tobytes()  # `repr` would drop a NaN's sign.
        if isinstance(value, tuple):
            return kind.__name__, getattr(value, "_fields", ()), self.forms(value, attributes)
        if kind in (set, frozenset):
            return "set", sorted(map(ascii, self.forms(value, attributes)))
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).digest()
            return kind.__name__, repr(value.dtype), value.shape, value.strides, content
        if kind is CodeType:
            return self._code(value)
        if isinstance(value, enum.Enum):
            return value.name, self._form(kind, attributes)
        if isinstance(value, enum.EnumType):
            members: Any = value.__members__.items()
            bases = [base.__name__ for base in value.__mro__]
            return bases, self.forms(((name, x.value) for name, x in members), attributes)
        return self._named(value, attributes)

    def _function(self, frozen: Frozen) -> Any:
        code = frozen.original.__code__
        options: tuple[Any, ...] = ()
        self.uses.update((frozen.original,), *(x.co_names for x in codes_in(code)))
        if frozen.dispatcher is not None:
            from nxrt import numba_private

            given = numba_private.jit_options(frozen.dispatcher)
            given["locals"] = sorted(map(str, given["locals"].items()))
            given["signatures"] = list(
                map(str, numba_private.fixed_signatures(frozen.dispatcher) or ())
            )
            options = tuple(
                (k, tuple(x) if type(x) is list else x) for k, x in sorted(given.items())
            )
        named = *frozen.names.items(), *frozen.keyword_defaults.items()
        parts = code, options, named, tuple(frozen.cells), frozen.defaults
        return "function", self.forms(parts, sorted(attributes_read(code)))

    def _code(self, code: CodeType) -> Any:
        lines = [(start, line and line - code.co_firstlineno) for start, _, line in code.co_lines()]
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        body = code.co_code, code.co_exceptiontable, self.forms(code.co_consts, ())
        return body, counts, names, lines

    def _named(self, value: Any, attributes: Iterable[str]) -> Any:
        """A library's module, function or type, or a user's exception class."""
        if isinstance(value, ModuleType) and _is_versioned(value.__name__):
            read = [name for name in attributes if name in dir(value)]
            inner = (
                self._form(getattr(value, name), [x for x in attributes if x != name])
                for name in read
            )
            return value.__name__, read, *inner
        if isinstance(value, np.dtype) or _is_numba_type(value):
            return type(value).__name__, repr(value)
        name = getattr(value, "__name__", None)
        if isinstance(name, str):
            self.uses.add(name)
            for module in str(getattr(value, "__module__", "")), "numpy", "random", "numpy.random":
                if _is_versioned(module) and getattr(sys.modules.get(module), name, None) is value:
                    return module, name
            if isinstance(value, type) and _is_plain_exception(value):
                return [(base.__module__, base.__qualname__) for base in value.__mro__]
        raise Uncovered(f"it reads {name or 'an object'}, of the type {type(value).__name__}")


def _is_versioned(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _VERSIONED


def _is_numba_type(value: object) -> bool:
    numba = sys.modules.get("numba")
    return numba is not None and isinstance(value, numba.types.Number | numba.types.Boolean)


def _is_plain_exception(kind: type) -> bool:
    """Numba may pickle the class into the code, where a method of the user's could go stale."""
    own = (x for base in kind.__mro__ if base.__module__ != "builtins" for x in vars(base).values())
    return issubclass(kind, BaseException) and not any(map(callable, own))
