"""Calls into ORT's C API. Handles and addresses are plain ints."""

from __future__ import annotations

import contextvars
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from nxrt.abi.generated import API_VERSION, FUNCTIONS, NEWER_FUNCTIONS
from nxrt.errors import NxrtError

POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)

C_TYPES: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "uint32": ctypes.c_uint32,
    "int64": ctypes.c_int64,
    "uint64": ctypes.c_uint64,
    "size": ctypes.c_size_t,
    "ptr": ctypes.c_void_p,
    "status": ctypes.c_void_p,
    "str": ctypes.c_char_p,
}


class OrtError(Exception):
    """A function of ORT returned a failure."""


class StatusError(NxrtError):
    """A failure that ORT is to report with this `OrtErrorCode`, and so as that class in Python."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Binding:
    """The functions of one copy of ORT.

    A process may have two: Python's binding holds one, and onnxruntime-genai loads
    `libonnxruntime.so`. Each has its own globals, so an object goes only to the copy that made it.
    """

    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.functions: dict[str, Callable[..., Any]] = {}

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function`, in which `ort` then stands for this copy."""
        context = contextvars.copy_context()
        context.run(_chosen.set, self)
        return context.run(function, *arguments)

    def add_table(self, table: str, address: int) -> None:
        for name in FUNCTIONS[table]:
            if name not in NEWER_FUNCTIONS or NEWER_FUNCTIONS[name] <= self._served_version():
                self.add_function(table, address, name)

    def _served_version(self) -> int:
        """ORT's minor version. Probing `GetApi` for it would print an error."""
        return int(self.functions["GetVersionString"]().split(b".")[1])

    def add_function(self, table: str, address: int, name: str) -> None:
        slot, signature = FUNCTIONS[table][name]
        result, parameters = split_signature(signature)
        [found] = read_words(address + slot * POINTER_SIZE, 1)
        # Most calls take nanoseconds, and keep the GIL. ParallelFor may call back on any thread.
        prototype = ctypes.CFUNCTYPE if name == "KernelContext_ParallelFor" else ctypes.PYFUNCTYPE
        function = prototype(C_TYPES[result], *map(C_TYPES.__getitem__, parameters))(found)
        if result == "status" and name != "CreateStatus":
            function.__name__ = name  # type: ignore[attr-defined]
            function.errcheck = _check_status
        self.addresses[name], self.functions[name] = found, function


class _Functions:
    """ORT's functions by name. One that returns an `OrtStatus` raises OrtError instead."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if function := current().functions.get(name):
            return function
        raise _missing(name)


ort = _Functions()
_bindings: dict[int, Binding] = {}
"""By the address of each copy's `OrtApiBase`."""
_chosen: contextvars.ContextVar[Binding | None] = contextvars.ContextVar("chosen", default=None)

create_status = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)({}.__setitem__)
"""ORT's `CreateStatus`. Callbacks capture it early: it returns NULL until `bind` patches it."""


def current() -> Binding:
    """The copy of ORT that this code serves: by default the first that was bound."""
    return _chosen.get() or next(iter([*_bindings.values()]), None) or Binding()


def staying_with_copy(function: Callable[..., object]) -> Callable[..., object]:
    """For a callback: whenever it is called, it serves the copy of ORT that is current now."""
    if len(_bindings) < 2:
        return function
    return functools.partial(current().run, function)


def bind(api_base: int) -> Binding:
    """Looks up ORT's functions, given its `OrtApiBase`."""
    if api_base not in _bindings:
        binding = _bindings.setdefault(api_base, _look_up(api_base))
        if len(_bindings) == 1:
            vars(ort).update(binding.functions)  # Far faster than `__getattr__`.
    if len(_bindings) > 1:
        vars(ort).clear()
    return _bindings[api_base]


def _look_up(api_base: int) -> Binding:
    binding = Binding()
    functions = binding.functions
    binding.add_table("OrtApiBase", api_base)
    # Every ORT serves version 1, which is enough to report a refusal. A status is plain memory.
    binding.add_function("OrtApi", functions["GetApi"](1), "CreateStatus")
    write_word(ctypes.addressof(create_status), binding.addresses["CreateStatus"])
    if not (api := functions["GetApi"](API_VERSION)):
        raise too_old(decode(functions["GetVersionString"]()))
    binding.add_table("OrtApi", api)
    binding.add_table("OrtEpApi", functions["GetEpApi"]())
    binding.add_table("OrtModelEditorApi", functions["GetModelEditorApi"]())
    return binding


def is_available(name: str) -> bool:
    """Whether the registered ORT has a function that the oldest supported one lacks."""
    return name in current().addresses


def too_old(version: str) -> NxrtError:
    return NxrtError(
        f"nxrt needs ONNX Runtime 1.{API_VERSION} or newer, and this is {version}. "
        "Upgrade it with `pip install --upgrade onnxruntime`."
    )


def function_address(name: str) -> int:
    """The address of a function of ORT's, which is known once the library is registered."""
    if not is_available(name):
        raise _missing(name)
    return current().addresses[name]


def split_signature(signature: str) -> tuple[str, list[str]]:
    """The kinds of the result and of the parameters in "status(ptr, size)"."""
    result, _, parameters = signature.removesuffix(")").partition("(")
    return result, parameters.split(", ") if parameters else []


def read_words(address: int, count: int) -> list[int]:
    """Reads an array of pointers or sizes."""
    return (ctypes.c_size_t * count).from_address(address)[:] if count else []


def write_word(address: int, value: int, index: int = 0) -> None:
    """Writes a pointer or a size, as an out parameter asks for."""
    ctypes.c_size_t.from_address(address + index * POINTER_SIZE).value = value


def decode(text: bytes | None) -> str:
    """Decodes losslessly: ONNX does not enforce UTF-8, and different names must stay so."""
    return text.decode("utf-8", "surrogateescape") if text else ""


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def encode_message(message: str) -> bytes:
    """Valid UTF-8 without a NUL, as ORT's Python binding needs to show it whole."""
    return message.replace("\0", "\\0").encode("utf-8", "backslashreplace")


def take_message(status: int) -> str:
    """The message of an `OrtStatus`, which this frees."""
    message = decode(ort.GetErrorMessage(status))
    ort.ReleaseStatus(status)
    return message


def _missing(name: str) -> Exception:
    if name in NEWER_FUNCTIONS and _bindings:
        return NxrtError(f"ORT has {name} from version 1.{NEWER_FUNCTIONS[name]}")
    if any(name in table for table in FUNCTIONS.values()):
        return NxrtError(f"ORT's {name} is not available before nxrt is registered")
    return AttributeError(f"{name} is not listed in scripts/generate_abi.py")


def _check_status(status: Any, function: Any, arguments: Any) -> Any:
    if status:
        raise OrtError(f"{function.__name__}: {take_message(status)}")
