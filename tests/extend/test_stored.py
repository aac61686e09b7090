"""Users' kernels in the kernel cache and in compiled models: reused, and never stale."""

import enum
import logging
import math
import textwrap
import types
from collections import namedtuple

import numba
import numpy as np
import onnx
import pytest
from numba.extending import overload

import nxrt
from nxrt.extend import digests, stored
from nxrt.extend.frozen import freeze
from nxrt.jit import cache, loader
from tests import support
from tests.abi import process
from tests.extend.models import parse, run
from tests.support import assert_close, random

MODEL = parse("g (float[N] x) => (float[N] y) { y = my.F(x) }")
SIMPLE = """
    import nxrt
    GAIN = 2.0
    def helper(v):
        return v * GAIN
    @nxrt.kernel("my", "F")
    def scale(x, y):
        if x[0] < 0:
            raise ValueError("negative")
        for i in range(x.size):
            y[i] = helper(x[i])
"""
ALLOCATING = """
    import nxrt, numpy as np
    @nxrt.kernel("my", "F")
    def scale(x, y):
        if x[0] < 0:
            raise ValueError("negative", int(x[0]))
        y[:] = np.cumsum(np.ones(x.size, np.float32)) + x
"""
WORKER = """
    import runpy, sys, numpy as np, nxrt
    runpy.run_path({script!r})
    verdict = nxrt.compatibility({model!r}).verdict
    session = nxrt.session({model!r}, strict=True)
    print(verdict, session.run(None, {{"x": np.float32([1, 2])}})[0], end=" ")
    print(bool({{"numba", "nxrt.jit.workers"}} & set(sys.modules)))
    print("compiled" if "nxrt.extend.jit" in sys.modules else "loaded")
    try:
        session.run(None, {{"x": np.float32([-3])}})
    except Exception as error:
        print(str(error).partition("failed: ")[2])
"""


def work(folder, name, source, model, **environment):
    (script := folder / name).write_text(textwrap.dedent(source))
    code = WORKER.format(script=str(script), model=str(model))
    return process.run(code, **environment).splitlines()


def test_a_later_process_loads_the_code_wherever_the_source_has_moved(tmp_path):
    onnx.save(MODEL, model := tmp_path / "m.onnx")
    source = SIMPLE.replace("GAIN = 2.0", f"GAIN = 2.0; UNIQUE = {str(tmp_path)!r}")
    source = source.replace("v * GAIN", "v * GAIN * (len(UNIQUE) > 0)")
    assert work(tmp_path, "a.py", source, model)[1] == "compiled"
    assert work(tmp_path, "b.py", "\n\n" + source, model) == [
        "not_applicable [2. 4.] False",
        "loaded",
        f"ValueError: negative ({tmp_path / 'b.py'}, line 11)",
    ]


@pytest.mark.parametrize(
    ("source", "needs_numba", "message"),
    [
        (SIMPLE, False, "ValueError: negative"),
        pytest.param(ALLOCATING, True, "ValueError: ('negative', -3)", marks=pytest.mark.slow),
    ],
    ids=["simple", "allocating"],
)
def test_a_worker_with_a_compiled_model_compiles_nothing(tmp_path, source, needs_numba, message):
    exec(textwrap.dedent(source), {"__name__": "builder"})
    compiled, *_ = nxrt.compile(MODEL, tmp_path / "compiled.onnx")
    first, second, third = work(tmp_path, "a.py", source, compiled, NXRT_CACHE_DIR=tmp_path / "new")
    assert (first, second) == (f"optimal [2. 4.] {needs_numba}", "loaded")
    assert third.startswith(f"{message} ({tmp_path / 'a.py'}, line ")
    assert not list(tmp_path.glob("new/kernels/*"))


def define(gain):
    @nxrt.kernel("my", "F")
    def scale(x, y):
        for i in range(x.size):
            y[i] = gain * x[i]


def test_a_compiled_model_gives_way_to_a_changed_definition(tmp_path):
    define(2.0)
    compiled, *_ = nxrt.compile(MODEL, tmp_path / "compiled.onnx")
    assert nxrt.compatibility(compiled).verdict == "optimal"
    define(3.0)
    assert "from another definition" in nxrt.compatibility(compiled).reason
    assert_close(support.nxrt_session(compiled).run(None, {"x": (x := random(5))}), [3 * x])


def test_stored_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    define(2.0)
    monkeypatch.setenv("NXRT_CONFIG_DIR", str(tmp_path / "author"))
    compiled, *_ = nxrt.compile(MODEL, tmp_path / "compiled.onnx")
    monkeypatch.setattr(cache, "offered", {})
    support.nxrt_session(compiled, stored_code="ignore")
    monkeypatch.setenv("NXRT_CONFIG_DIR", str(tmp_path / "stranger"))
    assert_close(support.nxrt_session(compiled).run(None, {"x": (x := random(5))}), [2 * x])
    assert not cache.offered
    support.nxrt_session(compiled, stored_code="use")
    assert len(cache.offered) == 1


@pytest.mark.slow
def test_a_model_for_another_architecture_holds_none_of_the_users_code(tmp_path):
    define(2.0)
    other = "armv8-a" if nxrt.target.host().name.startswith("x86") else "x86-64-v2"
    compiled, *_ = nxrt.compile(MODEL, tmp_path / "compiled.onnx", cpu=other)
    assert b";user=" not in compiled.read_bytes()
    assert_close(support.nxrt_session(compiled).run(None, {"x": (x := random(5))}), [2 * x])


def digest(source, **names):
    exec(source, names := {"np": np, "math": math, "__name__": "users", **names})
    return digests.digest_of(freeze(names["f"])).text


def module(**names):
    vars(made := types.ModuleType("settings")).update(names)
    return made


@pytest.mark.parametrize(
    ("source", "one", "other"),
    [
        ("f = lambda x: x * a", 1, 1.0),
        ("f = lambda x: x * a", 0.0, -0.0),
        ("f = lambda x: x * a", np.float32(1), np.float64(1)),
        ("f = lambda x: a[x]", np.arange(5000), np.arange(5000).clip(3)),
        ("f = lambda x: a[x]", np.eye(2), np.eye(2, order="F")),
        ("f = lambda x: a[1][x]", (1, (2, 3)), (1, (2, 4))),
        ("f = lambda x: a.p", namedtuple("N", "p q")(1, 2), namedtuple("N", "q p")(1, 2)),
        ("f = lambda x: a.P.value", enum.Enum("E", {"P": 1}), enum.Enum("E", {"P": 2})),
        ("f = lambda x: a(x)", math.sin, math.cos),
        ("f = lambda x: a(x)", np.float32, np.float64),
        ("f = lambda x: a(x)", numba.int32, numba.int64),
        ("f = lambda x: a.inner.gain", module(inner=module(gain=1)), module(inner=module(gain=2))),
        ("g = lambda x: x * a\nh = lambda x: g(x)\nf = lambda x: [h(v) for v in x]", 1, 2),
        ("g = lambda x, k=a: x * k\nf = lambda x: g(x)", 1, 2),
        ("f = (lambda k: lambda x: x * k)(a)", 1, 2),
        ("f = lambda x: a(x)", lambda x: x + 1, lambda x: x + 2),
        ("f = a(lambda x: x)", numba.njit, numba.njit(fastmath=True)),
        ("f = a(lambda x: x)", numba.njit(fastmath={"nsz"}), numba.njit(fastmath={"arcp"})),
    ],
)
def test_the_key_follows_all_that_the_function_reads(source, one, other):
    assert (
        digest(source, a=one) == digest("\n" + source, a=one, unread=5) != digest(source, a=other)
    )


def test_the_key_follows_a_value_that_is_put_into_a_library(monkeypatch):
    monkeypatch.setattr(np, "my_gain", 2.0, raising=False)
    nxrt.kernel("my", "F")(lambda x, y: y.fill(np.my_gain))
    for np.my_gain in 2.0, 3.0:
        assert_close(run("F", random(2)), [np.full(2, np.my_gain, np.float32)])


def test_attributes_and_types_have_code_of_their_own():
    nxrt.kernel("my", "F")(lambda x, y, *, k: y.fill(x[0] * k))
    for k, dtype in (2, np.float32), (3, np.float32), (3, np.int32):
        assert_close(run("F", np.ones(1, dtype), k=k), [np.full(1, k, dtype)])


def stub(v):
    return v


overload(stub)(lambda v: lambda v: v + 1)
TABLE = np.arange(300_000, dtype=np.float32)
incremented = numba.vectorize(lambda v: v + 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, y: y.fill(stub(x[0])), "stub has an implementation from numba.extending"),
        (lambda x, y: y.fill(x[0] + TABLE[int(x[0])]), "its code points into this process"),
        (lambda x, y: y.fill(incremented(x[0])), "of the type DUFunc"),
    ],
    ids=["overload", "large table", "ufunc"],
)
def test_what_no_key_covers_still_runs_and_is_not_stored(function, cause, caplog, monkeypatch):
    monkeypatch.setattr(stored, "store", types.SimpleNamespace(read=lambda name: None))
    nxrt.kernel("my", "F")(function)
    with caplog.at_level(logging.INFO, "nxrt"):
        assert_close(run("F", np.float32([1])), [np.float32([2])])
    assert cause in caplog.text


@pytest.mark.slow
def test_stored_code_may_print_catch_and_use_containers(capsys):
    @nxrt.kernel("my", "F")
    def busy(x, y):
        table = {1: x[0]}
        try:
            y[0] = table[2]
        except Exception:
            y[0] = table[1] + len(str(77))
        print("got", x[0])

    assert_close(run("F", np.float32([1])), [np.float32([3])])
    assert capsys.readouterr().out == "got 1.0\n"


def test_bounds_checking_by_numbas_setting_bypasses_the_cache(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    with pytest.raises(digests.Uncovered, match="BOUNDSCHECK"):
        digest("f = lambda x: x[9]")


def test_the_loader_names_an_import_that_it_cannot_resolve():
    import llvmlite.binding as llvm

    text = "declare void @no_such_thing() declare void @abort() define void @f() {"
    text += " call void @no_such_thing() call void @abort() ret void }"
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic")
    assert loader.unresolved(machine.emit_object(llvm.parse_assembly(text))) == ["no_such_thing"]
