"""Maps object code into this process. Needs llvmlite, but not Numba."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from nxrt.errors import NxrtError
from nxrt.runtime.exclusive import exclusive

_addresses: dict[str, int] = {}


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed: a daemon thread may still run a kernel while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def is_loaded(symbol: str) -> bool:
    return symbol in _addresses


def address(symbol: str) -> int:
    return _addresses[symbol]


def load(symbol: str, code: bytes) -> int:
    load_all({symbol: code})
    return address(symbol)


def load_all(codes: Mapping[str, bytes]) -> None:
    """Each piece of code defines its symbol. Loading a symbol again changes nothing."""
    if not codes:
        return
    with exclusive():
        fresh = [symbol for symbol in codes if symbol not in _addresses]
        engine = _engine()
        for symbol in fresh:
            engine.add_object_file(llvm.ObjectFileRef.from_data(codes[symbol]))
        engine.finalize_object()
        for symbol in fresh:
            found = engine.get_function_address(symbol)
            if not found:
                raise NxrtError(f"the object code of {symbol} does not define it")
            _addresses[symbol] = found
