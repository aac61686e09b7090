"""The ABI of native plugins. The C header and the ctypes structs both come from this definition.

`python -m nxrt.extend.contract > nxrt/include/nxrt_plugin.h` writes the header.
"""

from __future__ import annotations

import ctypes
import re
from enum import IntEnum
from typing import Any

from nxrt.dtypes import DType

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
_DEFINITION = {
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
_EXPORTS = [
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


def _split(line: str) -> tuple[str, str]:
    return line.partition(" // ")[::2]


def _members(heading: str) -> list[tuple[str, str]]:
    return [_split(line) for line in ("size_t struct_size", *_DEFINITION[heading])]


STRUCTS: dict[str, Any] = {}
for _heading in _DEFINITION:
    _name, _fields = _split(_heading)[0], [_declared(x) for x, _ in _members(_heading)]
    STRUCTS[_name] = _TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": _fields})
EXPORTS = dict(map(_declared, _EXPORTS))

_OPENING = """\
/* The ABI between nxrt and a native plugin. docs/plugins.md explains it.
 * Written by `python -m nxrt.extend.contract`: do not edit.
 *
 * Set struct_size to sizeof the struct. The host releases each factory, provider and kernel that a
 * successful call handed over, once, and after everything that was created from it. */
#ifndef NXRT_PLUGIN_H
#define NXRT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
"""

_CLOSING = f"""\
static inline NxrtStatus nxrt_status(int64_t code, const char *message) {{
  NxrtStatus status = {{sizeof(NxrtStatus), code, {{0}}}};
  for (size_t i = 0; message && message[i] && i + 1 < sizeof status.message; i++)
    status.message[i] = message[i];
  return status;
}}

#ifdef __cplusplus
#define NXRT_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define NXRT_EXPORT __attribute__((visibility("default")))
#endif

/* The host calls nothing in a library that does not export the name {MARKER}. */
NXRT_EXPORT void {MARKER}(void);
NXRT_EXPORT {_EXPORTS[0]};
NXRT_EXPORT {_EXPORTS[1]};

/* Writes the exports of a plugin with one factory: NxrtStatus create(NxrtFactory **factory). */
#define NXRT_PLUGIN(create, capability_bits) \\
  void {MARKER}(void) {{}} \\
  {_EXPORTS[0]} {{ \\
    if (host->struct_size < sizeof *host || plugin->struct_size < sizeof *plugin) \\
      return nxrt_status(NXRT_ERROR, "the host's NxrtVersion is too short"); \\
    NxrtVersion ours = {{sizeof ours, NXRT_ABI_MAJOR, NXRT_ABI_MINOR, (capability_bits)}}; \\
    *plugin = ours; \\
    return nxrt_status(NXRT_OK, NULL); \\
  }} \\
  {_EXPORTS[1]} {{ \\
    if (capacity < 1) return nxrt_status(NXRT_ERROR, "the host has no room for a factory"); \\
    NxrtStatus status = (create)(factories); \\
    *count = status.code == NXRT_OK; \\
    return status; \\
  }}

#endif
"""


def header() -> str:
    groups = [
        {"ABI_MAJOR": MAJOR, "ABI_MINOR": MINOR, "MAX_RANK": MAX_RANK},
        {code.name: code.value for code in Code},
        {f"CAP_{bit.name}": bit.value for bit in Capability},
        {f"ATTRIBUTE_{kind.name}": kind.value for kind in Attribute},
        {str(dtype).upper(): dtype.value for dtype in DType if not dtype.is_float8},
    ]
    parts = [_OPENING, *("".join(f"#define NXRT_{k} {x[k]}\n" for k in x) for x in groups)]
    parts.append("".join(f"typedef struct {name} {name};\n" for name in STRUCTS))
    for heading in _DEFINITION:
        name, comment = _split(heading)
        body = "".join(f"  /* {why} */\n" * bool(why) + f"  {x};\n" for x, why in _members(heading))
        parts.append(f"/* {comment} */\n" * bool(comment) + f"struct {name} {{\n{body}}};\n")
    return "\n".join([*parts, _CLOSING])


if __name__ == "__main__":
    print(header(), end="")
