"""Compiles a user's function with Numba, behind an entry that the executor can call.

Unlike nxrt's own kernels it may allocate and raise, so it needs Numba's runtime and is not stored.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from nxrt.errors import NxrtError
from nxrt.extend.calls import Layout, Operand, describe
from nxrt.extend.frozen import Frozen, fingerprint, thaw
from nxrt.jit.build import compiling
from nxrt.runtime import failures

_WORD = ir.IntType(64)
_ENTRY = types.int64(types.CPointer(types.int64), types.int64, types.int64)
_POST = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(lambda x: failures.post(describe(x)))


@dataclass(frozen=True)
class Compiled:
    entry: Any
    dispatcher: Any
    signature: tuple[Any, ...]


_dispatchers: dict[Hashable, Any] = {}
_compiled: dict[Hashable, Compiled] = {}


def _numba_knows(function: FunctionType) -> bool:
    cpu_target.typing_context.refresh()
    with contextlib.suppress(ValueError, errors.TypingError):
        return cpu_target.typing_context.resolve_value_type(function) is not None
    return False


def _make_positional(function: FunctionType) -> None:
    """Numba confuses the positions of keyword-only parameters."""
    code, parameters = function.__code__, list(inspect.signature(function).parameters.values())
    if code.co_kwonlyargcount:
        last = itertools.takewhile(lambda x: x.default is not x.empty, reversed(parameters))
        function.__defaults__, function.__kwdefaults__ = tuple(x.default for x in last)[::-1], None
        function.__code__ = code.replace(co_argcount=len(parameters), co_kwonlyargcount=0)


def _dispatcher(root: Frozen) -> Any:
    fixed = []

    def wrap(frozen: Frozen, function: FunctionType) -> Any:
        given = frozen.dispatcher
        if frozen is not root and given is None and _numba_knows(frozen.original):
            return frozen.original
        _make_positional(function)
        # Numba's own threads would fight ORT's.
        options = {"error_model": "numpy", **getattr(given, "targetoptions", {}), "parallel": False}
        made = numba.jit(locals=getattr(given, "locals", {}), **options | {"nopython": True})
        dispatcher = made(function)
        if frozen is not root and not getattr(given, "_can_compile", True):
            fixed.append((dispatcher, given.nopython_signatures))
        return dispatcher

    result = thaw(root, wrap)
    for dispatcher, signatures in reversed(fixed):
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
    return result


def _over_elements(scalar: Any, layout: Layout, attribute_count: int) -> Any:
    inputs = [f"x{i}" for i in range(len(layout.inputs))]
    outputs = [f"y{i}" for i in range(len(layout.outputs))]
    attributes = [f"a{i}" for i in range(attribute_count)]
    elements = [f"{x}[i]" if given else x for x, given in zip(inputs, layout.inputs, strict=True)]
    source = (
        f"def loop({', '.join(inputs + outputs + attributes)}):\n"
        "    for i in range(y0.size):\n"
        f"        {'[i], '.join(outputs)}[i] = scalar({', '.join(elements + attributes)})\n"
    )
    namespace = {"scalar": scalar, "__name__": __name__}
    exec(source, namespace)
    return numba.njit(namespace["loop"])


def _array_type(operand: Operand | None, readonly: bool) -> Any:
    if operand is None:
        return types.none
    return types.Array(numba.from_dtype(operand.dtype.storage), operand.rank, "C", readonly)


def _array(context: Any, builder: Any, kind: Any, data: Any, sizes: Any, rows: Any) -> Any:
    """`rows` is the start and the stop along the first axis, if the array is cut."""
    sizes = builder.inttoptr(sizes, _WORD.as_pointer())
    shape = [builder.load(builder.gep(sizes, [_WORD(axis)])) for axis in range(kind.ndim)]
    itemsize = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [itemsize] * kind.ndim
    for axis in reversed(range(kind.ndim - 1)):
        strides[axis] = builder.mul(strides[axis + 1], shape[axis + 1])
    if rows:
        data = builder.add(data, builder.mul(rows[0], strides[0]))
        shape[0] = builder.sub(rows[1], rows[0])
    array = context.make_array(kind)(context, builder)
    pointer = builder.inttoptr(data, array.data.type)
    populate_array(array, pointer, shape, strides, itemsize, meminfo=None)
    return array._getvalue()


def _post_exception(context: Any, builder: Any, status: Any) -> Any:
    """Takes the GIL, builds the exception, and gives the ticket for its message."""
    python = context.get_python_api(builder)

    def call(name: str, *arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    gil = python.gil_ensure()
    context.call_conv.raise_error(builder, python, status)
    slots = [cgutils.alloca_once(builder, python.pyobj) for _ in range(3)]
    call("PyErr_Fetch", *slots)
    call("PyErr_NormalizeException", *slots)
    kind, error, traceback = map(builder.load, slots)
    with builder.if_then(cgutils.is_not_null(builder, traceback)):
        call("PyException_SetTraceback", error, traceback)
    address = _WORD(ctypes.cast(_POST, ctypes.c_void_p).value)
    post = builder.inttoptr(address, ir.FunctionType(_WORD, [python.pyobj]).as_pointer())
    ticket = builder.call(post, [error])
    for reference in (kind, error, traceback):
        python.decref(reference)
    python.gil_release(gil)
    return ticket


def _entry(callee: Any, layout: Layout, attributes: Sequence[Any], sliced: tuple[int, ...]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, parameters: Any) -> Any:
        frame, *rows = parameters
        kinds, arguments = callee.signature.args, []
        for position, slot in enumerate(layout.slots()):
            if slot is None:
                arguments.append(context.get_dummy_value())
                continue
            words = (slot[1], slot[1] + layout.count)
            data, sizes = (builder.load(builder.gep(frame, [_WORD(i)])) for i in words)
            is_cut = sliced and (position in sliced or position >= len(layout.inputs))
            arguments.append(
                _array(context, builder, kinds[position], data, sizes, is_cut and rows)
            )
        for kind, value in zip(kinds[len(arguments) :], attributes, strict=True):
            arguments.append(context.get_constant_generic(builder, kind, value))
        context.add_linking_libs([callee.library])
        status, _ = context.call_internal_no_propagate(
            builder, callee.fndesc, callee.signature, arguments
        )
        code = cgutils.alloca_once_value(builder, _WORD(0))
        with cgutils.if_unlikely(builder, status.is_error):
            builder.store(_post_exception(context, builder, status), code)
        return builder.load(code)

    run = intrinsic(lambda typing, frame, start, stop: (_ENTRY, emit))
    return numba.cfunc(_ENTRY)(lambda frame, start, stop: run(frame, start, stop))


def _typed(function: Frozen, dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    try:
        dispatcher.compile(signature)
    except Exception as error:  # Not all of Numba's complaints are NumbaErrors.
        raise NxrtError(f"Numba cannot compile {function.place}: {_brief(error)}") from None
    return dispatcher.overloads[signature]


def _brief(error: Exception) -> str:
    """ORT cuts a long message short, so the line at fault comes before the details."""
    text = re.sub(r"\x1b\[[\d;]*m|Failed in nopython mode pipeline.*\n", "", str(error))
    quoted = re.search(r'File ".*", line \d+:\n(?:.*\n)*?.*(?:\^|<source missing.*)', text)
    details = re.sub(r"\n\s*\n", "\n", text.partition("During: ")[0].partition('\nFile "')[0])
    return f"\n{quoted[0]}\n{details.strip()}" if quoted else text


@compiling()
def compile_kernel(
    function: Frozen,
    layout: Layout,
    attributes: tuple[Any, ...],
    sliced: tuple[int, ...],
    check_results: Any = None,
) -> Compiled:
    """With `check_results`, it is a function of numbers, to be applied to each element."""
    identity = fingerprint(function)
    key = identity, layout, fingerprint(attributes), sliced, bool(check_results)
    if identity not in _dispatchers:
        _dispatchers[identity] = _dispatcher(function)
    dispatcher, constants = _dispatchers[identity], tuple(map(numba.typeof, attributes))
    inputs = tuple(_array_type(x, readonly=True) for x in layout.inputs)
    if check_results:
        elements = tuple(getattr(x, "dtype", x) for x in inputs)
        given = _typed(function, dispatcher, elements + constants).signature.return_type
        results = given if isinstance(given, types.BaseTuple) else [given]
        if not all(isinstance(x, types.Integer | types.Float | types.Boolean) for x in results):
            raise NxrtError(f"{function.place} must return real numbers, not {given}")
        check_results([isinstance(x, types.Float) for x in results])
        dispatcher = _over_elements(dispatcher, layout, len(attributes))
    if key not in _compiled:
        signature = (*inputs, *(_array_type(x, readonly=False) for x in layout.outputs), *constants)
        callee = _typed(function, dispatcher, signature)
        if callee.signature.return_type != types.none:
            raise NxrtError(f"{function.place} must write into its outputs, and return nothing")
        entry = _entry(callee, layout, attributes, sliced)
        _compiled[key] = Compiled(entry, dispatcher, signature)
    return _compiled[key]
