"""Traces a generated kernel: runs its source on `Value`s, which emits its LLVM IR.

That takes a fraction of the time that Numba needs to type the same lines, and lets a loop's
body be emitted more than once. Numba compiles only the function around it.
"""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable
from typing import Any

from numba import types

from nxrt.dtypes import DType
from nxrt.kernels import math as vector_math
from nxrt.kernels.cpu import ring
from nxrt.kernels.cpu.gemm import thin
from nxrt.kernels.dsl import arithmetic, iteration, memory, shuffles
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.totals import Total
from nxrt.kernels.dsl.unroll_and_jam import elementwise, for_each
from nxrt.kernels.dsl.values import Span, Value, Variable, when


def _functions(module: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(module).items() if callable(item)}


_ELEMENTWISE = _functions(arithmetic) | {x: getattr(vector_math, x) for x in vector_math.__all__}
_NAMESPACE = {
    **_functions(iteration),
    **{name: for_each(item) for name, item in _functions(memory).items()},
    **{name: elementwise(item) for name, item in _ELEMENTWISE.items()},
    **{x: getattr(shuffles, x) for x in ("load_strided", "store", "store_every", "store_strided")},
    **{dtype.name: dtype for dtype in DType},
    **{x: getattr(thin, x) for x in ("Depth", "result_blocks", "row_offsets", "product_tiles")},
    "store_in_ring": for_each(ring.store_in_ring),
    "window_sums": ring.window_sums,
    "in_registers": shuffles.in_registers,
    "pinned": shuffles.pinned,
    "Total": Total,
    "inf": math.inf,
    "nan": math.nan,
}


def _execute(source: str, label: str, namespace: dict[str, Any]) -> None:
    filename = f"<{label}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace)


def _trace(name: str, source: str, label: str, arguments: tuple[Any, ...]) -> Value:
    """Emit the kernel, and give its error code."""
    zero = next(x for x in arguments if isinstance(x, Value)).constant(0)
    error, done = Variable(zero), zero.builder.append_basic_block("done")

    def require(code: int, condition: Value, span: Span | None = None) -> None:
        with when(memory.any_false(condition, span), likely=False):
            error.value = zero + code
            zero.builder.branch(done)

    namespace = _NAMESPACE | {
        "literal": zero.constant,
        "index": for_each(lambda count: zero + count),
        "require": for_each(require),
    }
    _execute(source, label, namespace)
    namespace[name](*arguments)
    zero.builder.branch(done)
    zero.builder.position_at_end(done)
    return error.value


def define(name: str, source: str, label: str) -> Callable[..., Any]:
    """Wraps the function `name` of `source` for Numba. `label` is its file in tracebacks."""
    namespace: dict[str, Any] = {"__name__": __name__}
    _execute(source, label, namespace)
    code = namespace[name].__code__
    parameters = ", ".join(code.co_varnames[: code.co_argcount])
    namespace["body"] = lanewise(lambda *values: _trace(name, source, label, values), types.int64)
    _execute(f"def {name}({parameters}): return body({parameters})", f"{label} entry", namespace)
    function: Callable[..., Any] = namespace[name]
    return function
