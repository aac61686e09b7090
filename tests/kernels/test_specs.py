"""The descriptions of hand-written kernels: what they refuse, and what the cache's key covers."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.launch import Address, launch_of
from nxrt.dtypes import DType
from nxrt.jit import cache, sources
from nxrt.kernels import specs
from nxrt.kernels.specs.arrays import Scatter, TopIndices
from nxrt.runtime import entry_points
from nxrt.target import host
from tests.abi import process

MODULES = [f"{specs.__name__}.{x.name}" for x in pkgutil.iter_modules(specs.__path__)]
SPECS = [
    spec
    for module in (*map(importlib.import_module, MODULES), entry_points)
    for spec in vars(module).values()
    if inspect.isclass(spec) and spec.__module__ == module.__name__
    if getattr(spec, "build", specs.Spec.build) is not specs.Spec.build
]


def address(dtype, **access):
    return Address(Buffer(dtype, 100), **access)


def top(**changes):
    return {
        "dtype": DType.float32,
        "largest": True,
        "indices": address(DType.int64, reads=False, writes=True),
        "x": address(DType.float32),
        "rows": 5,
        "length": 20,
        "count": 3,
        "room": 22,
        "in_lanes": 0,
    } | changes


def test_a_launch_gets_its_arguments_items_and_scratch_from_the_description():
    launch = launch_of(TopIndices(**(fields := top())), host())
    given = dict(zip(launch.closure.kernel.names, launch.closure.arguments, strict=True))
    space = given.pop("workspace")
    assert given == {name: fields[name] for name in fields.keys() - {"dtype", "largest"}}
    assert (space.buffer.dtype, space.buffer.size, space.writes) == (DType.int64, 440, True)
    assert launch.items == 5


def test_options_shape_the_code_and_arguments_do_not():
    changes = {}, {"length": 99, "x": address(DType.float32)}, {"largest": False}
    usual, resized, reversed_ = (
        cache.symbol_of(TopIndices(**top(**each)).kernel(), host()) for each in changes
    )
    assert usual == resized != reversed_


def test_a_missing_misnamed_or_positional_argument_is_an_error():
    fields = top()
    room = fields.pop("room")
    with pytest.raises(TypeError, match=r"missing.*'room'"):
        TopIndices(**fields)
    with pytest.raises(TypeError, match=r"unexpected.*'space'"):
        TopIndices(**top(space=room))
    with pytest.raises(TypeError, match="positional"):
        TopIndices(*top().values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", 3),
        ("x", address(DType.float64)),
        ("x", address(DType.float32, writes=True)),
        ("indices", address(DType.int64)),
        ("length", address(DType.int64)),
        ("length", (1, 2)),
        ("length", 2.5),
        ("workspace", address(DType.int64, writes=True)),
    ],
)
def test_an_argument_of_the_wrong_kind_is_an_error(name, value):
    with pytest.raises(TypeError, match=f"TopIndices.{name} is declared as"):
        launch_of(TopIndices(**top(**{name: value})), host())


def test_an_updated_output_must_have_been_filled():
    spec = Scatter(
        dtype=DType.int8, combine="", single=True, length=9, count=2, width=1, bands=1, groups=1,
        out=address(DType.int8, writes=True), rows=address(DType.int64), new=address(DType.int8),
    )  # fmt: skip
    assert launch_of(spec, host()).items == 1
    with pytest.raises(TypeError, match="declared as int8 updated output"):
        launch_of(dataclasses.replace(spec, out=dataclasses.replace(spec.out, reads=False)), host())


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.__name__)
def test_the_key_covers_the_description_and_its_kernel(spec):
    [module] = re.findall(r"from (\S+) import", inspect.getsource(spec.build))
    kernel = spec.unbound().kernel()
    assert {specs.__name__, spec.__module__, module} <= set(sources.reached_from(kernel.module))


def test_descriptions_import_no_numba():
    code = (
        f"import sys, {', '.join(MODULES)}, {entry_points.__name__}; print('numba' in sys.modules)"
    )
    assert process.start(code).communicate() == ("False\n", "")
