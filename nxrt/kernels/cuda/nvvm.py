"""Lets the functions that are traced for the CPU be traced for NVVM, which is an older LLVM."""

from __future__ import annotations

import dataclasses
from typing import Any

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.values import Value, llvm_type
from nxrt.target import LEVELS

TARGET = dataclasses.replace(
    LEVELS["armv8-a"], name="cuda", triple="nvptx64-nvidia-cuda", cpu="", features=("fma",)
)
"""The `Target` under which functions are traced for a GPU. Only its features matter."""

_LIBDEVICE = {"fmuladd": "fma"} | {
    name: name for name in ("fma", "sqrt", "fabs", "floor", "ceil", "rint", "trunc", "copysign")
}
_COMPARISONS = {"smin": "<", "smax": ">", "umin": "<", "umax": ">"}
_WORD = ir.IntType(32)
_ALL_LANES, _BUTTERFLY, _LAST_LANE = _WORD(-1), _WORD(3), _WORD(31)


class Builder:
    """Wraps an `IRBuilder`, and replaces the instructions that NVVM lacks or gets wrong."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self.module = ir.Module()
        """Takes the declarations of LLVM's intrinsics, which `call` then replaces."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self._builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self._builder.call(function, arguments)

    def _libdevice(self, name: str, *arguments: Any, suffix: str = "") -> Any:
        kind = arguments[0].type
        single = "f" * isinstance(kind, ir.FloatType)
        return self.external(f"__nv_{name}{single}{suffix}", kind, *arguments)

    def call(self, function: Any, arguments: Any) -> Any:
        name = function.name.split(".")[1]
        if name in _LIBDEVICE:
            return self._libdevice(_LIBDEVICE[name], *arguments)
        if name not in _COMPARISONS:
            raise TypeError(f"{function.name} has no CUDA form")
        compare = self.icmp_signed if name[0] == "s" else self.icmp_unsigned
        return self.select(compare(_COMPARISONS[name], *arguments), *arguments)

    def fmul(self, a: Any, b: Any) -> Any:
        """A rounded product: NVVM would contract a plain one, and spoil compensated sums."""
        name = "__nv_fmul_rn" if isinstance(a.type, ir.FloatType) else "__nv_dmul_rn"
        return self.external(name, a.type, a, b)

    def frem(self, a: Any, b: Any) -> Any:
        return self._libdevice("fmod", a, b)

    def fneg(self, x: Any) -> Any:
        return self.fsub(x.type(-0.0), x)

    def _insert(self, instruction: Any) -> None:
        """Replaces `freeze`, the one instruction inserted directly, with a no-op cast."""
        [operand] = instruction.operands
        assert instruction.opname == "freeze"
        instruction.descr = lambda text: text.append(
            f"bitcast {operand.type} {operand.get_reference()} to {operand.type}\n"
        )
        self._builder._insert(instruction)


def unrolling(builder: Any) -> Any:
    """The metadata that has a loop unrolled. LLVM wants it to start with itself."""
    module = builder.module
    node = ir.values.MDValue(module, [], str(len(module.metadata)))
    node.operands = node, module.add_metadata(["llvm.loop.unroll.full"])
    return node


def _assembly(x: Value, text: str, constraints: str, dtype: DType) -> Value:
    signature = ir.FunctionType(llvm_type(dtype), [x.llvm.type])
    return x.holding(x.builder.asm(signature, text, constraints, [x.llvm], False), dtype)


def widen_float16(bits: Value) -> Value:
    return _assembly(bits, "cvt.f32.f16 $0, $1;", "=f,h", DType.float32)


def narrow_float16(x: Value) -> Value:
    if x.dtype is DType.float64:
        return _assembly(x, "cvt.rn.f16.f64 $0, $1;", "=h,d", DType.uint16)
    return _assembly(x, "cvt.rn.f16.f32 $0, $1;", "=h,f", DType.uint16)


def shuffle_word(word: Value, distance: Value) -> Value:
    """`shfl.sync.bfly`: the uint32 of lane `lane ^ distance`. The whole warp must call it."""
    result = ir.LiteralStructType((_WORD, ir.IntType(1)))
    arguments = _ALL_LANES, _BUTTERFLY, word.llvm, distance.to(DType.int32).llvm, _LAST_LANE
    pair = word.builder.external("llvm.nvvm.shfl.sync.i32", result, *arguments)
    return word.holding(word.builder.extract_value(pair, 0))
