"""The names that generated kernels may use."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nxrt.dtypes import DType
from nxrt.kernels import arithmetic, memory
from nxrt.kernels import math as vector_math

_NAMESPACE = {
    **{
        name: item
        for module in (memory, arithmetic)
        for name, item in vars(module).items()
        if callable(item)
    },
    **{name: getattr(vector_math, name) for name in vector_math.__all__},
    **{dtype.name: getattr(np, dtype.name) for dtype in DType if not dtype.is_narrow_float},
    "inf": math.inf,
    "nan": math.nan,
    "__name__": __name__,
}


def define(name: str, source: str, label: str) -> Callable[..., Any]:
    """The function that `source` defines. Numba's errors quote it under `label`."""
    filename, namespace = f"<{label}>", dict(_NAMESPACE)
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function
