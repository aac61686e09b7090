"""Compiles a user's function with Numba, behind an entry that the executor can call.

    entry(frame, start, stop):
        arrays = views of the frame's buffers; sliced ones are cut to rows start to stop
        try: function(*arrays, *attributes); return 0
        except: return an error code that stands for the message

Unlike nxrt's own kernels it may allocate and raise, so it goes through all of Numba's pipeline.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nxrt import numba_private
from nxrt.errors import NxrtError
from nxrt.extend.calls import Layout, Operand
from nxrt.extend.digests import Uncovered
from nxrt.extend.frozen import Frozen, fingerprint, thaw
from nxrt.extend.raised import HANDLER
from nxrt.jit import build
from nxrt.target import Target, host

_WORD = ir.IntType(64)
_ENTRY = types.int64(types.CPointer(types.int64), types.int64, types.int64)


@dataclass(frozen=True)
class Compiled:
    entry: Any
    dispatcher: Any
    signature: tuple[Any, ...]


_dispatchers: dict[Hashable, Any] = {}
_compiled: dict[Hashable, Compiled] = {}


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
        if frozen is not root and given is None and numba_private.is_known(frozen.original):
            return frozen.original
        _make_positional(function)
        chosen = {} if given is None else numba_private.jit_options(given)
        # Numba's own threads would fight ORT's.
        options = {"error_model": "numpy", **chosen, "parallel": False, "nopython": True}
        dispatcher = numba.jit(**options)(function)
        if frozen is not root and given and (signatures := numba_private.fixed_signatures(given)):
            fixed.append((dispatcher, signatures))
        return dispatcher

    result = thaw(root, wrap)
    for dispatcher, signatures in reversed(fixed):
        numba_private.fix_signatures(dispatcher, signatures)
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
    strides = [_WORD(numba_private.as_dtype(kind.dtype).itemsize)] * kind.ndim
    for axis in reversed(range(kind.ndim - 1)):
        strides[axis] = builder.mul(strides[axis + 1], shape[axis + 1])
    if rows:
        data = builder.add(data, builder.mul(rows[0], strides[0]))
        shape[0] = builder.sub(rows[1], rows[0])
    return numba_private.make_array(context, builder, kind, data, shape, strides)


def _entry(
    dispatcher: Any,
    kinds: Any,
    origin: str,
    layout: Layout,
    attributes: Sequence[Any],
    sliced: tuple[int, ...],
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, parameters: Any) -> Any:
        frame, *rows = parameters
        arguments = []
        for position, slot in enumerate(layout.slots()):
            if slot is None:
                arguments.append(numba_private.make_constant(context, builder, types.none, None))
                continue
            words = (slot[1], slot[1] + layout.count)
            data, sizes = (builder.load(builder.gep(frame, [_WORD(i)])) for i in words)
            is_cut = sliced and (position in sliced or position >= len(layout.inputs))
            arguments.append(
                _array(context, builder, kinds[position], data, sizes, is_cut and rows)
            )
        for kind, value in zip(kinds[len(arguments) :], attributes, strict=True):
            arguments.append(numba_private.make_constant(context, builder, kind, value))
        call = dispatcher, kinds, arguments
        return numba_private.call_catching(context, builder, *call, HANDLER, origin)

    run = intrinsic(lambda typing, frame, start, stop: (_ENTRY, emit))
    return numba.cfunc(_ENTRY)(lambda frame, start, stop: run(frame, start, stop))


def _result_type(function: Frozen, dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    try:
        return numba_private.compile_for(dispatcher, signature)
    except Exception as error:  # Not all of Numba's complaints are NumbaErrors.
        raise NxrtError(f"Numba cannot compile {function.place}: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    """ORT cuts a long message short, so the line at fault comes before the details."""
    text = re.sub(r"\x1b\[[\d;]*m|Failed in nopython mode pipeline.*\n", "", str(error))
    quoted = re.search(r'File ".*", line \d+:\n(?:.*\n)*?.*(?:\^|<source missing.*)', text)
    details = re.sub(r"\n\s*\n", "\n", text.partition("During: ")[0].partition('\nFile "')[0])
    return f"\n{quoted[0]}\n{details.strip()}" if quoted else text


@numba_private.compiling()
def compile_kernel(
    function: Frozen,
    origin: str,
    layout: Layout,
    attributes: tuple[Any, ...],
    sliced: tuple[int, ...],
    check_results: Any = None,
) -> Compiled:
    """With `check_results`, it is a function of numbers, to be applied to each element."""
    identity = fingerprint(function), origin
    key = identity, layout, fingerprint(attributes), sliced, bool(check_results)
    if identity not in _dispatchers:
        _dispatchers[identity] = _dispatcher(function)
    dispatcher, constants = _dispatchers[identity], tuple(map(numba.typeof, attributes))
    inputs = tuple(_array_type(x, readonly=True) for x in layout.inputs)
    if check_results:
        elements = tuple(getattr(x, "dtype", x) for x in inputs)
        given = _result_type(function, dispatcher, elements + constants)
        results = given if isinstance(given, types.BaseTuple) else [given]
        if not all(isinstance(x, types.Integer | types.Float | types.Boolean) for x in results):
            raise NxrtError(f"{function.place} must return real numbers, not {given}")
        check_results([isinstance(x, types.Float) for x in results])
        dispatcher = _over_elements(dispatcher, layout, len(attributes))
    if key not in _compiled:
        signature = (*inputs, *(_array_type(x, readonly=False) for x in layout.outputs), *constants)
        if _result_type(function, dispatcher, signature) != types.none:
            raise NxrtError(f"{function.place} must write into its outputs, and return nothing")
        entry = _entry(dispatcher, signature, origin, layout, attributes, sliced)
        _compiled[key] = Compiled(entry, dispatcher, signature)
    return _compiled[key]


def _is_available(function: str, target: Target) -> bool:
    """Numba's IR has been prepared for this CPU, which puts a few of its intrinsics into it."""
    if function.startswith("llvm.aarch64."):
        return bool(re.match(r"llvm\.aarch64\.(neon\.(ld|st|tbl)|(ld|st)\w?xr|clrex)", function))
    if not function.startswith("llvm.x86."):
        return True
    family = "avx512bw" if ".avx512.psad." in function else function.split(".")[2]
    return family in ("atomic", "sse", "sse2", *target.features)


@numba_private.compiling()
def object_code(compiled: Compiled, symbol: str, target: Target) -> bytes:
    """An object file that exports the entry as `symbol`, from the IR that Numba has optimised."""
    if target.triple != host().triple:
        raise Uncovered("Numba compiles only for this machine's architecture")
    module = llvm.parse_assembly(text := compiled.entry.inspect_llvm())
    if "<vscale x " in text or not all(_is_available(x.name, target) for x in module.functions):
        raise Uncovered(f"Numba has chosen instructions that {target.name} may lack")
    if not numba_private.detach(module):
        raise Uncovered("its code points into this process, as it does for an array of over 1 MB")
    module.get_function(compiled.entry.native_name).name = symbol
    return build.object_code(build.exporting(module, symbol, target), target, imports_data=True)
