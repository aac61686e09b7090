"""Turns the `engines` argument of `nxrt.bench` into engines, each with a label."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nxrt.custom_ops import ORT_DOMAINS, Extension
from nxrt.extend.python import PythonOp
from nxrt.options import as_text, check_session_options
from nxrt.tools import sweeps
from nxrt.tools.bench import Engine, Nxrt, parse_engine
from nxrt.tools.bench.functions import Function
from nxrt.tools.models import InputError
from nxrt.tools.report.wording import one_line


def chosen_engines(
    engines: Sequence[Any] | Mapping[str, Any] | None,
    op: str | None,
    attributes: Mapping[str, Any],
    options: Mapping[str, object],
) -> dict[str, Engine]:
    """By label. `op` is the op under test, or None for a model."""
    defined = sweeps.definition(op) if op else None
    if engines is None:
        engines = _default_engines(defined)
    labelled = _labelled(engines)
    # Only an op of the user's may have nothing to be compared with.
    if len(labelled) < (1 if defined else 2):
        raise InputError("a benchmark needs two or more different engines")
    if isinstance(defined, PythonOp):
        attributes = {**(defined.py_func.__kwdefaults__ or {}), **attributes}
    found = {}
    for label, given in labelled.items():
        if isinstance(given, PythonOp):
            found[label] = replace(_named("nxrt", options), definition=given, defines=op)  # type: ignore[call-arg]
        elif callable(function := _callable(given, defined)):
            found[label] = Function(
                pickled=_pickled(function, label),
                attributes=attributes,
                may_take_tensors="torch" in sys.modules,
            )
        elif isinstance(given, str):
            found[label] = _named(given, options)
        else:
            raise InputError(f"an engine is a name or a callable, not {given!r}")
    return found


def _default_engines(defined: Extension | None) -> tuple[str, ...]:
    if defined is None or defined._schema.domain in ORT_DOMAINS:
        return "ort", "nxrt"
    return ("reference", "nxrt") if defined._reference else ("nxrt",)


def for_case(engine: Engine, case: sweeps.Case) -> Engine:
    if isinstance(engine, Function):
        return replace(engine, operands=case.operands, output_count=case.output_count)
    return engine


def _labelled(engines: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(engines, Mapping):
        return {str(label): engine for label, engine in engines.items()}
    found: dict[str, Any] = {}
    for position, engine in enumerate(sweeps.listed(engines), 1):
        if isinstance(engine, str) and engine in found:
            raise InputError("a benchmark needs two or more different engines")
        label = engine if isinstance(engine, str) else _name_of(engine)
        found[f"{label} ({position})" if label in found else label] = engine
    return found


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # A partial has no name of its own.
    name = getattr(function, "__name__", type(function).__name__)
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    return f"{library}.{name}" if library in ("numpy", "scipy", "torch") else name


def _callable(given: object, defined: Extension | None) -> object:
    """Resolves "reference", and a dotted name such as "numpy.tanh"."""
    if not isinstance(given, str):
        return given
    if given == "reference":
        if defined is None or defined._reference is None:
            raise InputError("the engine 'reference' needs an op that is defined with reference=")
        return defined._reference
    if "." not in given.partition(":")[0]:
        return given
    try:
        found = pkgutil.resolve_name(given)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"cannot find the engine {given!r}: {error}") from None
    if not callable(found):
        raise InputError(f"the engine {given!r} is not a function")
    return found


def _pickled(function: object, label: str) -> bytes:
    from nxrt.numba_private import pickle_by_value

    try:
        return bytes(pickle_by_value(function))
    except Exception as error:
        cause = one_line(str(error))
        raise InputError(f"cannot send the engine {label!r} to its own process: {cause}") from None


def _named(label: str, options: Mapping[str, object]) -> Engine:
    try:
        engine = parse_engine(label)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not engine.installed:
        raise InputError(f"the engine {label!r} needs `pip install {engine.package}`")
    if not isinstance(engine, Nxrt):
        return engine
    given = {**{key: as_text(value) for key, value in options.items()}, **engine.options}
    check_session_options({key: x for key, x in given.items() if key != "strict"})
    return Nxrt(given)
