"""The stub for Windows on x86-64: a DLL with no imports, relocations or entry point."""

from __future__ import annotations

import struct

from nxrt.abi.stub import code

_PAGE, _BLOCK = 0x1000, 0x200
"""Each section takes one page in memory and one block in the file."""

# Addresses relative to the image.
_TEXT, _DATA, _END = _PAGE, 2 * _PAGE, 3 * _PAGE
_CREATE, _CUSTOM_OPS, _RELEASE, _MESSAGE, _EXPORTS = _TEXT, 0x1040, 0x1080, 0x1090, 0x1100
_SLOT, _CUSTOM_OPS_SLOT = _DATA, _DATA + 8

_AMD64, _PE32_PLUS, _CONSOLE = 0x8664, 0x20B, 3
_EXECUTABLE_LARGE_DLL = 0x2022
_MOVABLE_WITHOUT_EXECUTABLE_DATA = 0x160
_CODE_READ_EXECUTE, _DATA_READ_WRITE = 0x60000020, 0xC0000040
_PREFERRED_BASE = 0x180000000
_DIRECTORY_COUNT = 16
_EXPORT_DIRECTORY = struct.Struct("<12x7I")


def build() -> bytes:
    functions = code.X86_64_WINDOWS
    addresses = {
        code.CREATE_SYMBOL: _CREATE,
        code.RELEASE_SYMBOL: _RELEASE,
        code.SLOT_SYMBOL: _SLOT,
        code.CUSTOM_OPS_SYMBOL: _CUSTOM_OPS,
        code.CUSTOM_OPS_SLOT_SYMBOL: _CUSTOM_OPS_SLOT,
    }
    text = {
        _CREATE: functions.create(_SLOT - _CREATE, _MESSAGE - _CREATE),
        _CUSTOM_OPS: functions.create(_CUSTOM_OPS_SLOT - _CUSTOM_OPS, _MESSAGE - _CUSTOM_OPS),
        _RELEASE: functions.release,
        _MESSAGE: code.EMPTY_SLOT_MESSAGE,
    }
    return _image(text, _exports(addresses))


def _image(text: dict[int, bytes], exports: bytes) -> bytes:
    text = text | {_EXPORTS: exports}
    return code.laid_out(
        {
            0: _headers(len(exports)),
            **{address - _TEXT + _BLOCK: part for address, part in text.items()},
            2 * _BLOCK: bytes(_BLOCK),
        }
    )


def _headers(exports_size: int) -> bytes:
    def section(name: bytes, address: int, offset: int, flags: int) -> bytes:
        return struct.pack("<8s4I12xI", name, _BLOCK, address, _BLOCK, offset, flags)

    optional = b"".join(
        [
            struct.pack("<H2xII8xI", _PE32_PLUS, _BLOCK, _BLOCK, _TEXT),  # sizes of code and data
            struct.pack("<QII", _PREFERRED_BASE, _PAGE, _BLOCK),
            struct.pack("<6H4x", 6, 0, 0, 0, 6, 0),  # versions of system, image and subsystem
            struct.pack("<II4xHH", _END, _BLOCK, _CONSOLE, _MOVABLE_WITHOUT_EXECUTABLE_DATA),
            struct.pack("<4Q4xI", *[1 << 20, _PAGE] * 2, _DIRECTORY_COUNT),  # stack and heap
            struct.pack("<II", _EXPORTS, exports_size).ljust(8 * _DIRECTORY_COUNT, b"\0"),
        ]
    )
    sections = [
        section(b".text", _TEXT, _BLOCK, _CODE_READ_EXECUTE),
        section(b".data", _DATA, 2 * _BLOCK, _DATA_READ_WRITE),
    ]
    dos = struct.pack("<60sI", b"MZ", 64)
    common = struct.pack(
        "<4sHH12xHH", b"PE", _AMD64, len(sections), len(optional), _EXECUTABLE_LARGE_DLL
    )
    return b"".join([dos, common, optional, *sections])


def _exports(addresses: dict[str, int]) -> bytes:
    """A directory, then tables of addresses, names and ordinals. Windows bisects the names."""
    names, count = sorted(addresses), len(addresses)
    tables = [_EXPORTS + _EXPORT_DIRECTORY.size + 4 * count * index for index in range(3)]
    strings_start, strings, places = tables[2] + 2 * count, b"nxrt.dll\0", []
    for name in names:
        places.append(strings_start + len(strings))
        strings += name.encode() + b"\0"
    directory = _EXPORT_DIRECTORY.pack(strings_start, 1, count, count, *tables)
    entries = *(addresses[name] for name in names), *places, *range(count)
    return directory + struct.pack(f"<{2 * count}I{count}H", *entries) + strings
