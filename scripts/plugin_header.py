"""Print the plugins' C header: `python scripts/plugin_header.py > nxrt/include/nxrt_plugin.h`."""

from nxrt.dtypes import DType
from nxrt.extend.contract import (
    DECLARATIONS,
    DEFINITION,
    MAJOR,
    MARKER,
    MAX_RANK,
    MINOR,
    STRUCTS,
    Attribute,
    Capability,
    Code,
    members,
    split_comment,
)

_OPENING = """\
/* The ABI between nxrt and a native plugin. docs/plugins.md explains it.
 * Written by `python scripts/plugin_header.py`: do not edit.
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

#ifdef _WIN32
#define NXRT_VISIBLE __declspec(dllexport)
#else
#define NXRT_VISIBLE __attribute__((visibility("default")))
#endif
#ifdef __cplusplus
#define NXRT_EXPORT extern "C" NXRT_VISIBLE
#else
#define NXRT_EXPORT NXRT_VISIBLE
#endif

/* The host calls nothing in a library that does not export the name {MARKER}. */
NXRT_EXPORT void {MARKER}(void);
NXRT_EXPORT {DECLARATIONS[0]};
NXRT_EXPORT {DECLARATIONS[1]};

/* Writes the exports of a plugin with one factory: NxrtStatus create(NxrtFactory **factory). */
#define NXRT_PLUGIN(create, capability_bits) \\
  void {MARKER}(void) {{}} \\
  {DECLARATIONS[0]} {{ \\
    if (host->struct_size < sizeof *host || plugin->struct_size < sizeof *plugin) \\
      return nxrt_status(NXRT_ERROR, "the host's NxrtVersion is too short"); \\
    NxrtVersion ours = {{sizeof ours, NXRT_ABI_MAJOR, NXRT_ABI_MINOR, (capability_bits)}}; \\
    *plugin = ours; \\
    return nxrt_status(NXRT_OK, NULL); \\
  }} \\
  {DECLARATIONS[1]} {{ \\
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
    for heading in DEFINITION:
        name, comment = split_comment(heading)
        body = "".join(f"  /* {why} */\n" * bool(why) + f"  {x};\n" for x, why in members(heading))
        parts.append(f"/* {comment} */\n" * bool(comment) + f"struct {name} {{\n{body}}};\n")
    return "\n".join([*parts, _CLOSING])


if __name__ == "__main__":
    print(header(), end="")
