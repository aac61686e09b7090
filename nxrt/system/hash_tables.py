"""Reads a `std::unordered_map<std::string, T *>`, as this system's C++ library lays it out.

Each library keeps the entries in a linked list, and a pointer to it just before their count:

    GNU        list -> entry       entry: next, characters, length, 2 words, value
    Microsoft  list -> sentinel    entry: next, previous, 2 words, length, capacity, value
    Apple      list -> entry       entry: next, hash, characters, length, capacity, value

Microsoft's two words hold the characters if they fit, and otherwise start with their address.
Apple's three hold up to 22, and their count in the last byte. Its top bit marks a longer string.
"""

from __future__ import annotations

import ctypes
import struct

from nxrt.system import IS_MACOS, IS_WINDOWS
from nxrt.system.memory import peek

STRING_LENGTH = ctypes.c_uint8 if IS_MACOS else ctypes.c_size_t
"""The type of the field with a short string's length. It is 0 only if the string is empty."""
_LONGEST_NAME = 4096
"""What `peek` is sure to read at once."""


def read_table(count_address: int) -> dict[bytes, int]:
    """No read can crash. A table that is laid out otherwise gives nonsense, or nothing."""
    read_entry = _microsoft_entry if IS_WINDOWS else _apple_entry if IS_MACOS else _gnu_entry
    found = {}
    try:
        entry, count = _fields("QQ", count_address - 8)
        if IS_WINDOWS:
            [entry] = _fields("Q", entry)
        for _ in range(count):
            entry, text, length, value = read_entry(entry)
            if length <= _LONGEST_NAME:
                found[peek(text, length)] = value
    except struct.error:
        return {}
    return found


def _fields(layout: str, address: int) -> tuple[int, ...]:
    return struct.unpack(layout, peek(address, struct.calcsize(layout)))


def _gnu_entry(entry: int) -> tuple[int, ...]:
    return _fields("3Q16xQ", entry)


def _apple_entry(entry: int) -> tuple[int, ...]:
    following, text, length, last_byte, value = _fields("Q8x2Q7xBQ", entry)
    is_long = last_byte & 0x80
    return following, *((text, length) if is_long else (entry + 16, last_byte)), value


def _microsoft_entry(entry: int) -> tuple[int, ...]:
    following, text, length, capacity, value = _fields("Q8xQ8x3Q", entry)
    return following, text if capacity >= 16 else entry + 16, length, value
