"""Makes a function on `Value`s callable from a CUDA kernel, so both devices share their maths.

For a GPU it is traced into the kernel. The simulator runs kernels as Python, so there it is
traced into a small function for the CPU, once for each set of types.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import cuda, from_dtype
from numba.cuda import types
from numba.cuda.extending import intrinsic

from nxrt import dtypes, numba_private
from nxrt.dtypes import DType
from nxrt.kernels.cuda import nvvm
from nxrt.kernels.dsl.values import Value, llvm_type, tracing_for

IS_SIMULATED = numba_private.cuda_is_simulated()

Traced = Callable[..., Value]
Kind = tuple[DType, bool]
"""An argument's type, and whether the argument is that type itself instead of a value."""


def inlined(function: Callable[..., Any]) -> Any:
    """A device function. Unless it is inlined, compiling one asks the driver for a current GPU."""
    return cuda.jit(function, device=True, inline="always")


_simulated_arrays: dict[tuple[Any, ...], Any] = {}


def _simulated_shared_array(shape: Any, kind: Any) -> Any:
    """Replaces the simulator's `cuda.shared.array`, where a race can give threads two arrays."""
    key = sys._getframe(1).f_code, sys._getframe(1).f_lineno, shape, kind
    return _simulated_arrays.setdefault(key, np.empty(shape, kind))


@inlined
def _shared_array(shape: Any, kind: Any) -> Any:
    return cuda.shared.array(shape, kind, alignment=16)


shared_array = _simulated_shared_array if IS_SIMULATED else _shared_array


def _unroll(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numba_private.mark_loop(builder, nvvm.unrolling(builder))
        return numba_private.make_constant(context, builder, types.none, None)

    return types.none(), emit


unroll = (lambda: None) if IS_SIMULATED else intrinsic(_unroll)
"""As the last statement of a loop with constant bounds, it stands for CUDA C's `#pragma unroll`."""


@functools.cache
def on_device(function: Traced) -> Any:
    return _for_simulator(function) if IS_SIMULATED else _for_gpu(function)


def _trace(function: Traced, builder: Any, kinds: Sequence[Kind], operands: Sequence[Any]) -> Value:
    pairs = zip(kinds, operands, strict=True)
    return function(*(d if is_type else Value(builder, x, d) for (d, is_type), x in pairs))


def _start_function(parameters: Sequence[Any]) -> Any:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "traced")
    return ir.IRBuilder(function.append_basic_block())


def _for_gpu(function: Traced) -> Any:
    def trace(builder: Any, kinds: Sequence[Kind], operands: Sequence[Any]) -> Value:
        with tracing_for(nvvm.TARGET):
            return _trace(function, nvvm.Builder(builder), kinds, operands)

    @functools.cache
    def result_type(kinds: tuple[Kind, ...]) -> Any:
        builder = _start_function([llvm_type(dtype) for dtype, _ in kinds])
        return from_dtype(trace(builder, kinds, builder.function.args).dtype.storage)

    def definition(typing_context: Any, *arguments: Any) -> Any:
        arguments = tuple(map(types.unliteral, arguments))
        kinds = tuple(map(_kind_in_numba, arguments))

        def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            operands = [builder.extract_value(packed[0], i) for i in range(len(kinds))]
            return trace(builder, kinds, operands).llvm

        return result_type(kinds)(types.StarArgTuple.from_types(arguments)), emit

    definition.__name__ = function.__name__
    return intrinsic(definition)


def _kind_in_numba(kind: Any) -> Kind:
    is_type = isinstance(kind, types.NumberClass)
    storage = numba_private.as_dtype(kind.instance_type if is_type else kind)
    return dtypes.from_numpy(storage), is_type


def _for_simulator(function: Traced) -> Callable[..., Any]:
    @functools.cache
    def compiled(*classes: Any) -> tuple[Any, Any]:
        kinds = [
            (dtypes.from_numpy(x[0] if isinstance(x, tuple) else x), isinstance(x, tuple))
            for x in classes
        ]
        with numba_private.compiler_lock:  # The simulator's threads get here at once.
            return _compile_for_host(function, kinds)

    def call(*arguments: Any) -> Any:
        classes: list[Any] = [(x,) if isinstance(x, type) else type(x) for x in arguments]
        native, result = compiled(*classes)
        parts = (b"" if isinstance(x, type) else np.asarray(x).tobytes() for x in arguments)
        words = ctypes.create_string_buffer(b"".join(part.ljust(8, b"\0") for part in parts))
        native(words)
        return np.frombuffer(words.raw, result, 1)[0]

    return call


def _compile_for_host(function: Traced, kinds: Sequence[Kind]) -> tuple[Any, Any]:
    """A function that finds each argument in one word of a buffer, and leaves its result first."""
    word = ir.IntType(64)
    builder = _start_function([word.as_pointer()])

    def slot(position: int, dtype: DType) -> Any:
        address = builder.gep(builder.function.args[0], [word(position)])
        return builder.bitcast(address, llvm_type(dtype).as_pointer())

    operands = [builder.load(slot(i, dtype), align=1) for i, (dtype, _) in enumerate(kinds)]
    result = _trace(function, builder, kinds, operands)
    stored = result.to(DType.uint8) if result.dtype is DType.bool_ else result
    builder.store(stored.llvm, slot(0, stored.dtype), align=1)
    builder.ret_void()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(builder.module)), machine)
    native: Any = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("traced"))
    native.engine = engine
    return native, result.dtype.storage
