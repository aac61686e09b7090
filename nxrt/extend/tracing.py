"""Traces a user's function of numbers into primitives, by calling it on `Element` proxies.

The result is what a built-in op would give, so it fuses, vectorises and runs on either device.
An `if` on an element is handled by running the function once for each path:

    explore(decisions):
        result = run the function, following `decisions` and then taking each new `if` as true
        for each new `if`, last to first:
            result = where(condition, result, explore(the decisions before it + [False]))
"""

from __future__ import annotations

import builtins
import dis
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from nxrt import dtypes
from nxrt import primitives as p
from nxrt.dtypes import DType
from nxrt.extend import ufuncs
from nxrt.extend.calls import describe, innermost
from nxrt.extend.frozen import Frozen, thaw
from nxrt.primitives import Tensor

MAX_BRANCHES = 64
MAX_OPERATIONS = 512


class Untraceable(BaseException):
    """The function needs an actual number. Its own `except Exception` must not catch this."""


class Fault(Exception):
    """The function cannot work, however it is compiled."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Untraceable


def _operator(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Element]:
    return lambda self, *rest: self.trace.ufunc(ufunc, *((*rest, self) if swap else (self, *rest)))


class Element:
    """Stands for any one element of a tensor, and behaves as a NumPy scalar."""

    def __init__(self, trace: _Trace, tensor: Tensor) -> None:
        self.trace, self.tensor = trace, tensor

    def __bool__(self) -> bool:
        return self.trace.decide(self.trace.apply(ufuncs.truth, self).tensor)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise Untraceable
        return self.trace.ufunc(ufunc, *operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Any:
        if options or len(operands) != 3 or function not in (np.where, np.clip):
            raise Untraceable
        x, a, b = operands
        return _choose(x, a, b) if function is np.where else np.minimum(np.maximum(x, a), b)

    __array__ = __float__ = __index__ = __repr__ = __format__ = __hash__ = _refuse


for _name, _ufunc in {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute,
    "invert": np.invert,
}.items():  # fmt: skip
    setattr(Element, f"__{_name}__", _operator(_ufunc))
    setattr(Element, f"__r{_name}__", _operator(_ufunc, swap=True))


def _number(x: Any) -> Any:
    """NumPy hands its scalars to a comparison as arrays without axes."""
    x = x[()] if isinstance(x, np.ndarray) else x
    if not isinstance(x, Element | int | float | np.integer | np.floating | np.bool_):
        raise Untraceable
    return np.bool_(x) if isinstance(x, bool) else x


def _kind(x: Any) -> Any:
    """A dtype, or the type of a Python number, which adapts to the other operands."""
    return x.tensor.dtype.storage if isinstance(x, Element) else getattr(x, "dtype", type(x))


def _tensor(x: Any, dtype: DType) -> Tensor:
    return p.cast(x.tensor, dtype) if isinstance(x, Element) else p.full((), x, dtype)


def _choose(condition: Any, a: Any, b: Any) -> Any:
    a, b = _number(a), _number(b)
    trace = next(x.trace for x in (condition, a, b) if isinstance(x, Element))
    common = np.result_type(*(_kind(x) if isinstance(x, Element) else x for x in (a, b)))
    if isinstance(condition, Element):
        condition = trace.apply(ufuncs.truth, condition)
    return trace.apply(p.where, condition, a, b, kinds=(np.bool_, common, common))


def _also_traced(plain: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any, **options: Any) -> Any:
        is_traced = any(isinstance(x, Element) for x in operands)
        return (traced if is_traced else plain)(*operands, **options)

    return function


def _as_float(x: Any) -> Any:
    if isinstance(x, Element) and not x.tensor.dtype.is_float:
        return x.trace.apply(_same, x, kinds=[np.float64])
    return x


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_as_float, operands))


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(a: Any, b: Any) -> Any:
        wins = beats(b, a)
        return _choose(wins, b, a) if isinstance(wins, Element) else b if wins else a

    return lambda first, second, *rest: functools.reduce(pick, (first, second, *rest))


_erf = functools.partial(p.apply, "erf")
_MATH: dict[str, Callable[..., Any]] = {
    **{x: _on_floats(getattr(np, x)) for x in ufuncs.ON_NUMBERS if hasattr(math, x)},
    **{f"a{x}": _on_floats(getattr(np, f"arc{x}")) for x in ufuncs.INVERSES},
    **{x: getattr(np, x) for x in ("floor", "ceil", "trunc")},
    "pow": _on_floats(np.power),
    "erf": _on_floats(lambda x: x.trace.apply(_erf, x)),
    "remainder": _refuse,  # Not NumPy's: it rounds the quotient to nearest.
}
_TRACED = {getattr(math, x): _also_traced(getattr(math, x), _MATH[x]) for x in _MATH}
_MATH_MODULE = SimpleNamespace(
    **vars(math) | {name: _TRACED[getattr(math, name)] for name in _MATH}
)
_BUILTINS = {
    name: _also_traced(getattr(builtins, name), traced)
    for name, traced in {
        "min": _extreme(operator.lt),
        "max": _extreme(operator.gt),
        "float": _as_float,
        "int": lambda x: x.trace.apply(_same, x, kinds=[np.int64]),
        "round": lambda x: np.rint(x) if x.tensor.dtype.is_float else x,
        # These would answer for the stand-in.
        "isinstance": _refuse,
        "type": _refuse,
        "print": _refuse,
    }.items()
}


def _same(x: Tensor) -> Tensor:
    return x


def _substitute(value: Any) -> Any:
    if value is math:
        return _MATH_MODULE
    if "random" in type(getattr(value, "__self__", value)).__module__.split("."):
        return _refuse
    if isinstance(value, ModuleType) and "random" in value.__name__.split("."):
        return _refuse
    return _TRACED.get(value, value) if isinstance(value, BuiltinFunctionType) else value


def _wrap(frozen: Frozen, function: FunctionType) -> Any:
    """Refuses to trace a helper that has a Numba signature, or that draws random numbers."""
    if frozen.dispatcher is not None:
        from nxrt.numba_private import fixed_signatures

        if fixed_signatures(frozen.dispatcher) is not None:
            return _refuse
    return _refuse if "random" in function.__code__.co_names else function


class _Trace:
    def __init__(self, run: Callable[[_Trace], list[Tensor]]) -> None:
        self._run = run
        self._known: dict[Hashable, Element] = {}
        self._script: Sequence[bool] = ()
        self._path: dict[Tensor, bool] = {}
        self._branches = 0
        self.failures: list[tuple[dict[Tensor, bool], str]] = []
        """The paths that end in a `raise`, each with its message."""

    def apply(self, rule: ufuncs.Rule, *operands: Any, kinds: Sequence[Any] = ()) -> Element:
        """Applies a rule, with a cache, so that paths share the tensors of their common prefix."""
        names = (x.tensor if isinstance(x, Element) else repr(x) for x in operands)
        if (key := (rule, *names, *kinds)) not in self._known:
            types = (dtypes.from_numpy(kind).compute for kind in kinds or map(_kind, operands))
            result = rule(*map(_tensor, operands, types))
            if result is None or len(self._known) == MAX_OPERATIONS:
                raise Untraceable
            self._known[key] = Element(self, result)
        return self._known[key]

    def ufunc(self, ufunc: np.ufunc, *given: Any) -> Element:
        operands = list(map(_number, given))
        *kinds, _ = ufunc.resolve_dtypes((*map(_kind, operands), None))
        rules = ufuncs.ON_BOOLS if kinds[0] == np.bool_ else ufuncs.ON_NUMBERS
        if ufunc.__name__ not in rules or getattr(np, ufunc.__name__) is not ufunc:
            raise Untraceable
        return self.apply(rules[ufunc.__name__], *operands, kinds=kinds)

    def decide(self, condition: Tensor) -> bool:
        if condition not in self._path:
            position = len(self._path)
            self._branches += position >= len(self._script)
            if self._branches > MAX_BRANCHES:
                raise Untraceable
            self._path[condition] = position >= len(self._script) or self._script[position]
        return self._path[condition]

    def explore(self, script: Sequence[bool] = ()) -> list[Tensor] | None:
        """Merges the results of all paths that start with `script`. None if they all raise."""
        path: dict[Tensor, bool] = {}
        self._script, self._path = script, path
        results = self._attempt()
        for position, condition in reversed(list(enumerate(path))[len(script) :]):
            others = self.explore([*list(path.values())[:position], False])
            if results is None or others is None:
                results = results or others
            else:
                pairs = zip(results, others, strict=True)
                results = [a if a is b else p.where(condition, a, b) for a, b in pairs]
        return results

    def _attempt(self) -> list[Tensor] | None:
        try:
            return self._run(self)
        except Fault:
            raise
        except Exception as error:
            last = innermost(error)
            opcode = last.tb_frame.f_code.co_code[last.tb_lasti]
            is_users = last.tb_frame.f_globals.get("min") is _BUILTINS["min"]
            if not (is_users and dis.opname[opcode] == "RAISE_VARARGS"):
                raise Untraceable from None
            self.failures.append((self._path, describe(error)))
            return None


def trace(
    function: Frozen,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any],
    check_results: Callable[[list[bool]], Sequence[DType]],
) -> list[Tensor]:
    """`check_results` is told which results are floats, and gives the types to convert them to."""
    python = thaw(function, _wrap, _substitute, _BUILTINS)

    def run(state: _Trace) -> list[Tensor]:
        returned = python(*(None if x is None else Element(state, x) for x in inputs), **attributes)
        if returned is None:
            raise Fault("it may end without returning a value")
        results = list(map(_number, returned if isinstance(returned, tuple) else [returned]))
        types = check_results([np.dtype(_kind(x)).kind == "f" for x in results])
        return list(map(_tensor, results, types))

    state = _Trace(run)
    results = state.explore()
    if results is None:
        raise Fault(f"it always raises {state.failures[0][1]}")
    for path, message in state.failures:
        valid = functools.reduce(operator.or_, (~x if held else x for x, held in path.items()))
        results = [p.check(result, valid, message) for result in results]
    return results
