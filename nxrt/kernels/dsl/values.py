"""Tracing: Python objects that stand for machine values, and emit LLVM IR when they are used.

A Python number takes the type of the other operand, so a literal never widens float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from nxrt.dtypes import DType
from nxrt.target import Target, host

_target: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target:
    """The CPU that the code being traced is for."""
    return _target.get() or host()


@contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def llvm_type(dtype: DType, count: int | None = None) -> Any:
    if dtype.is_float:
        element = {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype is DType.bool_ else 8 * dtype.itemsize)
    return element if count is None else ir.VectorType(element, count)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else str(kind.intrinsic_name)


def call_llvm(
    builder: Any, name: str, overloads: Sequence[Any], result: Any, arguments: Sequence[Any]
) -> Any:
    """Call `llvm.<name>`, whose full name is spelled from the types in `overloads`."""
    full_name = ".".join(["llvm", name, *map(_suffix, overloads)])
    function = builder.module.globals.get(full_name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, full_name)
    return builder.call(function, arguments)


class _Freeze(ir.Instruction):  # type: ignore[misc]
    """Turns poison into some fixed value. llvmlite has no builder method for it."""

    def __init__(self, builder: Any, operand: Any) -> None:
        super().__init__(builder.block, operand.type, "freeze", [operand])
        builder._insert(self)


_Operator = Callable[["Value", "Value | float"], "Value"]


def _arithmetic(
    floating: str | None, signed: str | None, unsigned: str | None = None
) -> tuple[_Operator, _Operator]:
    def operate(left: Operand, right: Operand) -> Value:
        if hasattr(right, "__len__"):
            return NotImplemented
        a, b = align(left, right)
        name = {"float": floating, "int": signed}.get(a.dtype.kind, unsigned or signed)
        if name is None:
            raise TypeError(f"no such operation on {a.dtype}")
        return a.holding(getattr(a.builder, name)(a.llvm, b.llvm))

    return operate, lambda right, left: operate(left, right)


def _comparison(symbol: str) -> _Operator:
    def compare(left: Value, right: Operand) -> Value:
        a, b = align(left, right)
        if a.dtype.is_float:
            emit = a.builder.fcmp_unordered if symbol == "!=" else a.builder.fcmp_ordered
        else:
            emit = a.builder.icmp_signed if a.dtype.kind == "int" else a.builder.icmp_unsigned
        return a.holding(emit(symbol, a.llvm, b.llvm), DType.bool_)

    return compare


class Value:
    """A scalar, or a vector of `count` lanes. `//` and `%` truncate, as in C."""

    def __init__(self, builder: Any, llvm: Any, dtype: DType, count: int | None = None) -> None:
        self.builder, self.llvm, self.dtype, self.count = builder, llvm, dtype, count

    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None)
    __floordiv__, __rfloordiv__ = _arithmetic(None, "sdiv", "udiv")
    __mod__, __rmod__ = _arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _arithmetic(None, "and_")
    __or__, __ror__ = _arithmetic(None, "or_")
    __xor__, __rxor__ = _arithmetic(None, "xor")
    __lshift__, __rlshift__ = _arithmetic(None, "shl")
    __rshift__, __rrshift__ = _arithmetic(None, "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _comparison("==")(self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _comparison("!=")(self, other)

    def __bool__(self) -> bool:
        raise TypeError("a machine value has no truth while tracing: use where() or branch()")

    def __neg__(self) -> Value:
        return self.holding(self.builder.fneg(self.llvm)) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_float else where(self < 0, -self, self)

    def holding(self, llvm: Any, dtype: DType | None = None) -> Value:
        """Wraps an LLVM value that has the same number of lanes as this one."""
        return Value(self.builder, llvm, dtype or self.dtype, self.count)

    def constant(self, number: float | Sequence[float], dtype: DType | None = None) -> Value:
        """A constant with as many lanes as this value: one number, or one for each lane."""
        dtype = dtype or self.dtype
        with np.errstate(over="ignore"):
            convert: Any = (lambda x: float(dtype.storage.type(x))) if dtype.is_float else int
            if isinstance(number, Sequence):
                content = [convert(item) for item in number]
            else:
                content = convert(number) if self.count is None else [convert(number)] * self.count
        return self.holding(ir.Constant(llvm_type(dtype, self.count), content), dtype)

    def spread(self, count: int | None) -> Value:
        """Broadcasts a scalar to `count` lanes. A vector must have that many already."""
        if self.count == count:
            return self
        if self.count is not None:
            raise TypeError(f"cannot mix {self.count} lanes with {count}")
        single = ir.Constant(llvm_type(self.dtype, 1), None)
        first = self.builder.insert_element(single, self.llvm, ir.IntType(32)(0))
        return Value(self.builder, first, self.dtype, 1).shuffle([0] * (count or 0))

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """`concatenate([self, other])[picks]`."""
        mask = ir.Constant(llvm_type(DType.int32, len(picks)), list(picks))
        second = self if other is None else other
        picked = self.builder.shuffle_vector(self.llvm, second.llvm, mask)
        return Value(self.builder, picked, self.dtype, len(picks))

    def lane(self, index: int | Value) -> Value:
        position = index.llvm if isinstance(index, Value) else ir.IntType(32)(index)
        return Value(self.builder, self.builder.extract_element(self.llvm, position), self.dtype)

    def with_lane(self, index: int | Value, item: Value) -> Value:
        position = index.llvm if isinstance(index, Value) else ir.IntType(32)(index)
        return self.holding(self.builder.insert_element(self.llvm, item.llvm, position))

    def bits(self, dtype: DType) -> Value:
        """A bit cast to another type of the same width."""
        return self.holding(self.builder.bitcast(self.llvm, llvm_type(dtype, self.count)), dtype)

    def to(self, dtype: DType) -> Value:
        """Convert as C does. A float outside an integer type's range gives an arbitrary integer."""
        source, builder = self.dtype, self.builder
        if dtype is source:
            return self
        if dtype is DType.bool_:
            return self != 0
        widens = dtype.itemsize > source.itemsize or source is DType.bool_
        if source.is_float and dtype.is_float:
            emit = builder.fpext if widens else builder.fptrunc
        elif source.is_float:
            if dtype.itemsize < 4:
                return self.to(DType.int32).to(dtype)
            emit = builder.fptosi if dtype.kind == "int" else builder.fptoui
            converted = emit(self.llvm, llvm_type(dtype, self.count))
            return self.holding(_Freeze(builder, converted), dtype)
        elif dtype.is_float:
            emit = builder.sitofp if source.kind == "int" else builder.uitofp
        elif widens:
            emit = builder.sext if source.kind == "int" else builder.zext
        else:
            emit = builder.trunc if dtype.itemsize < source.itemsize else builder.bitcast
        return self.holding(emit(self.llvm, llvm_type(dtype, self.count)), dtype)


Operand = Value | float


def align(*operands: Operand) -> list[Value]:
    """Broadcasts operands to one lane count, and gives Python numbers the type of the others."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if any(value.dtype is not values[0].dtype for value in values):
        raise TypeError(f"mixed types {[value.dtype for value in values]}")
    widest = max(values, key=lambda value: value.count or 0)
    return [
        operand.spread(widest.count) if isinstance(operand, Value) else widest.constant(operand)
        for operand in operands
    ]


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = align(if_true, if_false)
    count = condition.count or a.count
    a, b = a.spread(count), b.spread(count)
    return a.holding(a.builder.select(condition.llvm, a.llvm, b.llvm))


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result share one type, such as `sqrt` or `fma`."""
    values = align(*operands)
    kind = values[0].llvm.type
    arguments = [value.llvm for value in values]
    return values[0].holding(call_llvm(values[0].builder, name, [kind], kind, arguments))


def any_lane(condition: Value) -> Value:
    if condition.count is None:
        return condition
    builder, kind = condition.builder, ir.IntType(condition.count)
    found = builder.icmp_unsigned("!=", builder.bitcast(condition.llvm, kind), kind(0))
    return Value(builder, found, DType.bool_)


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element of `dtype`. Adding moves it by elements."""

    builder: Any
    llvm: Any
    dtype: DType

    def __add__(self, offset: Value | int) -> Pointer:
        if hasattr(offset, "__len__"):
            return NotImplemented
        step = offset.to(DType.int64).llvm if isinstance(offset, Value) else ir.IntType(64)(offset)
        return Pointer(self.builder, self.builder.gep(self.llvm, [step]), self.dtype)

    def reinterpreted(self, dtype: DType) -> Pointer:
        address = self.builder.bitcast(self.llvm, llvm_type(dtype).as_pointer())
        return Pointer(self.builder, address, dtype)


@dataclass(frozen=True, eq=False)
class Span:
    """The extent of a vector access: the first `active` of `count` lanes, or all if it is None."""

    count: int
    active: Value | None = None


class Variable:
    """A mutable value, for assignment inside `loop` or `branch`. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        with initial.builder.goto_entry_block():
            self._slot = initial.builder.alloca(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.holding(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        value.builder.store(value.spread(self._initial.count).llvm, self._slot)


@contextmanager
def loop(start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    """Emit `for index in range(start, stop, step)` around the block."""
    builder = stop.builder
    index = Variable(align(start, stop)[0])
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < stop).llvm, body, done)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    builder.branch(test)
    builder.position_at_end(done)


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit `while condition()` around the block. The condition is traced twice."""
    first = condition()
    builder = first.builder
    body, done = (builder.append_basic_block(name) for name in ("body", "done"))
    builder.cbranch(first.llvm, body, done)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().llvm, body, done)
    builder.position_at_end(done)


def branch(condition: Value, likely: bool | None = None) -> AbstractContextManager[tuple[Any, Any]]:
    """Emit `if` and `else`: enter each of the two blocks that it yields with `with`."""
    return condition.builder.if_else(condition.llvm, likely=likely)


def when(condition: Value, likely: bool | None = None) -> AbstractContextManager[object]:
    return condition.builder.if_then(condition.llvm, likely=likely)
