"""Turns a Python kernel into position-independent object code for a chosen CPU.

Numba types and lowers the function; we optimise and emit it ourselves. That does LLVM's work
once, not twice, and lets one machine build for another.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from nxrt import numba_private
from nxrt.dtypes import DType
from nxrt.kernels.dsl.lanewise import PointerType
from nxrt.kernels.dsl.values import tracing_for
from nxrt.target import Target

Parameter = DType | None
"""A pointer to this type, or an int64."""

_WORD = ir.IntType(64)


def _numba_type(parameter: Parameter) -> Any:
    return types.int64 if parameter is None else PointerType(parameter)


def _define_entry(
    lowered: numba_private.Lowered, symbol: str, direct: int, framed: bool, target: Target
) -> None:
    """The C function `int64 symbol(int64 *frame, direct arguments...)`."""
    words = [_WORD.as_pointer()] * framed + [_WORD] * direct
    entry = ir.Function(lowered.module, ir.FunctionType(_WORD, words), symbol)
    # Without the first two, LLVM splits 512-bit vectors in two.
    for attribute in (
        f'"min-legal-vector-width"="{8 * target.vector_bytes}"',
        f'"prefer-vector-width"="{8 * target.vector_bytes}"',
        *target.abi.entry_attributes,
    ):
        set.add(entry.attributes, attribute)
    builder = ir.IRBuilder(entry.append_basic_block())
    frame = (builder.load(builder.gep(entry.args[0], [_WORD(i)])) for i in itertools.count())
    values = itertools.chain(entry.args[framed:], frame)

    def read(kind: Any) -> Any:
        held = numba_private.llvm_type_of(kind)
        if not isinstance(kind, types.BaseTuple):
            return next(values) if kind == types.int64 else builder.inttoptr(next(values), held)
        whole = held(ir.Undefined)
        for position, field in enumerate(kind):
            whole = builder.insert_value(whole, read(field), position)
        return whole

    arguments = [read(kind) for kind in lowered.kinds]
    has_raised, result = lowered.call(builder, arguments)
    builder.ret(builder.select(has_raised, _WORD(-1), result))


@functools.cache
def _machine(target: Target, model: str = "small") -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic" if model == "small" else "static",  # A large model holds whole addresses.
        codemodel=model,
    )


def _optimize(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels spell out their own vectors and unrolling.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


@numba_private.compiling(for_cache=True)
def optimized_module(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    direct: int,
    symbol: str,
    target: Target,
    framed: bool = True,
    args: Any = None,
) -> Any:
    """LLVM IR that exports `function` as `symbol`.

    The first `direct` parameters arrive in registers. If `framed`, a pointer to the rest comes
    before them. If `args` is a class of named tuple, the function gets the last ones in that.
    It returns an int64 error code, and must neither raise nor allocate.
    """
    kinds = tuple(map(_numba_type, parameters))
    if args:
        first = -len(args._fields)
        kinds = *kinds[:first], types.BaseTuple.from_types(kinds[first:], args)
    with tracing_for(target):
        lowered = numba_private.Lowered(function, kinds, symbol)
    _define_entry(lowered, symbol, direct, framed, target)
    return exporting(lowered.link(), symbol, target)


def exporting(module: Any, symbol: str, target: Target) -> Any:
    """`module`, optimised for `target`, with every definition but `symbol` made private."""
    machine = _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != symbol:
            item.linkage = "internal"
    _optimize(module, machine)
    return module


@numba_private.compiling()
def object_code(module: Any, target: Target, imports_data: bool = False) -> bytes:
    """`imports_data` says that the code may take the address of something in another library."""
    model = target.abi.far_data_model if imports_data else "small"
    return bytes(_machine(target, model).emit_object(module))


@numba_private.compiling()
def assembly(module: Any, target: Target) -> str:
    return str(_machine(target).emit_assembly(module))
