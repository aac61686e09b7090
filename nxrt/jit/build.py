"""Turns a Python kernel into position-independent object code for a chosen CPU.

Numba types and lowers the function; we optimise and emit it ourselves. That does LLVM's work
once, not twice, and lets one machine build for another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, compiler, config, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import PointerType
from nxrt.kernels.dsl.values import tracing_for
from nxrt.target import Target

Parameter = DType | None
"""A pointer to this type, or an int64."""

_WORD = ir.IntType(64)
_DEBUG_SETTINGS = "BOUNDSCHECK", "DEBUG_JIT", "DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES"
"""Numba's settings that would change code which the cache keeps for other processes."""


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Collects Numba's IR instead of compiling it."""

    def add_llvm_module(self, module: Any) -> None:
        self._final_module.link_in(module)

    def linked_module(self) -> Any:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        return self._final_module


@contextmanager
def compiling(*settings: str) -> Iterator[None]:
    """Holds Numba's lock, with `settings` off and `DISABLE_JIT` too: ORT needs native code."""
    with global_compiler_lock:
        config.reload_config()
        chosen = {name: getattr(config, name) for name in ("DISABLE_JIT", *settings)}
        try:
            vars(config).update(dict.fromkeys(chosen, 0))
            yield
        finally:
            vars(config).update(chosen)


def _numba_type(parameter: Parameter) -> Any:
    return types.int64 if parameter is None else PointerType(parameter)


def _entry_module(
    symbol: str, described: Any, direct: int, framed: bool, library: Any, target: Target
) -> Any:
    """The C function `int64 symbol(int64 *frame, direct arguments...)`."""
    context = cpu_target.target_context
    module = library.create_ir_module(symbol)
    words = [_WORD.as_pointer()] * framed + [_WORD] * direct
    entry = ir.Function(module, ir.FunctionType(_WORD, words), symbol)
    # Without these LLVM splits 512-bit vectors in two, and large frames skip the guard page.
    for attribute in (
        f'"min-legal-vector-width"="{8 * target.vector_bytes}"',
        f'"prefer-vector-width"="{8 * target.vector_bytes}"',
        '"probe-stack"="inline-asm"',
    ):
        set.add(entry.attributes, attribute)
    builder = ir.IRBuilder(entry.append_basic_block())
    values = list(entry.args[framed:])
    for position in range(len(described.argtypes) - direct):
        values.append(builder.load(builder.gep(entry.args[0], [_WORD(position)])))
    arguments = [
        builder.inttoptr(value, context.get_value_type(kind))
        if isinstance(kind, PointerType)
        else value
        for value, kind in zip(values, described.argtypes, strict=True)
    ]
    signature = context.call_conv.get_function_type(described.restype, described.argtypes)
    body = cgutils.get_or_insert_function(module, signature, described.llvm_func_name)
    status, result = context.call_conv.call_function(
        builder, body, described.restype, described.argtypes, arguments
    )
    builder.ret(builder.select(status.is_error, _WORD(-1), result))
    return module


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _optimize(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels spell out their own vectors and unrolling.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


@compiling(*_DEBUG_SETTINGS)
def optimized_module(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    direct: int,
    symbol: str,
    target: Target,
    framed: bool = True,
) -> Any:
    """LLVM IR that exports `function` as `symbol`.

    The first `direct` parameters arrive in registers. If `framed`, a pointer to the rest comes
    before them. The function returns an int64 error code, and must neither raise nor allocate.
    """
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites = flags.forceinline = True
    flags.error_model = "numpy"
    typing, context = cpu_target.typing_context, cpu_target.target_context
    library = _UnoptimizedLibrary(context.codegen(), symbol)
    kinds = tuple(map(_numba_type, parameters))
    with tracing_for(target):
        result = compiler.compile_extra(
            typing, context, function, kinds, types.int64, flags, {}, library
        )
    library.add_ir_module(_entry_module(symbol, result.fndesc, direct, framed, library, target))

    module, machine = library.linked_module(), _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != symbol:
            item.linkage = "internal"
    _optimize(module, machine)
    return module


@global_compiler_lock  # type: ignore[untyped-decorator]
def object_code(module: Any, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(module))


@global_compiler_lock  # type: ignore[untyped-decorator]
def assembly(module: Any, target: Target) -> str:
    return str(_machine(target).emit_assembly(module))
