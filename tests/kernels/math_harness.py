"""Compiles a lanewise function into a loop over arrays, and measures errors in ULPs."""

import ctypes
import functools
import itertools

import numpy as np

from nxrt import dtypes
from nxrt.jit import build, loader
from nxrt.kernels.dsl.lanewise import lanewise
from nxrt.kernels.dsl.memory import load, store
from nxrt.kernels.dsl.values import Span, loop
from nxrt.target import runnable

_serial = itertools.count()
PADDING = 64


def module_for(function, inputs, output, target, lanes):
    """`function` in a loop, on vectors of `lanes` elements, or on scalars if that is None."""
    span = lanes and Span(lanes)

    @lanewise
    def sweep(count, out, first, second):
        with loop(0, count, lanes or 1) as index:
            operands = [load(pointer + index, span) for pointer in (first, second)[: len(inputs)]]
            store(out + index, function(*operands), span)

    def kernel(count, out, first, second):
        sweep(count, out, first, second)
        return 0

    parameters = [None, *map(dtypes.from_numpy, (output, inputs[0], inputs[-1]))]
    symbol = f"math_test_{next(_serial)}"
    return symbol, build.optimized_module(kernel, parameters, 4, symbol, target, framed=False)


@functools.cache
def compiled(function, inputs, output, target, lanes):
    symbol, module = module_for(function, inputs, output, target, lanes)
    address = loader.load(symbol, build.object_code(module, target))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(address)


def apply(function, *arrays, target, output=None, scalar=False):
    count, inputs = len(arrays[0]), tuple(array.dtype for array in arrays)
    padded = [np.resize(array, count + PADDING) for array in arrays]
    out = np.empty(count + PADDING, output or inputs[0])
    lanes = None if scalar else 2 * target.vector_bytes // max(inputs[0].itemsize, 4)
    kernel = compiled(function, inputs, out.dtype, target, lanes)
    assert kernel(count, out.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data) == 0
    return out[:count]


def ulp_errors(actual, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        nearest = exact.astype(actual.dtype)
        exponents = np.frexp(np.clip(abs(exact), info.smallest_normal, info.max))[1]
        errors = np.ldexp(abs(actual - exact), info.nmant + 1 - exponents).astype(np.float64)
    errors[np.isnan(errors)] = np.inf
    errors[np.isinf(actual) & (actual == nearest) | np.isnan(actual) & np.isnan(exact)] = 0
    errors[(actual == 0) & (np.signbit(actual) != np.signbit(exact))] = np.inf
    return errors


def forms():
    """Arguments for `apply`: vectors at each level that runs here, then scalars at the best."""
    # The levels with dot products add nothing that these functions use.
    levels = ({"target": level} for level in runnable() if not level.dot_types)
    return [*levels, {"target": runnable()[0], "scalar": True}]
