"""Lets Numba code hold SIMD vectors and call functions written on `Value` objects.

A `@lanewise` function is traced straight into its caller. It serves scalars and vectors of
any width, and costs none of the compile time that a nested Numba function would.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import TypingError, from_dtype, types
from numba.extending import lower_builtin, models, register_model

from nxrt import dtypes, numba_private
from nxrt.dtypes import DType
from nxrt.kernels.dsl.values import Pointer, Span, Value, llvm_type, where


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: DType, count: int) -> None:
        self.element, self.count = element, count
        super().__init__(f"{element}x{count}")


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int, full: bool) -> None:
        self.count, self.full = count, full
        super().__init__(f"{'full' if full else 'partial'}_span{count}")


class PointerType(types.CPointer):  # type: ignore[misc]
    """Our own subclass, so that pointer arithmetic stays out of other people's Numba code."""

    def __init__(self, element: DType) -> None:
        # A narrow float is loaded as unsigned bits.
        self.element = element.unsigned if element.is_narrow_float else element
        super().__init__(from_dtype(self.element.storage))
        self.name = f"{self.element}_pointer"


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.count))


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, ir.IntType(64))


register_model(PointerType)(models.PointerModel)


def _wrap(builder: Any, kind: Any, llvm: Any, wants_literal: bool = False) -> Any:
    """A Numba argument as the object that a traced function sees."""
    if wants_literal and isinstance(kind, types.Literal):
        return kind.literal_value
    kind = types.unliteral(kind)
    if isinstance(kind, VectorType):
        return Value(builder, llvm, kind.element, kind.count)
    if isinstance(kind, SpanType):
        return Span(kind.count, None if kind.full else Value(builder, llvm, DType.int64))
    if isinstance(kind, PointerType):
        return Pointer(builder, llvm, kind.element)
    if isinstance(kind, types.NumberClass):
        return dtypes.from_numpy(numba_private.as_dtype(kind.instance_type))
    if isinstance(kind, types.BaseTuple):
        items = (_wrap(builder, k, builder.extract_value(llvm, i)) for i, k in enumerate(kind))
        return kind.instance_class(*items) if hasattr(kind, "fields") else tuple(items)
    if isinstance(kind, types.Number | types.Boolean):
        return Value(builder, llvm, dtypes.from_numpy(numba_private.as_dtype(kind)))
    raise TypeError(f"cannot take a {kind}")


def _type_of(result: Any) -> Any:
    if isinstance(result, Value):
        if result.count is None:
            return from_dtype(result.dtype.storage)
        return VectorType(result.dtype, result.count)
    if isinstance(result, Span):
        return SpanType(result.count, result.active is None)
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    if isinstance(result, tuple):
        return types.Tuple([_type_of(item) for item in result])
    return types.none


def _unwrap(context: Any, builder: Any, result: Any) -> Any:
    if isinstance(result, Span):
        return ir.IntType(64)(result.count) if result.active is None else result.active.llvm
    if isinstance(result, tuple):
        items = [_unwrap(context, builder, item) for item in result]
        return numba_private.make_tuple(context, builder, _type_of(result), items)
    if result is None:
        return numba_private.make_constant(context, builder, types.none, None)
    return result.llvm


def lanewise(function: Callable[..., Any], gives: Any = None) -> Callable[..., Any]:
    """Make `function` callable from Numba code as well as from other traced functions.

    A parameter annotated `int` receives a compile-time constant; one that is passed a NumPy
    scalar type receives a `DType`. `gives`, the result's Numba type, saves a trace to find it,
    and so does the annotation `-> None`.
    """
    signature = inspect.signature(function)
    if signature.return_annotation in (None, "None"):
        gives = types.none
    parameters = signature.parameters.values()
    literals = {i for i, p in enumerate(parameters) if p.annotation in (int, "int")}

    def trace(builder: Any, kinds: tuple[Any, ...], llvms: Any) -> Any:
        pairs = enumerate(zip(kinds, llvms, strict=True))
        return function(*(_wrap(builder, kind, llvm, i in literals) for i, (kind, llvm) in pairs))

    @functools.cache
    def result_type(kinds: tuple[Any, ...]) -> Any:
        inputs = [numba_private.llvm_type_of(kind) for kind in kinds]
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), inputs), "scratch")
        builder = ir.IRBuilder(scratch.append_basic_block())
        try:
            return _type_of(trace(builder, kinds, scratch.args))
        except TypeError as error:
            raise TypingError(f"{function.__name__}{kinds}: {error}") from error

    def resolve(arguments: Any) -> Any:
        kinds = [k if i in literals else types.unliteral(k) for i, k in enumerate(arguments)]
        return gives or result_type(tuple(kinds)), *kinds

    def emit(context: Any, builder: Any, call: Any, llvms: Any) -> Any:
        return _unwrap(context, builder, trace(builder, call.args, llvms))

    numba_private.declare_typing(function, resolve)
    lower_builtin(function, types.VarArg(types.Any))(emit)
    return function


def _extend_operator(operation: Any, *patterns: tuple[Any, ...]) -> None:
    """Give an operator, in Numba code, the meaning that it has on traced values."""

    def resolve(arguments: Any) -> Any:
        for pattern in patterns:
            if len(arguments) == len(pattern) and all(map(isinstance, arguments, pattern)):
                result = next(k for k in arguments if isinstance(k, VectorType | PointerType))
                return result, *map(types.unliteral, arguments)
        return None

    def emit(context: Any, builder: Any, call: Any, llvms: Any) -> Any:
        return operation(*map(functools.partial(_wrap, builder), call.args, llvms)).llvm

    numba_private.declare_typing(operation, resolve, is_operator=True)
    for pattern in patterns:
        lower_builtin(operation, *pattern)(emit)


_VECTOR_PAIRS = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
for _add in (operator.add, operator.iadd):
    _extend_operator(_add, *_VECTOR_PAIRS, (PointerType, types.Integer))
for _other in (operator.sub, operator.isub, operator.mul, operator.imul, operator.truediv):
    _extend_operator(_other, *_VECTOR_PAIRS)
_extend_operator(operator.neg, (VectorType,))


def _choosing(prefers: Callable[[Value, Value], Value]) -> Callable[..., Any]:
    def choose(first: Value, *others: Value) -> Value:
        return functools.reduce(lambda best, x: where(prefers(x, best), x, best), others, first)

    return lanewise(choose)


# Numba would compile a function for each signature of these. The operands must have one type.
numba_private.stand_ins.update(
    {
        id(min): _choosing(operator.lt),
        id(max): _choosing(operator.gt),
        id(abs): lanewise(lambda x: abs(x)),
        id(int): lanewise(lambda x: x.to(DType.int64)),
    }
)
