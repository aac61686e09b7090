"""The adapter from the executor's calling convention to a plugin's `execute`. It needs no Numba.

entry(frame, start, stop):
    build an NxrtTensor on the stack for each input and output
    status = execute(kernel, inputs, outputs)
    return 0 if the status is OK, else an error code that stands for its message
"""

from __future__ import annotations

import ctypes
import hashlib
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from nxrt.extend import native
from nxrt.extend.calls import Layout
from nxrt.extend.contract import STRUCTS, Code
from nxrt.jit import loader
from nxrt.runtime import failures
from nxrt.target import Target

_WORD = ir.IntType(64)
_STATUS, _TENSOR = STRUCTS["NxrtStatus"], STRUCTS["NxrtTensor"]


_POST = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(_STATUS))(
    lambda status: failures.post(native.outcome(status.contents)[1])
)


def _module(layout: Layout, symbol: str) -> ir.Module:
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD, _WORD]), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())

    def word(base: Any, position: int) -> Any:
        return builder.load(builder.gep(base, [_WORD(position)]))

    def on_stack(words: list[Any]) -> Any:
        place = builder.alloca(_WORD, len(words))
        for position, value in enumerate(words):
            builder.store(value, builder.gep(place, [_WORD(position)]))
        return builder.ptrtoint(place, _WORD)

    frame, tensors = entry.args[0], []
    for slot in layout.slots():
        members = slot and {
            "struct_size": _WORD(ctypes.sizeof(_TENSOR)),
            "dtype": _WORD(slot[0].dtype.value),
            "rank": _WORD(slot[0].rank),
            "shape": word(frame, slot[1] + layout.count),
            "data": word(frame, slot[1]),
        }
        tensors.append(on_stack([members[x] for x, _ in _TENSOR._fields_]) if members else _WORD(0))
    execute, kernel, post = (word(frame, 2 * layout.count + i) for i in range(3))
    status = builder.alloca(ir.ArrayType(_WORD, ctypes.sizeof(_STATUS) // 8))
    words, split = builder.bitcast(status, _WORD.as_pointer()), len(layout.inputs)
    builder.store(_WORD(0), words)
    signature = ir.FunctionType(ir.VoidType(), [status.type, _WORD, _WORD, _WORD])
    arguments = [status, kernel, on_stack(tensors[:split]), on_stack(tensors[split:])]
    builder.call(
        builder.inttoptr(execute, signature.as_pointer()), arguments, arg_attrs={0: "sret"}
    )
    is_whole = builder.icmp_unsigned(">=", word(words, 0), _WORD(ctypes.sizeof(_STATUS)))
    with builder.if_then(is_whole):
        code = word(words, _STATUS.code.offset // 8)
        with builder.if_then(builder.icmp_signed("==", code, _WORD(Code.OK.value))):
            builder.ret(_WORD(0))
    reporter = builder.inttoptr(post, ir.FunctionType(_WORD, [words.type]).as_pointer())
    builder.ret(builder.call(reporter, [words]))
    return module


@dataclass(frozen=True)
class Trampoline:
    layout: Layout
    path: str
    kernel: object
    """A program that holds this keeps the kernel alive, and so the library loaded."""

    @staticmethod
    def extras(execute: int, kernel: int) -> tuple[int, ...]:
        """The frame's last words. The code holds no address, so equal layouts can share it."""
        return execute, kernel, ctypes.cast(_POST, ctypes.c_void_p).value or 0

    @property
    def _symbol(self) -> str:
        return f"nxrt_plugin_{hashlib.sha256(repr(self.layout).encode()).hexdigest()[:40]}"

    def _emit(self, method: str) -> Any:
        return getattr(loader.plain_machine(), method)(llvm.parse_assembly(self.llvm_ir()))

    def object_code(self, target: Target) -> None:
        """It is not stored: LLVM emits it in about a millisecond."""

    def address(self, target: Target) -> int:
        if not loader.is_loaded(self._symbol):
            loader.load(self._symbol, self._emit("emit_object"))
        return loader.address(self._symbol)

    def source(self) -> str:
        return f"# Native code in {self.path!r}."

    def llvm_ir(self) -> str:
        return str(_module(self.layout, self._symbol))

    def assembly(self) -> str:
        return str(self._emit("emit_assembly"))
