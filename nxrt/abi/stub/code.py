"""The stub's machine code, and the symbols that it exports in every file format.

- `CreateEpFactories` jumps to the address in the slot. While the slot is empty, as in a process
  that got the path from another one, it returns an `OrtStatus` that says what to do.
- `ReleaseEpFactory` returns NULL, since factories live as long as the process.
- The slot, which Python fills after loading the file.

`RegisterCustomOps` is the code of `CreateEpFactories` again, with a slot of its own.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

CREATE_SYMBOL, RELEASE_SYMBOL = "CreateEpFactories", "ReleaseEpFactory"
SLOT_SYMBOL = "NxrtCreateEpFactoriesSlot"
CUSTOM_OPS_SYMBOL, CUSTOM_OPS_SLOT_SYMBOL = "RegisterCustomOps", "NxrtRegisterCustomOpsSlot"
EMPTY_SLOT_MESSAGE = b"call nxrt.get_library_path() in the process that registers this library\0"

_JUMP_UNLESS_NULL = (
    b"\x48\x85\xc0"  # test rax, rax
    b"\x74\x02"  # jz over the jump
    b"\xff\xe0"  # jmp rax
)
_SYSTEM_V_FAILURE = (
    b"\x50"  # push rax, to align the stack
    b"\xbf\x01\0\0\0"  # mov edi, 1
    b"\xff\x16"  # call [rsi], which is api_base->GetApi
    b"\x59"  # pop rcx
    b"\xbf\x01\0\0\0"  # mov edi, ORT_FAIL
    b"\x48\x8d\x35"  # lea rsi, [message]
)
_WINDOWS_FAILURE = (
    b"\x48\x83\xec\x28"  # sub rsp, 40, for alignment and the callee's four spare words
    b"\xb9\x01\0\0\0"  # mov ecx, 1
    b"\xff\x12"  # call [rdx], which is api_base->GetApi
    b"\x48\x83\xc4\x28"  # add rsp, 40
    b"\xb9\x01\0\0\0"  # mov ecx, ORT_FAIL
    b"\x48\x8d\x15"  # lea rdx, [message]
)


def _x86_64_create(failure: bytes, slot: int, message: int) -> bytes:
    """An address is an instruction's last four bytes, and counts from that instruction's end."""
    code = b"\x48\x8b\x05" + struct.pack("<i", slot - 7)  # mov rax, [slot]
    code += _JUMP_UNLESS_NULL + failure
    code += struct.pack("<i", message - len(code) - 4)
    return code + b"\xff\x20"  # jmp [rax], which is api->CreateStatus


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
class Code:
    create: Callable[[int, int], bytes]
    """The code of `CreateEpFactories`, given the distances to the slot and to the message."""
    release: bytes


_X86_64_RETURN_NULL = b"\x31\xc0\xc3"  # xor eax, eax; ret
X86_64 = Code(partial(_x86_64_create, _SYSTEM_V_FAILURE), _X86_64_RETURN_NULL)
X86_64_WINDOWS = Code(partial(_x86_64_create, _WINDOWS_FAILURE), _X86_64_RETURN_NULL)
AARCH64 = Code(_aarch64_create, b"\0\0\x80\xd2\xc0\x03\x5f\xd6")  # mov x0, 0; ret


def laid_out(parts: Mapping[int, bytes]) -> bytes:
    """Each part at its offset, with zeros between them."""
    image = b""
    for offset, part in parts.items():
        assert len(image) <= offset, "a part of the stub outgrew its place"
        image = image.ljust(offset, b"\0") + part
    return image
