"""Memory stays flat over many sessions and many runs."""

import gc
from contextlib import suppress
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import nxrt
from nxrt.compiler.fusion.storage import Buffer
from nxrt.compiler.weights import Arena, Weights
from nxrt.epcontext import fingerprints
from nxrt.epcontext.archive import Archive
from nxrt.graph import Initializer
from nxrt.program import Program
from nxrt.runtime.slots import RunSlots
from tests.abi import process
from tests.options.support import configured
from tests.support import nxrt_session, parse, random, session_options

MODEL = parse(
    """g (float[N, 64] x, int64[1] row) => (float[1, 64] y) {
        p = MatMul(x, w) s = Softmax(p) y = Gather(s, row) }""",
    w=random(64, 64),
)
FEEDS = {"x": random(2, 64), "row": np.array([1])}


def usage():
    this = psutil.Process()
    return {
        "resident bytes": this.memory_info().rss,
        "mappings": len(this.memory_maps(grouped=False)) if psutil.LINUX else 0,
        "open files": this.num_handles() if psutil.WINDOWS else this.num_fds(),
    }


def assert_flat(step, count):
    """The allowances do not grow with the count. They cover the allocators' own slack."""
    allowed = {"resident bytes": 4 << 20, "mappings": 8, "open files": 0}
    for _ in range(count // 10):
        step()
    before = usage()
    for _ in range(count):
        step()
    growth = {name: value - before[name] for name, value in usage().items()}
    print(growth)
    assert all(growth[name] <= allowed[name] for name in allowed)


def sessions(count):
    assert_flat(lambda: nxrt_session(MODEL).run(None, FEEDS), count)


def runs(count):
    session = nxrt_session(MODEL)
    assert_flat(lambda: session.run(None, FEEDS), count)


def failed_runs(count):
    session = nxrt_session(MODEL)

    def fail():
        with pytest.raises(InvalidArgument, match="out of range"):
            session.run(None, FEEDS | {"row": np.array([2])})

    assert_flat(fail, count)


@pytest.mark.parametrize(
    ("work", "count"),
    [
        ("sessions", 30),
        ("runs", 20_000),
        ("failed_runs", 2000),
        pytest.param("sessions", 1000, marks=pytest.mark.slow),
        pytest.param("runs", 1_000_000, marks=pytest.mark.slow),
    ],
)
def test_memory_is_flat(work, count):
    print(process.run(f"from {__name__} import {work}; {work}({count})"))


def objects_left(count):
    """Only this collects: ctypes and the size algebra leave small cycles, which hold no weights."""
    counts = []
    for _ in range(count):
        nxrt_session(MODEL).run(None, FEEDS)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[-1] - counts[count // 3] < count // 3


def test_no_python_object_outlives_its_session():
    process.run(f"from {__name__} import objects_left; objects_left(24)")


WEIGHTS = {"w": random(512, 512), "small": random(512)}
HEAVY = parse(
    """g (float[N, 512] x, int64[1] row, int64[1] axes) => (y) {
        p = MatMul(x, w) a = Add(p, small) r = Gather(a, row) y = ReduceSum(r, axes) }""",
    **WEIGHTS,
)
IN_A_BODY = parse(
    """g (float[N, 512] x, int64[1] row, int64[1] axes) => (y) {
        c = Constant<value = bool {1}>()
        y = If(c) <then_branch = t () => (a) { p = MatMul(x, w) a = Add(p, small) },
                   else_branch = e () => (b) { b = Neg(x) }> }""",
    **WEIGHTS,
)


def use(session):
    """Builds variants, and fails in a kernel and in planning where the model can."""
    for row, axis in (1, 0), (1, 1), (7, 0), (1, 5):
        with suppress(Fail, InvalidArgument):
            session.run(None, {"x": random(2, 512), "row": [row], "axes": [axis]})


def compiled(folder, **options):
    return nxrt.session(nxrt.compile(HEAVY, folder / "compiled.onnx", **options)[0])


def external(folder):
    model = onnx.ModelProto.FromString(HEAVY.SerializeToString())
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    return nxrt_session(folder / "model.onnx")


def cached_plan(folder):
    with mock.patch.object(fingerprints, "FEWEST_NODES", 1):
        return [nxrt.session(IN_A_BODY, session_options()) for _ in range(2)][1]


def after_a_failed_creation(folder):
    with mock.patch("nxrt.jit.cache.addresses", lambda *_: 1 / 0), suppress(Fail):
        nxrt_session(HEAVY)
    return nxrt_session(HEAVY)


SESSIONS = {
    "plain": lambda _: nxrt_session(HEAVY),
    "mixed": lambda _: nxrt.session(HEAVY, exclude_ops="Gather", claim="all"),
    "whole body": lambda _: nxrt.session(IN_A_BODY, session_options()),
    "inside a body": lambda _: nxrt.session(IN_A_BODY, session_options(), exclude_ops="If"),
    "profiled": lambda folder: nxrt.session(
        HEAVY, configured(enable_profiling=True, profile_file_prefix=str(folder / "profile"))
    ),
    "compiled": compiled,
    "embedded": lambda folder: compiled(folder, embed=True),
    "external": external,
    "cached plan": cached_plan,
    "failed": after_a_failed_creation,
}


@pytest.mark.parametrize("kind", SESSIONS)
def test_a_dropped_session_needs_no_collection_to_free_its_weights(kind, tmp_path):
    def holders():
        kinds = Weights, Arena, RunSlots, Program, Archive
        return {
            id(each): each
            for each in gc.get_objects()
            if type(each) in kinds
            or (type(each) is Buffer and each.data is not None)
            # A module that is imported meanwhile may define a constant of its own.
            or (type(each) is Initializer and 512 in each.shape)
        }

    gc.disable()
    try:
        before, session = holders(), SESSIONS[kind](tmp_path)
        use(session)
        assert holders().keys() - before.keys()
        del session
        assert not [each for key, each in holders().items() if key not in before]
    finally:
        gc.enable()
