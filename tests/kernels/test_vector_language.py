"""Runs the kernel in docs/vector-language.md, and checks that page's tables of operations."""

import ctypes
import importlib
import operator
import re
from pathlib import Path

import numpy as np
from numba.core.registry import cpu_target

from nxrt.jit import build, loader
from nxrt.target import host

PAGE = (Path(__file__).parents[2] / "docs/vector-language.md").read_text(encoding="utf-8")


def test_the_example_normalizes_its_rows_and_writes_nothing_else():
    example = {"__name__": "example"}
    for source in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(source, example)
    described = example["Normalize"].unbound().kernel()
    function, parameters = example["normalize"](described.spec, host()), described.parameters
    module = build.optimized_module(
        function, parameters, 5, "example", host(), framed=False, args=described.args
    )
    address = loader.load("example", build.object_code(module, host()))
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(address)

    for length in range(1, 40):
        x = np.random.default_rng(length).standard_normal((4, length), np.float32)
        y, expected = np.full_like(x, 7), np.full(x.shape, 7.0)
        expected[1:3] = x[1:3] / np.linalg.norm(x[1:3].astype(float), axis=1, keepdims=True)
        assert kernel(1, 3, y.ctypes.data, x.ctypes.data, length) == 0
        np.testing.assert_allclose(y, expected, rtol=1e-6)


def is_known_to_numba(operation):
    cpu_target.typing_context.refresh()
    try:
        cpu_target.typing_context.resolve_value_type(operation)
    except ValueError:
        return False
    return True


def test_each_listed_operation_exists_and_is_marked_if_numba_can_call_it():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", PAGE.partition("## Operations")[2], re.MULTILINE)
    assert len(rows) > 20
    for module_name, names in rows:
        module = importlib.import_module(f"nxrt.kernels.dsl.{module_name}")
        for name, mark in re.findall(r"`([\w.]+)`(†?)", names):
            assert is_known_to_numba(operator.attrgetter(name)(module)) == bool(mark), name
