"""Each elementwise operation compiles for CUDA, and gives there what it gives on the CPU."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

from nxrt import dtypes
from nxrt.compiler.cuda.source import memory_type
from nxrt.dtypes import DType
from nxrt.kernels import math as vector_math
from nxrt.kernels.cuda import operations, tracing
from nxrt.kernels.dsl import arithmetic
from nxrt.kernels.specs.cuda import Elements
from nxrt.primitives.operations import OPERATIONS
from nxrt.runtime import cuda

CONVERSIONS = [name for name in vector_math.__all__ if name.startswith(("narrow_", "widen_"))]
FLOAT_ONLY = {"sqrt", "floor", "ceil", "rint", "copysign"}
INTEGER_ONLY = {"invert", "integer_power", "left_shift", "right_shift", "saturate"}
INTEGER_ONLY |= {"bitwise_and", "bitwise_or", "bitwise_xor"}
TYPES = [DType.float32, DType.float64, DType.int64, DType.int8, DType.uint8, DType.uint16]


def on_cpu(name):
    function = getattr(vector_math, name, None) or getattr(arithmetic, name)
    return tracing._for_simulator(function)


def samples(dtype):
    rng = np.random.default_rng(0)
    if not dtype.is_float:
        limits = np.iinfo(dtype.storage)
        drawn = rng.integers(limits.min, limits.max, 40, dtype.storage)
        small = np.arange(-3, 10).astype(dtype.storage)
        return np.concatenate([drawn, small, np.array([limits.min, limits.max], dtype.storage)])
    special = [0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-40, 1e22, 65520, -90, 3]
    drawn = rng.standard_normal(40) * 10.0 ** rng.integers(-3, 4, 40)
    return np.concatenate([drawn, special]).astype(dtype.storage)


def calls_for(dtype):
    """For each function that takes this type: its name, the text of a call, and its arguments."""
    x = samples(dtype)
    y = np.roll(x, 7)
    for name in (name for name in [*OPERATIONS, *CONVERSIONS] if takes(name, dtype)):
        if name == "where":
            yield name, "where(less(x, y), x, y)", (x < y, x, y)
        elif name == "convert":
            target = np.int16 if dtype is DType.int64 else np.float32
            yield name, f"convert(x, {target.__name__})", (x, [target] * x.size)
        elif name == "reinterpret":
            target = np.dtype(f"i{dtype.itemsize}").type
            yield name, f"reinterpret(x, {target.__name__})", (x, [target] * x.size)
        elif name in CONVERSIONS:
            bits = DType.uint16 if name.endswith("16") else DType.uint8
            if dtype.is_float if name.startswith("narrow") else dtype is bits:
                yield name, f"{name}(x)", (x,)
        elif name != "check":
            function = getattr(vector_math, name, None) or getattr(arithmetic, name)
            count = len(inspect.signature(function).parameters)
            yield name, f"{name}({', '.join('xyx'[:count])})", (x, y, x)[:count]


def takes(name, dtype):
    if name in INTEGER_ONLY:
        return not dtype.is_float
    is_float_only = name in FLOAT_ONLY or (name in vector_math.__all__ and name not in CONVERSIONS)
    return dtype.is_float or not is_float_only


def expected_for(dtype):
    for name, text, arguments in calls_for(dtype):
        yield name, text, np.array(list(map(on_cpu(name), *arguments)))


def run(dtype, cases):
    """One kernel for all the calls, since each kernel takes a second to compile."""
    x = samples(dtype)
    arrays = [x, np.roll(x, 7), *(np.zeros_like(expected) for _, _, expected in cases)]
    lines = ["x = arguments[1][index]", "y = arguments[2][index]"]
    for i, (_, text, expected) in enumerate(cases, 3):
        stored = f"convert({text}, uint8)" if expected.dtype == bool else text
        lines.append(f"arguments[{i}][index] = {stored}")
    source = "def compute(arguments, index):\n    return 0\n\n"
    source += "\n    ".join(["def put(arguments, index, value):", *lines])
    device = cuda.devices()[0]
    spec = Elements(threads=device.geometry.threads, each=1, dtype=DType.int64, count=x.size)
    parameters = (None, *(memory_type(dtypes.from_numpy(array.dtype)) for array in arrays))
    function = device.load(replace(spec.kernel(), parameters=parameters, source=source))
    addresses = [device.memory.reserve(array.nbytes) for array in arrays]
    for array, address in zip(arrays, addresses, strict=True):
        device.copy("upload", address, array.ctypes.data, array.nbytes, 0)
    words = np.array([x.size, *addresses], np.int64)
    table = words.ctypes.data + 8 * np.arange(words.size)
    with device._current() as api:
        api.cuLaunchKernel(function, 1, 1, 1, spec.threads, 1, 1, 0, 0, table.ctypes.data, 0)
    for array, address in zip(arrays, addresses, strict=True):
        device.copy("download", array.ctypes.data, address, array.nbytes, 0)
        device.synchronize(0)
        device.memory.free(address)
    return arrays[2:]


def test_every_operation_has_a_cuda_form():
    assert [name for name in OPERATIONS if not operations.find(name)] == ["check"]
    covered = {name for dtype in TYPES for name, _, _ in calls_for(dtype)}
    assert covered == {*OPERATIONS, *CONVERSIONS} - {"check"}


@pytest.mark.parametrize(
    "dtype", [TYPES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in TYPES[1:])], ids=str
)
def test_operations_agree_with_the_cpu(dtype):
    cases = list(expected_for(dtype))
    for (name, _, expected), actual in zip(cases, run(dtype, cases), strict=True):
        if name == "narrow_float16":  # A NaN's payload differs.
            actual, expected = actual.view(np.float16), expected.view(np.float16)
        if actual.dtype.kind == "f":
            tolerance = 4 * np.finfo(actual.dtype).eps  # for a CPU without FMA
            np.testing.assert_allclose(actual, expected, tolerance, 0, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, name)


def test_division_by_a_reciprocal_is_exact():
    quotient = tracing._for_simulator(operations.quotient)
    edges = [1, 2, 3, 7, 384, 2**31 - 1, 2**32 + 1, 2**62 - 1]
    for size in edges:
        for count in (0, size - 1, size, 2 * size - 1, *edges, 2**62 // size * size, 2**63 - 1):
            assert quotient(count, size, (2**63 - 1) // size) == count // size
