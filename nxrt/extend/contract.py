"""The ABI of native plugins. The C header and the ctypes structs both come from this definition.

`python scripts/plugin_header.py > nxrt/include/nxrt_plugin.h` writes the header.
"""

from __future__ import annotations

import ctypes
import re
from enum import IntEnum
from typing import Any

MAJOR, MINOR = 1, 0
MAX_RANK = 32
MESSAGE_SIZE = 256
MARKER = "NxrtNumbaAbi"


class Code(IntEnum):
    OK = 0
    ERROR = 1
    UNSUPPORTED = 2
    NEEDS_SIZES = 3


class Attribute(IntEnum):
    INTS = 1
    FLOATS = 2
    STRING = 3


class Capability(IntEnum):
    SYMBOLIC_SIZES = 1


_TENSORS = "const NxrtTensor *const *inputs, NxrtTensor *const *outputs"

# Each struct begins with `size_t struct_size`. A comment follows `//`.
DEFINITION = {
    "NxrtStatus // A plain value. Make one with nxrt_status.": [
        "int64_t code // Any code that is not listed above is an error.",
        f"char message[{MESSAGE_SIZE}]",
    ],
    "NxrtVersion": ["uint32_t major", "uint32_t minor", "uint64_t capabilities // NXRT_CAP_ bits."],
    "NxrtTensor // Dense and row-major. It and all it points to are borrowed for one call.": [
        "int64_t dtype",
        "size_t rank",
        "int64_t *shape",
        "void *data // NULL in output_shapes. Never write to an input.",
    ],
    "NxrtAttribute // A single number arrives as a list of one.": [
        "const char *name",
        "int64_t kind",
        "size_t count",
        "const void *data // int64_t, float, or char with a NUL after the last.",
    ],
    "NxrtOp // It must live as long as its factory.": [
        "const char *domain",
        "const char *op_type",
        "size_t input_count // At least 1. A node may omit any input but the first.",
        "size_t output_count",
        "const int64_t *output_types // NULL, or an entry of 0, means the first input's type.",
    ],
    "NxrtNode // Borrowed for one call.": [
        "const NxrtOp *op",
        "const int64_t *input_types // 0 for an omitted input.",
        "size_t attribute_count",
        "const NxrtAttribute *const *attributes",
    ],
    "NxrtKernel // Serves nodes with equal attributes and types. An omitted input is NULL.": [
        "void (*release)(NxrtKernel *self)",
        f"NxrtStatus (*output_shapes)(NxrtKernel *self, {_TENSORS})"
        " // Sets each output's rank, and its shape, which has room for NXRT_MAX_RANK sizes.",
        f"NxrtStatus (*execute)(NxrtKernel *self, {_TENSORS})"
        " // Runs without the GIL, on any thread, and on several at once.",
    ],
    "NxrtProvider // One for each session that uses the factory's ops.": [
        "void (*release)(NxrtProvider *self)",
        "NxrtStatus (*create_kernel)(NxrtProvider *self, const NxrtNode *node, NxrtKernel **kernel)"
        " // NXRT_UNSUPPORTED declines the node, with the message as the reason.",
    ],
    "NxrtFactory": [
        "void (*release)(NxrtFactory *self)",
        "size_t device_count // 0 if the library cannot work on this machine.",
        "size_t op_count",
        "const NxrtOp *const *ops",
        "NxrtStatus (*create_provider)(NxrtFactory *self, NxrtProvider **provider)",
    ],
}
DECLARATIONS = [
    "NxrtStatus NxrtNegotiate(const NxrtVersion *host, NxrtVersion *plugin)",
    "NxrtStatus NxrtCreateEpFactories(NxrtFactory **factories, size_t capacity, size_t *count)",
]

_TYPES: dict[str, Any] = {
    "void": None,
    "char": ctypes.c_char,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
}


def _declared(declaration: str) -> tuple[str, Any]:
    """The name and the ctypes type. Every pointer to data is a plain address."""
    if function := re.fullmatch(r"(\w+) \(?\*?(\w+)\)?\((.*)\)", declaration):
        parameters = (_declared(each)[1] for each in function[3].split(", "))
        return function[2], ctypes.CFUNCTYPE(_TYPES[function[1]], *parameters)
    if array := re.fullmatch(r"(\w+) (\w+)\[(\d+)\]", declaration):
        return array[2], _TYPES[array[1]] * int(array[3])
    kind, *_, name = re.findall(r"\w+", declaration)
    return name, ctypes.c_void_p if "*" in declaration else _TYPES[kind]


def split_comment(line: str) -> tuple[str, str]:
    return line.partition(" // ")[::2]


def members(heading: str) -> list[tuple[str, str]]:
    return [split_comment(line) for line in ("size_t struct_size", *DEFINITION[heading])]


STRUCTS: dict[str, Any] = {}
for _heading in DEFINITION:
    _name, _fields = split_comment(_heading)[0], [_declared(x) for x, _ in members(_heading)]
    STRUCTS[_name] = _TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": _fields})
EXPORTS = dict(map(_declared, DECLARATIONS))
