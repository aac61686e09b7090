"""The stub for Linux: an ELF library with no sections, relocations or dependencies."""

from __future__ import annotations

import struct

from nxrt.abi.stub import code

_MACHINES = {"x86_64": (62, code.X86_64), "aarch64": (183, code.AARCH64)}
_PAGE = 0x10000  # The largest page size of Linux on either architecture.

# File offsets. All before _DYNAMIC is mapped in place; the rest is writable, one page higher.
_HASH, _SYMBOLS, _STRINGS, _MESSAGE = 0x120, 0x150, 0x1E0, 0x260
_CREATE, _CUSTOM_OPS, _RELEASE = 0x2C0, 0x300, 0x340
_DYNAMIC, _SLOT, _CUSTOM_OPS_SLOT, _END = 0x380, 0x3E0, 0x3E8, 0x3F0

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_GLOBAL_OBJECT, _GLOBAL_FUNCTION = 0x11, 0x12
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")


def build(machine: str) -> bytes:
    number, functions = _MACHINES[machine]
    create = functions.create(_PAGE + _SLOT - _CREATE, _MESSAGE - _CREATE)
    custom_ops = functions.create(_PAGE + _CUSTOM_OPS_SLOT - _CUSTOM_OPS, _MESSAGE - _CUSTOM_OPS)
    exports = {
        code.CREATE_SYMBOL: (_GLOBAL_FUNCTION, _CREATE, len(create)),
        code.RELEASE_SYMBOL: (_GLOBAL_FUNCTION, _RELEASE, len(functions.release)),
        code.SLOT_SYMBOL: (_GLOBAL_OBJECT, _PAGE + _SLOT, 8),
        code.CUSTOM_OPS_SYMBOL: (_GLOBAL_FUNCTION, _CUSTOM_OPS, len(custom_ops)),
        code.CUSTOM_OPS_SLOT_SYMBOL: (_GLOBAL_OBJECT, _PAGE + _CUSTOM_OPS_SLOT, 8),
    }
    symbols, strings = bytes(_SYMBOL.size), b"\0"
    for name, (kind, address, size) in exports.items():
        # Any section number but 0 means "defined here".
        symbols += _SYMBOL.pack(len(strings), kind, 0, 1, address, size)
        strings += name.encode() + b"\0"
    parts = {
        0: _headers(number),
        _HASH: _hash_table(len(exports)),
        _SYMBOLS: symbols,
        _STRINGS: strings,
        _MESSAGE: code.EMPTY_SLOT_MESSAGE,
        _CREATE: create,
        _CUSTOM_OPS: custom_ops,
        _RELEASE: functions.release,
        _DYNAMIC: _dynamic_table(len(strings)),
        _SLOT: bytes(_END - _SLOT),
    }
    return code.laid_out(parts)


def _headers(machine: int) -> bytes:
    def segment(kind: int, flags: int, start: int, end: int, shift: int, alignment: int) -> bytes:
        address, size = start + shift, end - start
        return _SEGMENT.pack(kind, flags, start, address, address, size, size, alignment)

    segments = [
        segment(_PT_LOAD, _READ_EXECUTE, 0, _DYNAMIC, 0, _PAGE),
        segment(_PT_LOAD, _READ_WRITE, _DYNAMIC, _END, _PAGE, _PAGE),
        segment(_PT_DYNAMIC, _READ_WRITE, _DYNAMIC, _SLOT, _PAGE, 8),
        # Without this one, glibc makes every stack executable or refuses the library.
        segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 16),
    ]
    identity = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
    sizes = _HEADER.size, _SEGMENT.size, len(segments)
    header = _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, *sizes, 0, 0, 0)
    return header + b"".join(segments)


def _hash_table(count: int) -> bytes:
    """One bucket whose chain visits every symbol, last to first, so no name needs hashing."""
    words = [1, count + 1, count, 0, *range(count)]
    return struct.pack(f"<{len(words)}I", *words)


def _dynamic_table(strings_size: int) -> bytes:
    entries = {
        _DT_HASH: _HASH,
        _DT_STRTAB: _STRINGS,
        _DT_SYMTAB: _SYMBOLS,
        _DT_STRSZ: strings_size,
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    return b"".join(struct.pack("<QQ", *entry) for entry in entries.items())
