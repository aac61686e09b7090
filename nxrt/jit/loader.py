"""Maps object code into this process. Needs llvmlite, but not Numba."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from nxrt.errors import NxrtError
from nxrt.jit.exclusive import exclusive
from nxrt.system import native
from nxrt.target import SCRATCH_KEY_SYMBOL, runnable

_ELF_HEADER = struct.Struct("<40sQ12sH")
"""As far as the place and the length of the table of sections."""
_NO_BITS, _WRITE_ALLOCATE = 8, 3
_SPARE_SECTION = struct.pack("<4xIQ16xQ8xQ8x", _NO_BITS, _WRITE_ALLOCATE, 2048, 8)

_SECTION, _SYMBOL, _SYMBOL_TABLE = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x"), 2

_addresses: dict[str, int] = {}
_stand_ins: dict[str, int] = {}


def _define_scratch_key() -> None:
    key = native.create_thread_key()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(key))
    llvm.add_symbol(SCRATCH_KEY_SYMBOL, ctypes.addressof(key))


def plain_machine(opt: int = 2) -> Any:
    """Emits objects for this process, without the extensions of any CPU level."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    kind = llvm.Target.from_triple(runnable()[0].triple)
    return kind.create_target_machine(opt=opt, reloc="pic", codemodel="small")


def assemble(source: str) -> bytes:
    """The object for a few short functions in LLVM IR, as quickly as LLVM can emit it."""
    module = llvm.parse_assembly(source, llvm.create_context())
    return bytes(plain_machine(opt=0).emit_object(module))


@functools.cache
def _engine() -> Any:
    _define_scratch_key()
    for name, found in native.pinned_imports().items():
        llvm.add_symbol(name, found)
    # LLVM's own memory manager may put a kernel's constants beyond the reach of its code.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), plain_machine(), use_lmm=True)
    # Never freed: a daemon thread may still run a kernel while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    if native.STAND_INS:
        _link(engine, assemble(native.STAND_INS))
        for symbol, name in re.findall(r"define \w+ @(nxrt_(\w+))", native.STAND_INS):
            _stand_ins[name] = engine.get_function_address(symbol)
            llvm.add_symbol(name, _stand_ins[name])
    return engine


def c_function(name: str) -> int:
    """The address of one of the POSIX functions that the executor calls."""
    if native.STAND_INS:
        with exclusive():
            _engine()
    return _stand_ins.get(name) or native.function_address(name)


def _link(engine: Any, code: bytes) -> None:
    if native.LINKER_DROPS_UNDERSCORE:
        for name in _imports(code):
            if name.startswith("_") and llvm.address_of_symbol(name):
                _bind(engine, name)
    engine.add_object_file(llvm.ObjectFileRef.from_data(_with_spare_data(code)))
    # One at a time: llvmlite miscounts the room in pages that objects share.
    engine.finalize_object()


@functools.cache
def _bind(engine: Any, name: str) -> None:
    """Gives the linker an import's address, so that it does not search for it."""
    module = llvm.parse_assembly(f'@"{name}" = external global i8', llvm.create_context())
    engine.add_global_mapping(module.get_global_variable(name), llvm.address_of_symbol(name))


def _with_spare_data(code: bytes) -> bytes:
    """The ELF object with one more section, which is writable and unused.

    llvmlite reserves room by the sections, and aborts when LLVM then asks for more: on x86-64,
    for the addresses of the C functions that a kernel calls.
    """
    identity, table, fields, count = _ELF_HEADER.unpack_from(code)
    end = -(-len(code) // 8) * 8
    header = _ELF_HEADER.pack(identity, end, fields, count + 1)
    sections = code[table : table + count * len(_SPARE_SECTION)]
    return (header + code[len(header) :]).ljust(end, b"\0") + sections + _SPARE_SECTION


def _imports(code: bytes) -> list[str]:
    _, table, _, count = _ELF_HEADER.unpack_from(code)
    sections = list(_SECTION.iter_unpack(code[table : table + count * _SECTION.size]))
    names = []
    for _, start, size, link in (x for x in sections if x[0] == _SYMBOL_TABLE):
        strings = code[sections[link][1] :]
        symbols = _SYMBOL.iter_unpack(code[start : start + size])
        places = [place for place, section in symbols if place and not section]
        names += [strings[x : strings.index(0, x)].decode() for x in places]
    return [name for name in names if name != "_GLOBAL_OFFSET_TABLE_"]


def unresolved(code: bytes) -> list[str]:
    """The ELF object's imports that this process lacks. Loading it would abort on the first."""
    names = _imports(code)
    with exclusive():
        _engine()  # Creating it makes the process's own symbols visible.
        return [name for name in names if not llvm.address_of_symbol(name)]


def is_loaded(symbol: str) -> bool:
    return symbol in _addresses


def address(symbol: str) -> int:
    return _addresses[symbol]


def load(symbol: str, code: bytes) -> int:
    load_all({symbol: code})
    return address(symbol)


def further_address(symbol: str) -> int:
    """The address of a second symbol in an object that is already loaded."""
    with exclusive():
        return int(_engine().get_function_address(symbol))


def load_all(codes: Mapping[str, bytes]) -> None:
    """Links objects, given by the symbol that each defines. Loaded ones are skipped."""
    if not codes:
        return
    with exclusive():
        fresh = [symbol for symbol in codes if symbol not in _addresses]
        engine = _engine()
        for symbol in fresh:
            _link(engine, codes[symbol])
            found = engine.get_function_address(symbol)
            if not found:
                raise NxrtError(f"the object code of {symbol} does not define it")
            _addresses[symbol] = found
