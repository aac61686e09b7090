"""Builds the loader stub, the smallest ELF library that ORT accepts as a plugin.

It has no sections, relocations or dependencies, and exports three symbols:

- `CreateEpFactories` jumps to the address in the slot. While the slot is empty, as in a process
  that got the path from another one, it returns an `OrtStatus` that says what to do.
- `ReleaseEpFactory` returns NULL, since factories live as long as the process.
- The slot, which Python fills after loading the file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

SLOT_SYMBOL = "NxrtCreateEpFactoriesSlot"

_EMPTY_SLOT_MESSAGE = b"call nxrt.get_library_path() in the process that registers this library\0"
_PAGE = 0x10000  # The largest page size of Linux on either architecture.

# File offsets. All before _DYNAMIC is mapped in place; the rest is writable, one page higher.
_HASH, _SYMBOLS, _STRINGS, _MESSAGE = 0x120, 0x140, 0x1A0, 0x200
_CREATE, _RELEASE, _DYNAMIC, _SLOT, _END = 0x280, 0x2C0, 0x300, 0x360, 0x368

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_GLOBAL_OBJECT, _GLOBAL_FUNCTION = 0x11, 0x12
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")


def _x86_64_create(slot: int, message: int) -> bytes:
    return b"".join(
        [
            b"\x48\x8b\x05" + struct.pack("<i", slot - 7),  # mov rax, [slot]
            b"\x48\x85\xc0",  # test rax, rax
            b"\x74\x02",  # jz over the jump
            b"\xff\xe0",  # jmp rax
            b"\x50",  # push rax, to align the stack
            b"\xbf\x01\0\0\0",  # mov edi, 1
            b"\xff\x16",  # call [rsi], which is api_base->GetApi
            b"\x59",  # pop rcx
            b"\xbf\x01\0\0\0",  # mov edi, ORT_FAIL
            b"\x48\x8d\x35" + struct.pack("<i", message - 35),  # lea rsi, [message]
            b"\xff\x20",  # jmp [rax], which is api->CreateStatus
        ]
    )


def _aarch64_create(slot: int, message: int) -> bytes:
    return struct.pack(
        "<12I",
        0x58000010 | (slot // 4 & 0x7FFFF) << 5,  # ldr x16, slot
        0xB4000050,  # cbz x16, over the jump
        0xD61F0200,  # br x16
        0xA9BF7BFD,  # stp x29, x30, [sp, -16]!
        0xF9400030,  # ldr x16, [x1], which is api_base->GetApi
        0x52800020,  # mov w0, 1
        0xD63F0200,  # blr x16
        0xA8C17BFD,  # ldp x29, x30, [sp], 16
        0xF9400010,  # ldr x16, [x0], which is api->CreateStatus
        0x52800020,  # mov w0, ORT_FAIL
        0x10000001 | ((message - 40) // 4 & 0x7FFFF) << 5,  # adr x1, message
        0xD61F0200,  # br x16
    )


@dataclass(frozen=True)
class Architecture:
    elf_machine: int
    create: Callable[[int, int], bytes]
    """The code of `CreateEpFactories`, given the distances to the slot and to the message."""
    return_null: bytes


ARCHITECTURES = {
    "x86_64": Architecture(62, _x86_64_create, b"\x31\xc0\xc3"),  # xor eax, eax; ret
    "aarch64": Architecture(
        183, _aarch64_create, b"\0\0\x80\xd2\xc0\x03\x5f\xd6"
    ),  # mov x0, 0; ret
}


def build_stub(architecture: Architecture) -> bytes:
    create = architecture.create(_PAGE + _SLOT - _CREATE, _MESSAGE - _CREATE)
    exports = {
        "CreateEpFactories": (_GLOBAL_FUNCTION, _CREATE, len(create)),
        "ReleaseEpFactory": (_GLOBAL_FUNCTION, _RELEASE, len(architecture.return_null)),
        SLOT_SYMBOL: (_GLOBAL_OBJECT, _PAGE + _SLOT, _END - _SLOT),
    }
    symbols, strings = bytes(_SYMBOL.size), b"\0"
    for name, (kind, address, size) in exports.items():
        # Any section number but 0 means "defined here".
        symbols += _SYMBOL.pack(len(strings), kind, 0, 1, address, size)
        strings += name.encode() + b"\0"
    parts = {
        0: _headers(architecture.elf_machine),
        _HASH: _hash_table(len(exports)),
        _SYMBOLS: symbols,
        _STRINGS: strings,
        _MESSAGE: _EMPTY_SLOT_MESSAGE,
        _CREATE: create,
        _RELEASE: architecture.return_null,
        _DYNAMIC: _dynamic_table(len(strings)),
        _SLOT: bytes(_END - _SLOT),
    }
    image = b""
    for offset, part in parts.items():
        assert len(image) <= offset, "a part of the stub outgrew its place"
        image = image.ljust(offset, b"\0") + part
    return image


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
