"""The stub for macOS on Apple silicon: a Mach-O library with an ad-hoc signature.

That system maps no unsigned code. An ad-hoc signature is a list of page hashes, and needs no key.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from hashlib import sha256

from nxrt.abi.stub import code

_PAGE, _SIGNED_PAGE_BITS = 0x4000, 12

# File offsets, which are also addresses. Each of the three segments starts on a page.
_CREATE, _CUSTOM_OPS, _RELEASE, _MESSAGE = 0x800, 0x840, 0x880, 0x888
_SLOT, _CUSTOM_OPS_SLOT = _PAGE, _PAGE + 8
_TRIE = 2 * _PAGE
_SYMBOLS, _STRINGS, _SIGNATURE = _TRIE + 0x2C0, _TRIE + 0x310, _TRIE + 0x380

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
    code.CUSTOM_OPS_SLOT_SYMBOL: (3, _CUSTOM_OPS_SLOT),
    code.CUSTOM_OPS_SYMBOL: (1, _CUSTOM_OPS),
    code.RELEASE_SYMBOL: (1, _RELEASE),
}
"""The number of each symbol's section, and its address, in the order of the names."""


def build() -> bytes:
    symbols, strings = b"", b"\0"
    for name, (section, address) in _EXPORTS.items():
        symbols += struct.pack("<IBBHQ", len(strings), _EXTERNAL_IN_SECTION, section, 0, address)
        strings += f"_{name}\0".encode()
    parts = {
        _CREATE: code.AARCH64.create(_SLOT - _CREATE, _MESSAGE - _CREATE),
        _CUSTOM_OPS: code.AARCH64.create(_CUSTOM_OPS_SLOT - _CUSTOM_OPS, _MESSAGE - _CUSTOM_OPS),
        _RELEASE: code.AARCH64.release,
        _MESSAGE: code.EMPTY_SLOT_MESSAGE,
        _TRIE: _export_trie({f"_{name}": address for name, (_, address) in _EXPORTS.items()}),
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
        _segment(b"__DATA", _SLOT, _PAGE, _READ_WRITE, [(b"__data", _SLOT, 16, 0)]),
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


def _export_trie(addresses: Mapping[str, int], start: int = 0) -> bytes:
    """A node with an edge for each first letter, then its children. No name starts another."""
    if "" in addresses:
        export = b"\0" + _uleb128(addresses[""])
        return bytes([len(export)]) + export + b"\0"
    letters = sorted({name[0] for name in addresses})
    node, children = bytes([0, len(letters)]), b""
    first_child = start + len(node) + len(letters) * (2 + len(_uleb128(0)))
    for letter in letters:
        rests = {name[1:]: address for name, address in addresses.items() if name[0] == letter}
        place = first_child + len(children)
        node += f"{letter}\0".encode() + _uleb128(place)
        children += _export_trie(rests, place)
    return node + children


def _uleb128(number: int) -> bytes:
    """Always three bytes, so that a node's size does not depend on where its children lie."""
    return bytes([number & 0x7F | 0x80, number >> 7 & 0x7F | 0x80, number >> 14])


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
