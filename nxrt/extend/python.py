"""The decorators `nxrt.elementwise` and `nxrt.kernel`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import pickle
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from nxrt.custom_ops import Extension, Schema
from nxrt.dtypes import DType
from nxrt.extend.digests import Uncovered, digest_of
from nxrt.extend.frozen import freeze, python_function
from nxrt.graph import UserLowering

_TYPES = {str(dtype): dtype for dtype in DType if not dtype.is_float8}
_Parameter = inspect.Parameter


class PythonOp(Extension):
    """A decorated function. It can still be called, and it registers itself when unpickled."""

    def __init__(
        self, function: Any, schema: Schema, settings: Mapping[str, Any], reference: Any = None
    ) -> None:
        self.py_func = python_function(function)
        functools.update_wrapper(self, self.py_func, updated=())
        self._function, self._schema, self._settings = function, schema, settings
        self._reference = reference
        self._register()

    def __call__(self, *arguments: Any, **attributes: Any) -> Any:
        return self.py_func(*arguments, **attributes)

    def __repr__(self) -> str:
        return f"<nxrt op {self._schema.name}: {self.py_func.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from nxrt.numba_private import pickle_by_value

        try:
            reference = pickle_by_value(self._reference)
        except Exception:  # A worker needs no reference in order to run the op.
            reference = pickle.dumps(None)
        definition = pickle_by_value((self._function, self._schema, self._settings))
        return _arrive, (definition, reference)

    @property
    def _inputs(self) -> tuple[str, ...]:
        return tuple(self.py_func.__code__.co_varnames[: self._schema.input_count])

    @property
    def _required_inputs(self) -> tuple[str, ...]:
        positional = self.py_func.__code__.co_argcount
        return self._inputs[: max(positional - len(self.py_func.__defaults__ or ()), 1)]

    def _define_as(self, domain: str, op_type: str) -> PythonOp:
        schema = dataclasses.replace(self._schema, domain=domain, op_type=op_type)
        return PythonOp(self._function, schema, self._settings, self._reference)

    def _digest(self) -> str:
        try:
            form = repr(self._schema), self._settings.get("parallel")
            return digest_of(freeze(self._function), form).text
        except Uncovered:
            return ""

    def _for_session(self, shared: dict[Hashable, Any]) -> UserLowering:
        from nxrt.extend import lowerings

        kind = lowerings.OverArrays if "shape" in self._settings else lowerings.OverElements
        return kind(self._function, self._schema, **self._settings)


def _arrive(definition: bytes, reference: bytes) -> PythonOp:
    op = PythonOp(*pickle.loads(definition))
    with contextlib.suppress(ImportError):  # Nor does it need the reference's libraries.
        op._reference = pickle.loads(reference)
    return op


def elementwise(
    domain: str,
    op_type: str,
    *,
    dtypes: Any = None,
    accepts: Any = None,
    reference: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], PythonOp]:
    """Defines an op by a function of numbers. It broadcasts, and fuses with its neighbours.

    Positional parameters are inputs, and keyword-only ones are attributes. `dtypes` is the
    output's type, or a list for several outputs; None is the type of the first input.
    `accepts` limits the types of the first input. `reference` is a NumPy function for `nxrt.check`:
    it takes the inputs as arrays and any attributes that it names, and returns the outputs.
    """
    return _decorator(domain, op_type, dtypes, accepts, reference, {})


def kernel(
    domain: str,
    op_type: str,
    *,
    shape: Callable[..., Any] | None = None,
    dtypes: Any = None,
    accepts: Any = None,
    parallel: bool | str | Collection[str] = False,
    reference: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], PythonOp]:
    """Defines an op by a function over arrays that Numba can compile.

    The function takes the inputs, then the outputs to fill, then keyword-only attributes.
    `shape` takes the inputs' shapes and any of the attributes, and gives the output's shape, or
    one for each output; by default that is the first input's. With `parallel`, threads share out
    the first axis of the outputs and of the inputs that it names. `True` finds those inputs in the
    function's code, and uses one thread if it cannot. For the rest, see `elementwise`.
    """
    if not (shape is None or isinstance(python_function(shape), FunctionType)):
        raise TypeError(f"shape must be a function of the inputs' shapes, not {shape!r}")
    names = [parallel] if isinstance(parallel, str) else parallel
    sliced = tuple(names) if isinstance(names, Collection) else bool(names)
    return _decorator(
        domain, op_type, dtypes, accepts, reference, {"shape": shape, "parallel": sliced}
    )


def _decorator(
    domain: str,
    op_type: str,
    dtypes: Any,
    accepts: Any,
    reference: Any,
    settings: Mapping[str, Any],
) -> Callable[[Callable[..., Any]], PythonOp]:
    if not (isinstance(domain, str) and isinstance(op_type, str) and op_type.isidentifier()):
        raise TypeError("give a domain and an op type, such as 'my.ops' and 'SoftClip'")
    if not (reference is None or callable(reference)):
        raise TypeError(f"reference must be a function of NumPy arrays, not {reference!r}")
    outputs = tuple(None if x is None else _dtype(x) for x in _listed(dtypes))
    accepted = None if accepts is None else frozenset(map(_dtype, _listed(accepts)))

    def decorate(function: Callable[..., Any]) -> PythonOp:
        count = _positional_count(function) - len(outputs) * ("shape" in settings)
        if count < 1:
            raise TypeError(
                f"{function.__name__} must take at least one input"
                + f", followed by {len(outputs)} output array(s) to fill" * ("shape" in settings)
            )
        if isinstance(sliced := settings.get("parallel"), tuple):
            inputs = python_function(function).__code__.co_varnames[:count]
            for name in (name for name in sliced if name not in inputs):
                raise TypeError(
                    f"parallel names {name!r}, which is no input of {function.__name__}: "
                    f"choose from {', '.join(inputs)}"
                )
        schema = Schema("" if domain == "ai.onnx" else domain, op_type, count, outputs)
        return PythonOp(function, schema, {**settings, "accepts": accepted}, reference)

    return decorate


def _positional_count(function: Callable[..., Any]) -> int:
    if not isinstance(python := python_function(function), FunctionType):
        raise TypeError(f"a kernel is a Python function, not {function!r}")
    parameters = inspect.signature(python, follow_wrapped=False).parameters.values()
    positional = [x for x in parameters if x.kind != _Parameter.KEYWORD_ONLY]
    for x in positional:
        if x.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            raise TypeError(f"{python.__name__} must name each input and attribute, without {x}")
        if x.default is not None and x.default is not _Parameter.empty:
            raise TypeError(f"to make {x.name} an attribute of {python.__name__}, put * before it")
    return len(positional)


def _listed(values: Any) -> Sequence[Any]:
    found = values if isinstance(values, list | tuple) else [values]
    if not found:
        raise ValueError("a list of types cannot be empty")
    return found


def _dtype(given: Any) -> DType:
    name = given if given in _TYPES else np.dtype(given).name
    if name not in _TYPES:
        raise TypeError(f"{given!r} is not one of {', '.join(_TYPES)}")
    return _TYPES[name]
