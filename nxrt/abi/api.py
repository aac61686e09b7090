"""Calls into ORT's C API. Handles and addresses are plain ints."""

from __future__ import annotations

import ctypes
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


class _Functions:
    """ORT's functions by name. One that returns an `OrtStatus` raises OrtError instead."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise _missing(name)


ort = _Functions()
_addresses: dict[str, int] = {}

create_status = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)({}.__setitem__)
"""ORT's `CreateStatus`. Callbacks capture it early: it returns NULL until `bind` patches it."""


def bind(api_base: int) -> None:
    """Looks up ORT's functions, given its `OrtApiBase`."""
    _bind_table("OrtApiBase", api_base)
    # Every ORT serves version 1, which is enough to report a refusal.
    _bind_function("OrtApi", ort.GetApi(1), "CreateStatus")
    write_word(ctypes.addressof(create_status), _addresses["CreateStatus"])
    api = ort.GetApi(API_VERSION)
    if not api:
        raise too_old(decode(ort.GetVersionString()))
    _bind_table("OrtApi", api)
    _bind_table("OrtEpApi", ort.GetEpApi())
    _bind_table("OrtModelEditorApi", ort.GetModelEditorApi())


def is_available(name: str) -> bool:
    """Whether the registered ORT has a function that the oldest supported one lacks."""
    return name in _addresses


def too_old(version: str) -> NxrtError:
    return NxrtError(
        f"nxrt needs ONNX Runtime 1.{API_VERSION} or newer, and this is {version}. "
        "Upgrade it with `pip install --upgrade onnxruntime`."
    )


def function_address(name: str) -> int:
    """The address of a function of ORT's, which is known once the library is registered."""
    if name not in _addresses:
        raise _missing(name)
    return _addresses[name]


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
    if name in NEWER_FUNCTIONS and _addresses:
        return NxrtError(f"ORT has {name} from version 1.{NEWER_FUNCTIONS[name]}")
    if any(name in table for table in FUNCTIONS.values()):
        return NxrtError(f"ORT's {name} is not available before nxrt is registered")
    return AttributeError(f"{name} is not listed in scripts/generate_abi.py")


def _bind_table(table: str, address: int) -> None:
    for name in FUNCTIONS[table]:
        if name not in NEWER_FUNCTIONS or NEWER_FUNCTIONS[name] <= _served_version():
            _bind_function(table, address, name)


def _served_version() -> int:
    """ORT's minor version. Probing `GetApi` for it would print an error."""
    return int(ort.GetVersionString().split(b".")[1])


def _bind_function(table: str, address: int, name: str) -> None:
    slot, signature = FUNCTIONS[table][name]
    result, parameters = split_signature(signature)
    [_addresses[name]] = read_words(address + slot * POINTER_SIZE, 1)
    # Most calls take nanoseconds, so they keep the GIL. ParallelFor may call back on any thread.
    prototype = ctypes.CFUNCTYPE if name == "KernelContext_ParallelFor" else ctypes.PYFUNCTYPE
    function = prototype(C_TYPES[result], *map(C_TYPES.__getitem__, parameters))(_addresses[name])
    if result == "status" and name != "CreateStatus":
        function.__name__ = name  # type: ignore[attr-defined]
        function.errcheck = _check_status
    setattr(ort, name, function)


def _check_status(status: Any, function: Any, arguments: Any) -> Any:
    if status:
        raise OrtError(f"{function.__name__}: {take_message(status)}")
