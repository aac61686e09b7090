"""Every use of the private API of Numba and numba-cuda: `numba.core`, and undocumented attributes.

An upgrade of either changes only this module. Others pass Numba's `context` on to it, and never
look inside. numba-cuda is optional, so only the functions that need it import it.
"""
# ruff: noqa: E402

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir

from nxrt.errors import NxrtError


def _require_release(package: str, found: str, known: str) -> None:
    """A private API that has changed could miscompile silently, so other releases are refused."""
    if not found.startswith(f"{known}."):
        raise NxrtError(f"nxrt needs {package} {known}, and this is {found}: install that release")


_require_release("Numba", numba.__version__, "0.68")
_require_release("llvmlite", llvmlite.__version__, "0.50")  # Tracing uses its `IRBuilder._insert`.

from numba import cloudpickle
from numba.core import (
    analysis,
    cgutils,
    compiler,
    config,
    imputils,
    ir_utils,
    typed_passes,
    types,
    untyped_passes,
)
from numba.core import ir as numba_ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.cpu import CPUContext
from numba.core.datamodel import default_manager
from numba.core.environment import lookup_environment
from numba.core.registry import cpu_target
from numba.core.typing import context as typing_context
from numba.core.typing import templates
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.np import arrayobj, numpy_support

compiler_lock: contextlib.AbstractContextManager[None] = global_compiler_lock
"""It also guards LLVM's global context, which is not thread-safe."""
as_dtype = numpy_support.as_dtype
declare_function = cgutils.get_or_insert_function
pickle_by_value = cloudpickle.dumps

_WORD = ir.IntType(64)
_OWN_CODE = "numba.", "nxrt."
_DEBUG_SETTINGS = "BOUNDSCHECK", "DEBUG_JIT", "DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES"

# Compiling nxrt's kernels


@contextlib.contextmanager
def compiling(for_cache: bool = False) -> Iterator[None]:
    """Holds Numba's lock, and turns `NUMBA_DISABLE_JIT` off, since ORT needs native code.

    `for_cache` also turns off the debug settings, which would change code that others load.
    """
    with compiler_lock:
        config.reload_config()
        chosen = {x: getattr(config, x) for x in ("DISABLE_JIT", *_DEBUG_SETTINGS * for_cache)}
        try:
            vars(config).update(dict.fromkeys(chosen, 0))
            yield
        finally:
            vars(config).update(chosen)


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Collects Numba's IR instead of compiling it."""

    def add_llvm_module(self, module: Any) -> None:
        self._final_module.link_in(module)


class _KernelTyping(typing_context.BaseContext):  # type: ignore[misc]
    """Knows numbers, tuples, ranges and what `declare_typing` adds, but no `@overload`.

    Loading and searching the rest of Numba takes as long as compiling a small model's kernels.
    """

    def init(self) -> None:
        importlib.import_module("numba.core.typing.collections")  # The fields of named tuples.
        self._all = templates.RegistryLoader(templates.builtin_registry)
        self._kept = templates.Registry()

    def refresh(self) -> None:
        for kind in "functions", "attributes", "globals":
            for item in self._all.new_registrations(kind):
                forms = getattr(item[1], "templates", ()) if kind == "globals" else [item]
                if not any(hasattr(each, "_overload_func") for each in forms):
                    getattr(self._kept, kind).append(item)
        self.install_registry(self._kept)

    def resolve_value_type(self, value: Any) -> Any:
        return super().resolve_value_type(stand_ins.get(id(value), value))


class _KernelLowering(CPUContext):  # type: ignore[misc]
    def load_additional_registries(self) -> None:
        for name in "builtins", "iterators", "numbers", "rangeobj", "tupleobj":
            importlib.import_module(f"numba.cpython.{name}")

    def post_lowering(self, module: Any, library: Any) -> None:
        """Numba's allocator is not linked in: a kernel does not allocate."""


class _KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        """Numba's own, less the passes for closures, `with`, exceptions and literal tuples."""
        manager = PassManager("nopython")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


stand_ins: dict[int, Callable[..., Any]] = {}
"""By the `id` of a built-in function, what nxrt's own kernels call in its place."""


@functools.cache
def kernel_context() -> Any:
    with compiler_lock:
        (context := _KernelLowering(_KernelTyping())).refresh()
    return context


class Lowered:
    """A function that returns an int64, typed and lowered to LLVM IR, but not compiled."""

    def __init__(self, function: Callable[..., Any], kinds: tuple[Any, ...], name: str) -> None:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.no_rewrites = flags.forceinline = True
        flags.error_model = "numpy"
        context = kernel_context()
        self._library = _UnoptimizedLibrary(context.codegen(), name)
        pipeline = _KernelCompiler(
            context.typing_context, context, self._library, kinds, types.int64, flags, {}
        )
        self._function = pipeline.compile_extra(function).fndesc
        self._convention, self.kinds = context.call_conv, kinds
        self.module = self._library.create_ir_module(name)
        """An empty module, for the function that calls this one."""

    def call(self, builder: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
        """Emits a call. Gives whether the function raised, and its result."""
        convention, kinds = self._convention, self.kinds
        kind = convention.get_function_type(types.int64, kinds)
        body = declare_function(self.module, kind, self._function.llvm_func_name)
        status, result = convention.call_function(builder, body, types.int64, kinds, arguments)
        return status.is_error, result

    def link(self) -> Any:
        """One parsed module with `module`, the function, and all that it calls."""
        self._library.add_ir_module(self.module)
        linked = self._library._final_module
        for library in dict.fromkeys(self._library._linking_libraries):
            linked.link_in(library._get_module_for_linking(), preserve=True)
        return linked


def return_exception(builder: Any) -> None:
    """Ends the function that is being lowered, as if it had raised."""
    builder.ret(ir.IntType(32)(1))


# Teaching Numba a function


def declare_typing(
    function: Any, resolve: Callable[[Any], Sequence[Any] | None], is_operator: bool = False
) -> None:
    """`resolve` maps a call's argument types to (result type, parameter types...), or to None."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function
        prefer_literal = not is_operator

        def generic(self, arguments: Any, keywords: Any) -> Any:
            kinds = None if keywords else resolve(arguments)
            return kinds and signature(*kinds)

    if is_operator:
        infer_global(function)(Template)
    else:
        infer_global(function, types.Function(Template))


def llvm_type_of(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def make_tuple(context: Any, builder: Any, kind: Any, items: Sequence[Any]) -> Any:
    return context.make_tuple(builder, kind, items)


def make_constant(context: Any, builder: Any, kind: Any, value: object) -> Any:
    if value is None:
        return context.get_dummy_value()
    return context.get_constant_generic(builder, kind, value)


# Calling users' functions


def is_known(function: FunctionType) -> bool:
    """Whether Numba has an implementation of its own, such as one from `@overload`."""
    cpu_target.typing_context.refresh()
    with contextlib.suppress(ValueError, numba.TypingError):
        return cpu_target.typing_context.resolve_value_type(function) is not None
    return False


def jit_options(dispatcher: Any) -> dict[str, Any]:
    """The keywords that `numba.jit` was given."""
    return {"locals": getattr(dispatcher, "locals", {}), **dispatcher.targetoptions}


def fixed_signatures(dispatcher: Any) -> list[Any] | None:
    """The signatures that `numba.jit` was given. None if it compiles for any types."""
    return None if dispatcher._can_compile else list(dispatcher.nopython_signatures)


def fix_signatures(dispatcher: Any, signatures: Sequence[Any]) -> None:
    for each in signatures:
        dispatcher.compile(each)
    dispatcher.disable_compile()


def compile_for(dispatcher: Any, kinds: tuple[Any, ...]) -> Any:
    """Gives the type of the result."""
    dispatcher.compile(kinds)
    return dispatcher.overloads[kinds].signature.return_type


def make_array(
    context: Any, builder: Any, kind: Any, address: Any, shape: Any, strides: Any
) -> Any:
    """An array over memory that Numba does not own."""
    array = context.make_array(kind)(context, builder)
    pointer, itemsize = builder.inttoptr(address, array.data.type), as_dtype(kind.dtype).itemsize
    arrayobj.populate_array(array, pointer, shape, strides, itemsize, meminfo=None)
    return array._getvalue()


def call_catching(
    context: Any, builder: Any, dispatcher: Any, kinds: Any, arguments: Any, handler: str, note: str
) -> Any:
    """Emits a call, as an int64 expression. `handler` names an `int64 f(char *, PyObject *)`.

        try: dispatcher(*arguments); result = 0
        except: with the GIL, result = handler(note, raised)

    `raised` is an exception, or for a `raise` statement a pair: the pickle of (class, arguments,
    (function, file, line)), and None or the values of the arguments that are `ir.Value`s there.
    Unpickling is left to the handler, so that simple code needs none of Numba's C helpers.
    """
    callee, python = dispatcher.overloads[kinds], context.get_python_api(builder)
    pointer = python.pyobj

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [x.type for x in arguments])
        return builder.call(declare_function(builder.module, kind, name), arguments)

    def describe_raise(info: Any) -> Any:
        fields = cgutils.unpack_tuple(builder, builder.load(info))
        pickled, size, payload, unwrap, is_dynamic = fields
        text = python.bytes_from_string_and_size(pickled, builder.sext(size, python.py_ssize_t))
        values = cgutils.alloca_once_value(builder, python.make_none())
        if any("__excinfo_unwrap" in x.name for x in callee.library.get_defined_functions()):
            with builder.if_then(cgutils.is_true(builder, is_dynamic)):
                unwrap = builder.bitcast(unwrap, ir.FunctionType(pointer, [pointer]).as_pointer())
                python.decref(builder.load(values))
                builder.store(builder.call(unwrap, [payload]), values)
                context.nrt.free(builder, builder.bitcast(info, pointer))
        # This takes both references. If one is NULL it gives NULL, and leaves the error set.
        kind = ir.FunctionType(pointer, [pointer], var_arg=True)
        form = context.insert_const_string(builder.module, "(NN)")
        build = declare_function(builder.module, kind, "Py_BuildValue")
        return builder.call(build, [form, text, builder.load(values)])

    context.add_linking_libs([callee.library])
    status, _ = context.call_internal_no_propagate(
        builder, callee.fndesc, callee.signature, arguments
    )
    result = cgutils.alloca_once_value(builder, _WORD(0))
    with cgutils.if_unlikely(builder, status.is_error):
        gil = call("PyGILState_Ensure", ir.IntType(32))
        kind, raised, traceback = (cgutils.alloca_once_value(builder, pointer(None)) for _ in "123")
        with builder.if_then(status.is_user_exc):
            builder.store(describe_raise(status.excinfoptr), raised)
        with builder.if_then(cgutils.is_null(builder, builder.load(raised))):
            with builder.if_then(cgutils.is_null(builder, python.err_occurred())):
                python.err_set_string("PyExc_RuntimeError", "Numba gave no cause")
            call("PyErr_Fetch", ir.VoidType(), kind, raised, traceback)
            call("PyErr_NormalizeException", ir.VoidType(), kind, raised, traceback)
        text = context.insert_const_string(builder.module, note)
        builder.store(call(handler, _WORD, text, builder.load(raised)), result)
        for reference in (kind, raised, traceback):
            python.decref(builder.load(reference))
        call("PyGILState_Release", ir.VoidType(), gil)
    return builder.load(result)


# Storing users' functions


def debug_settings() -> list[str]:
    """Those of Numba's settings that are on, and that change the code it makes."""
    return [name for name in (*_DEBUG_SETTINGS, "DEBUG_NRT") if getattr(config, name)]


def extended(uses: Collection[object]) -> set[str]:
    """The names of those `uses` that code outside Numba has implemented, as with `@overload`.

    A use is a user's function, or the name of a library's function or of an attribute. Any
    operator that is so implemented counts too, since code uses those without a name.
    """
    typing, lowering = templates.builtin_registry, imputils.builtin_registry
    found = [(x.key, x._overload_func) for x in typing.functions if hasattr(x, "_overload_func")]
    found += [(x._attr, x._overload_func) for x in typing.attributes if hasattr(x, "_attr")]
    found += [(function, code) for code, function, _ in lowering.functions]
    found += [(attribute, code) for code, attribute, _ in lowering.getattrs]
    taken = set()
    for subject, code in found:
        name, home = getattr(subject, "__name__", subject), getattr(subject, "__module__", "")
        # Some of Numba's own come from `exec`, and have no module.
        is_foreign = not (getattr(code, "__module__", None) or "numba.").startswith(_OWN_CODE)
        is_used = (isinstance(name, str) and name in uses) or home == "_operator"
        if (is_foreign and is_used) or (isinstance(subject, FunctionType) and subject in uses):
            taken.add(name)
    return taken


def detach(module: Any) -> bool:
    """Makes parsed IR fit for another process. False if it needs an object in this one.

    Each function has a pointer to its `Environment`, which Numba's JIT fills in. Code that reads
    no constant from there still tests the pointer, so it gets a blank one.
    """
    names = [x.name for x in module.global_variables]
    environments = {x: lookup_environment(x) for x in names if x.startswith("_ZN08NumbaEnv")}
    if any(x.startswith("numba.dynamic.globals") for x in names) or any(
        x and x.consts for x in environments.values()
    ):
        return False
    definitions = ir.Module()
    definitions.triple, definitions.data_layout = module.triple, module.data_layout
    blank = cgutils.global_constant(definitions, "environment", ir.ArrayType(_WORD, 16)(None))
    for name in environments:
        cgutils.global_constant(definitions, name, blank, linkage="")
    module.link_in(llvm.parse_assembly(str(definitions)))
    return True


def export_runtime() -> None:
    """Tells LLVM's linker of Numba's C helpers and allocator, as a first compile would."""
    with compiling():
        cpu_target.target_context.refresh()


# Reading users' functions


class Statement(NamedTuple):
    """`target = operation(*operands)` in three-address code, over the names of variables."""

    target: str
    """Empty unless it is an assignment."""
    operation: str
    """"arg", "copy", "setitem", an operator of Numba's IR such as "getitem", or else empty."""
    operands: list[str]
    detail: Any = None
    """By operation: the parameter's or attribute's name, the binary operator, the callee or index
    if it is a constant, or whether an "iternext" heads a loop with no loop-carried variable."""


def statements(function: FunctionType) -> list[Statement]:
    """The function's body, untyped, in the order of its source."""
    code = compiler.run_frontend(function)
    graph = analysis.compute_cfg_from_blocks(code.blocks)
    uses, definitions = analysis.compute_use_defs(code.blocks)
    live = analysis.compute_live_map(graph, code.blocks, uses, definitions)
    independent = {
        header: all(live[header].isdisjoint(definitions[label]) for label in loop.body)
        for header, loop in graph.loops().items()
    }

    def constant(operand: Any) -> Any:
        """A literal, a global, or a module's attribute. None for anything else."""
        if not isinstance(operand, numba_ir.Var):
            return operand
        found = ir_utils.guard(ir_utils.get_definition, code, operand)
        if isinstance(found, numba_ir.Expr) and found.op == "getattr":
            return getattr(constant(found.value), found.attr, None)
        is_constant = isinstance(found, numba_ir.Const | numba_ir.Global | numba_ir.FreeVar)
        return found.value if is_constant else None

    def detail(value: Any, block: int) -> Any:
        match value.op:
            case "getattr":
                return value.attr
            case "binop":
                return value.fn
            case "getitem" | "static_getitem":
                return constant(value.index)
            case "call":
                return constant(value.func)
        return value.op == "iternext" and independent.get(block, False)

    def convert(statement: Any, block: int) -> Statement:
        if not isinstance(statement, numba_ir.Assign):
            operation = "setitem" if isinstance(statement, numba_ir.SetItem) else ""
            return Statement("", operation, [x.name for x in statement.list_vars()])
        target, value = statement.target.name, statement.value
        if isinstance(value, numba_ir.Arg):
            return Statement(target, "arg", [], value.name)
        if isinstance(value, numba_ir.Var):
            return Statement(target, "copy", [value.name])
        if not isinstance(value, numba_ir.Expr):
            return Statement(target, "", [])
        operands = [x.name for x in value.list_vars()]
        return Statement(target, value.op, operands, detail(value, block))

    return [convert(x, block) for block in sorted(code.blocks) for x in code.blocks[block].body]


# numba-cuda


def cuda_is_simulated() -> bool:
    import numba_cuda
    from numba.cuda import config

    _require_release("numba-cuda", numba_cuda.__version__, "0.30")
    return bool(config.ENABLE_CUDASIM)


def cuda_has_libdevice() -> bool:
    from numba.cuda.cudadrv.libs import get_libdevice

    return os.path.isfile(get_libdevice() or "")


@functools.cache
def load_cuda_array_functions() -> None:
    """numba-cuda implements `np.row_stack` among them, which NumPy 2.5 has dropped."""
    if not hasattr(np, "row_stack"):
        vars(np)["row_stack"] = lambda arrays: None
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            vars(np).pop("row_stack", None)


def mark_loop(builder: Any, metadata: Any) -> None:
    """Call it last in a loop's body: the next branch that Numba emits is then the back edge."""

    def back_edge(header: Any) -> Any:
        del builder.branch
        (branch := builder.branch(header)).set_metadata("llvm.loop", metadata)
        return branch

    builder.branch = back_edge
