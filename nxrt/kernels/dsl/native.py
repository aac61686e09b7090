"""What the executor needs beyond Numba: raw addresses, C calls, atomics, checked arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.values import Pointer, Value, llvm_type

_WORD = ir.IntType(64)


@lanewise
def pointer_to(address: Value, dtype: DType) -> Pointer:
    pointer = address.builder.inttoptr(address.llvm, llvm_type(dtype).as_pointer())
    return Pointer(address.builder, pointer, dtype)


@lanewise
def address_of(pointer: Pointer) -> Value:
    return Value(pointer.builder, pointer.builder.ptrtoint(pointer.llvm, _WORD), DType.int64)


@lanewise
def call(function: Value, *arguments: Value | Pointer) -> Value:
    """Call a C function whose arguments, and result if any, are all a word wide."""
    builder = function.builder
    words = [(address_of(x) if isinstance(x, Pointer) else x).llvm for x in arguments]
    signature = ir.FunctionType(_WORD, [_WORD] * len(words))
    result = builder.call(builder.inttoptr(function.llvm, signature.as_pointer()), words)
    return Value(builder, result, DType.int64)


@lanewise
def exchange(pointer: Pointer, value: Value) -> Value:
    return value.holding(pointer.builder.atomic_rmw("xchg", pointer.llvm, value.llvm, "seq_cst"))


@lanewise
def load_acquire(pointer: Pointer) -> Value:
    word = pointer.builder.load_atomic(pointer.llvm, "acquire", 8)
    return Value(pointer.builder, word, pointer.dtype)


@lanewise
def store_release(pointer: Pointer, value: Value) -> None:
    pointer.builder.store_atomic(value.llvm, pointer.llvm, "release", 8)


def _with_overflow(a: Value, pair: object) -> tuple[Value, Value]:
    result, overflowed = (a.builder.extract_value(pair, part) for part in (0, 1))
    return a.holding(result), a.holding(overflowed, DType.bool_)


@lanewise
def checked_add(a: Value, b: Value) -> tuple[Value, Value]:
    """The sum, and whether it overflowed."""
    return _with_overflow(a, a.builder.sadd_with_overflow(a.llvm, b.llvm))


@lanewise
def checked_multiply(a: Value, b: Value) -> tuple[Value, Value]:
    return _with_overflow(a, a.builder.smul_with_overflow(a.llvm, b.llvm))


def switch(selector: Value, cases: Mapping[int, Callable[[], None]]) -> None:
    """Emit a jump table. `selector` must equal one of the keys: there is no default case."""
    builder = selector.builder
    impossible, done = (builder.append_basic_block(name) for name in ("impossible", "done"))
    table = builder.switch(selector.llvm, impossible)
    for number, case in cases.items():
        block = builder.append_basic_block(f"case{number:d}")
        table.add_case(int(number), block)
        builder.position_at_end(block)
        case()
        builder.branch(done)
    builder.position_at_end(impossible)
    builder.unreachable()
    builder.position_at_end(done)
