"""Turns a kernel into PTX, or into a function for the simulator."""

from __future__ import annotations

import hashlib
import linecache
import math
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda, from_dtype
from numba.cuda import types

from nxrt import numba_private
from nxrt.dtypes import DType
from nxrt.kernels.cuda import operations
from nxrt.kernels.cuda.tracing import inlined
from nxrt.program import Kernel

_NAMES = {
    **{dtype.name: getattr(np, dtype.name) for dtype in DType if not dtype.is_narrow_float},
    "inf": math.inf,
    "nan": math.nan,
    "__name__": __name__,
}


def _define(source: str) -> SimpleNamespace:
    """The device functions in `source`."""
    filename = f"<nxrt_cuda_{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    called = {name: operations.find(name) for name in set(re.findall(r"(\w+)\(", source))}
    namespace = _NAMES | {name: function for name, function in called.items() if function}
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), namespace, defined)
    return SimpleNamespace(**{name: inlined(function) for name, function in defined.items()})


def simulated(kernel: Kernel) -> Any:
    return cuda.jit(kernel.build(_define(kernel.source)))


def _numba_type(parameter: DType | None) -> Any:
    return types.int64 if parameter is None else types.CPointer(from_dtype(parameter.storage))


def ptx(kernel: Kernel, entry: str, capability: tuple[int, int]) -> str:
    """Numba flattens the tuple, so each of its fields is one 64-bit parameter of `entry`."""
    numba_private.load_cuda_array_functions()
    function, threads = kernel.build(_define(kernel.source)), dict(kernel.options)["threads"]
    args = types.NamedTuple([_numba_type(x) for x in kernel.parameters], kernel.args)
    text, _ = cuda.compile_ptx(function, (args,), cc=capability, launch_bounds=threads)
    [mangled] = re.findall(r"\.entry\s+([\w$]+)", text)
    return text.replace(mangled, entry)
