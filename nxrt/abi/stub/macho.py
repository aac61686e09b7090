"""The stub for macOS on Apple silicon: a Mach-O library with an ad-hoc signature.

That system maps no unsigned code. An ad-hoc signature is a list of page hashes, and needs no key.
"""

from __future__ import annotations

import struct
from hashlib import sha256

from nxrt.abi.stub import code

_PAGE, _SIGNED_PAGE_BITS = 0x4000, 12

# File offsets, which are also addresses. Each of the three segments starts on a page.
_CREATE, _RELEASE, _MESSAGE, _SLOT = 0x800, 0x840, 0x848, _PAGE
_TRIE = 2 * _PAGE
_SYMBOLS, _STRINGS, _SIGNATURE = _TRIE + 0x60, _TRIE + 0x90, _TRIE + 0xE0

_MAGIC, _ARM64, _DYLIB = 0xFEEDFACF, 0x0100000C, 6
_SELF_CONTAINED_TWO_LEVEL = 0x100085
_LC_SYMTAB, _LC_DYSYMTAB, _LC_LOAD_DYLIB, _LC_ID_DYLIB, _LC_SEGMENT = 0x2, 0xB, 0xC, 0xD, 0x19
_LC_UUID, _LC_CODE_SIGNATURE, _LC_BUILD_VERSION, _LC_DYLD_INFO = 0x1B, 0x1D, 0x32, 0x80000022
_READ, _READ_WRITE, _READ_EXECUTE = 1, 3, 5
_INSTRUCTIONS, _C_STRINGS = 0x80000400, 2
_EXTERNAL_IN_SECTION = 0xF
_MACOS, _OLDEST_RELEASE = 1, 11 << 16

_SIGNATURE_MAGIC, _DIRECTORY_MAGIC, _DIRECTORY_VERSION = 0xFADE0CC0, 0xFADE0C02, 0x20400
_AD_HOC_BY_LINKER, _SHA256, _HASH_BYTES = 0x20002, 2, 32
_IDENTIFIER = b"libnxrt".ljust(20, b"\0")  # Padded so that the hashes are aligned.
_WRAPPER = struct.Struct(">5I")
_DIRECTORY = struct.Struct(">9I4B24x3Q")

_EXPORTS = {
    code.CREATE_SYMBOL: (1, _CREATE),
    code.SLOT_SYMBOL: (3, _SLOT),
    code.RELEASE_SYMBOL: (1, _RELEASE),
}
"""The number of each symbol's section, and its address."""


def build() -> bytes:
    symbols, strings = b"", b"\0"
    for name, (section, address) in _EXPORTS.items():
        symbols += struct.pack("<IBBHQ", len(strings), _EXTERNAL_IN_SECTION, section, 0, address)
        strings += f"_{name}\0".encode()
    parts = {
        _CREATE: code.AARCH64.create(_SLOT - _CREATE, _MESSAGE - _CREATE),
        _RELEASE: code.AARCH64.release,
        _MESSAGE: code.EMPTY_SLOT_MESSAGE,
        _TRIE: _export_trie(),
        _SYMBOLS: symbols,
        _STRINGS: strings,
        _SIGNATURE: b"",
    }
    body = code.laid_out(parts)
    headers = _headers(sha256(body).digest()[:16], len(_signature(body)))
    image = code.laid_out({0: headers, **parts})
    return image + _signature(image)


def _headers(uuid: bytes, signature_size: int) -> bytes:
    text = [
        (b"__text", _CREATE, _RELEASE + len(code.AARCH64.release) - _CREATE, _INSTRUCTIONS),
        (b"__cstring", _MESSAGE, len(code.EMPTY_SLOT_MESSAGE), _C_STRINGS),
    ]
    count, end = len(_EXPORTS), _SIGNATURE + signature_size
    commands = [
        _segment(b"__TEXT", 0, _PAGE, _READ_EXECUTE, text),
        _segment(b"__DATA", _SLOT, _PAGE, _READ_WRITE, [(b"__data", _SLOT, 8, 0)]),
        _segment(b"__LINKEDIT", _TRIE, end - _TRIE, _READ, []),
        _library(_LC_ID_DYLIB, b"libnxrt.dylib"),
        _command(_LC_DYLD_INFO, "32xII", _TRIE, _SYMBOLS - _TRIE),
        _command(_LC_SYMTAB, "4I", _SYMBOLS, count, _STRINGS, _SIGNATURE - _STRINGS),
        _command(_LC_DYSYMTAB, "6I48x", 0, 0, 0, count, count, 0),  # local, exported, undefined
        _command(_LC_UUID, "16s", uuid),
        _command(_LC_BUILD_VERSION, "4I", _MACOS, _OLDEST_RELEASE, _OLDEST_RELEASE, 0),
        # Nothing of it is used, but dyld refuses a library that depends on no other.
        _library(_LC_LOAD_DYLIB, b"/usr/lib/libSystem.B.dylib"),
        _command(_LC_CODE_SIGNATURE, "II", _SIGNATURE, signature_size),
    ]
    table = b"".join(commands)
    fields = _MAGIC, _ARM64, 0, _DYLIB, len(commands), len(table), _SELF_CONTAINED_TWO_LEVEL
    return struct.pack("<7I4x", *fields) + table


def _command(kind: int, layout: str, *fields: int | bytes) -> bytes:
    body = struct.pack(f"<{layout}", *fields)
    return struct.pack("<II", kind, 8 + len(body)) + body


def _library(kind: int, path: bytes) -> bytes:
    version = 1 << 16
    return _command(kind, "4I32s", 24, 0, version, version, path)


def _segment(
    name: bytes, start: int, size: int, access: int, sections: list[tuple[bytes, int, int, int]]
) -> bytes:
    table = b"".join(
        struct.pack("<16s16sQQII8xI12x", title, name, place, length, place, 3, flags)
        for title, place, length, flags in sections
    )
    fields = name, start, _PAGE, start, size, access, access, len(sections), table
    return _command(_LC_SEGMENT, f"16s4Q3I4x{len(table)}s", *fields)


def _export_trie() -> bytes:
    """An edge for the underscore that starts every C name, then one edge and leaf for each."""
    root = b"\0\1_\0\5"
    first_leaf = len(root) + 2 + sum(len(name) + 2 for name in _EXPORTS)
    edges, leaves = bytes([0, len(_EXPORTS)]), b""
    for name, (_, address) in _EXPORTS.items():
        edges += name.encode() + b"\0" + _uleb128(first_leaf + len(leaves))
        export = b"\0" + _uleb128(address)
        leaves += _uleb128(len(export)) + export + b"\0"
    return root + edges + leaves


def _uleb128(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _uleb128(rest) if rest else bytes([low])


def _signature(image: bytes) -> bytes:
    page = 1 << _SIGNED_PAGE_BITS
    hashes = [sha256(image[at : at + page]).digest() for at in range(0, len(image), page)]
    first_hash = _DIRECTORY.size + len(_IDENTIFIER)
    size = first_hash + _HASH_BYTES * len(hashes)
    directory = _DIRECTORY.pack(
        *(_DIRECTORY_MAGIC, size, _DIRECTORY_VERSION, _AD_HOC_BY_LINKER),
        *(first_hash, _DIRECTORY.size, 0, len(hashes), len(image)),
        *(_HASH_BYTES, _SHA256, 0, _SIGNED_PAGE_BITS),
        *(0, _PAGE, 0),  # the executable segment's start, size and flags
    )
    wrapper = _WRAPPER.pack(_SIGNATURE_MAGIC, _WRAPPER.size + size, 1, 0, _WRAPPER.size)
    return b"".join([wrapper, directory, _IDENTIFIER, *hashes])
