"""Which definition a session gets, and user-defined ops in caches, other processes and tools."""

import math
import pickle
import sys
import types

import numba
import numpy as np
import pytest

import nxrt
from nxrt.epcontext import fingerprints
from tests import support
from tests.abi import process
from tests.extend.models import parse
from tests.support import assert_close, random

X = {"x": random(6)}
CUSTOM = parse("g (float[N] x) => (float[N] y) { a = Abs(x) b = my.F(a) y = Sqrt(b) }")
BUILT_IN = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
RESHAPING = parse("""g (float[N] x, int64[2] k) => (float[A, B] y) {
    a = Reshape(x, k)  b = my.F(a)  y = Neg(b) }""")
SCALE = 1.0
settings = types.ModuleType("settings")


def define_scaling(kind, factors):
    """It reads a global, a closure's array, and through a helper a module's attribute."""
    offset = numba.njit(lambda: settings.offset)
    if kind == "elementwise":
        return nxrt.elementwise("my", "F")(lambda x: x * SCALE * factors[0] + offset())

    # Each new size builds a variant, long after the session was created.
    @nxrt.kernel("my", "F", shape=lambda x: (int(x[0]),))
    def scale(x, y):
        for i in range(x.size):
            y[i] = x[i] * SCALE * factors[0] + offset()

    return scale


@pytest.mark.parametrize("kind", ["elementwise", "kernel"])
def test_a_session_keeps_the_definition_and_values_of_its_creation(kind, monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 0)
    factors, sessions, settings.offset = np.float32([1]), [], 0.0
    define_scaling(kind, factors)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0),
        lambda: factors.fill(3),
        lambda: setattr(settings, "offset", 1.0),
        lambda: nxrt.elementwise("my", "F")(lambda x: x * 9),
    ]
    for change in changes:
        change()
        sessions.append(support.nxrt_session(CUSTOM))
    for session, (a, b) in zip(sessions, [(1, 0), (2, 0), (6, 0), (6, 1), (9, 0)], strict=True):
        assert_close(session.run(None, X), [np.sqrt(abs(X["x"]) * a + b)])


def test_a_variant_that_is_built_later_sees_a_class_as_it_was():
    class Config:
        gain = 2.0

    nxrt.elementwise("my", "F")(lambda x: x * Config.gain)
    session = support.nxrt_session(RESHAPING)
    Config.gain = 3.0
    assert_close(session.run(None, X | {"k": np.int64([-1, 2])}), [-2 * X["x"].reshape(3, 2)])


def test_replacing_a_built_in_op_spares_old_sessions_and_cached_plans(monkeypatch):
    monkeypatch.setattr(fingerprints, "FEWEST_NODES", 0)
    late = parse("g (float[N] x, int64[2] k) => (float[A, B] y) { a = Reshape(x, k) y = Neg(a) }")
    old = support.nxrt_session(BUILT_IN), support.nxrt_session(late)
    replacement = nxrt.elementwise("", "Neg")(lambda x: x + 1)
    new, ignoring = (support.nxrt_session(BUILT_IN, replacements=x) for x in ("use", "ignore"))
    # The -1 needs a variant that is built only now.
    assert_close(old[1].run(None, X | {"k": np.int64([-1, 2])}), [-X["x"].reshape(3, 2)])
    replacement.unregister()
    assert_close(new.run(None, X), [X["x"] + 1])
    for session in old[0], ignoring, support.nxrt_session(BUILT_IN):
        assert_close(session.run(None, X), [-X["x"]])


def test_a_compiled_model_runs_the_present_definition_or_says_that_it_is_missing(tmp_path):
    w = random(6, seed=1)
    text = "g (float[6] x) => (float[6] y) { a = my.F(x) b = my.F(w) y = Add(a, b) }"
    op = nxrt.elementwise("my", "F")(lambda x: x * 2)
    compiled, *_ = nxrt.compile(parse(text, w=w), tmp_path / "compiled.onnx")
    op.unregister()
    assert nxrt.compatibility(compiled).verdict == "unsupported"
    with pytest.raises(Exception, match=r"needs user-defined code for my::F.*Import the module"):
        support.nxrt_session(compiled)
    nxrt.elementwise("my", "F")(lambda x: x * 5)
    assert_close(support.nxrt_session(compiled).run(None, X), [5 * X["x"] + 5 * w])
    assert nxrt.explain(compiled).partitions[0].steps


def test_an_op_registers_itself_in_the_process_that_unpickles_it():
    gain = 4.0
    pickled = pickle.dumps(nxrt.elementwise("my", "F")(lambda x: math.fabs(x) * gain))
    output = process.run(f"""
        import pickle, numpy as np, nxrt
        pickle.loads({pickled!r})
        session = nxrt.session({CUSTOM.SerializeToString()!r}, strict=True)
        print(session.run(None, {{"x": np.float32([-1, 4])}})[0])
    """)
    assert output == "[2. 4.]"


def double(x, y):
    for i in range(x.size):
        y[i] = 2 * x[i]


def test_explain_compiles_nothing_and_shows_the_users_code():
    nxrt.kernel("my", "F")(lambda x, y: x.no_such_method())
    assert not nxrt.explain(CUSTOM).declined
    nxrt.kernel("my", "F")(double)
    [step] = (x for x in nxrt.explain(CUSTOM).partitions[0].steps if "F" in x.op_types)
    assert step.name == "double" and "y[i] = 2 * x[i]" in step.source
    assert "double" in step.llvm_ir and "double" in step.assembly
    assert "double" in str(nxrt.profile(CUSTOM, X, runs=3).to_dict())


def test_check_blames_a_wrong_replacement_beside_a_custom_op():
    nxrt.kernel("my", "F")(double)
    assert nxrt.check(CUSTOM, X)
    nxrt.elementwise("", "Sqrt")(lambda x: x**0.4)
    assert nxrt.check(CUSTOM, X).first_mismatch.op_type == "Sqrt"


@pytest.mark.slow
def test_bench_carries_the_definitions_to_its_workers():
    nxrt.elementwise("my", "F")(lambda x: x * x)
    nxrt.elementwise("", "Sqrt")(lambda x: 1.5 * math.sqrt(x))
    engines = "ort", "nxrt:replacements=ignore", "nxrt"
    rows = nxrt.bench(CUSTOM, X, engines=engines, threads=1, seconds=0.01).rows
    assert [row["failure"] for row in rows] == [None] * 3
    assert [row["error"] for row in rows[1:]] == pytest.approx([0, 0.5], abs=1e-5)
