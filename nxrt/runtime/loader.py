"""Maps object code into this process. Needs llvmlite, but not Numba."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import llvmlite.binding as llvm

_lock = threading.Lock()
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


def loaded(symbol: str) -> int | None:
    return _addresses.get(symbol)


def load(symbol: str, code: bytes) -> int:
    """The address of `symbol`, which `code` defines. Loading it again changes nothing."""
    with _lock:
        if symbol not in _addresses:
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[symbol] = engine.get_function_address(symbol)
        return _addresses[symbol]
