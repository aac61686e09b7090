"""`terminate`, and what happens to the memory of a run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from nxrt.ep.variants import Partition
from tests.abi import process
from tests.abi.process import isolated
from tests.options.support import by_session, configured, every_route, resident_mib
from tests.support import assert_all_on_nxrt, assert_close, on_ort, parse, random

WIDE = parse(
    "g (float[n, 16] x) => (y) { h = MatMul(x, up) r = Relu(h) y = MatMul(r, down) }",
    up=random(16, 4096),
    down=random(4096, 16),
)
SMALL, LARGE = {"x": random(8, 16)}, {"x": random(8192, 16)}
"""The large request needs 128 MiB between the products."""
SHRINKAGE = "memory.enable_memory_arena_shrinkage"


@pytest.mark.parametrize(
    "fields",
    [{}, {"enable_profiling": True}, {"execution_mode": ort.ExecutionMode.ORT_PARALLEL}],
    ids=str,
)
def test_terminate_stops_a_partition_that_has_begun(fields, tmp_path, monkeypatch):
    """The flag is set while the run builds its variant, after ORT's last look at it."""
    model = parse("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    session = by_session(model, configured(profile_file_prefix=str(tmp_path / "p"), **fields))
    assert_all_on_nxrt(session)
    options, feeds = ort.RunOptions(), {"x": random(2, 3), "axes": np.array([1])}
    add_variant = Partition._add_variant

    def stopping(*arguments):
        options.terminate = True
        add_variant(*arguments)

    monkeypatch.setattr(Partition, "_add_variant", stopping)
    with pytest.raises(Fail, match=r"ReduceSum node .*Exiting due to terminate flag being set"):
        session.run(None, feeds, options)
    assert_close(session.run(None, feeds), on_ort(model, feeds))
    options.terminate = False
    assert_close(session.run(None, feeds, options), on_ort(model, feeds))


def test_terminate_stops_only_its_own_run():
    model = parse("""g (int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool on, float[4] v) => (still, next) {
            still = Identity(on) next = Neg(v) }> }""")
    session = by_session(model, configured(execution_mode=ort.ExecutionMode.ORT_PARALLEL))
    assert_all_on_nxrt(session)
    feeds, options = {"n": np.array(10**9), "x": random(4)}, [ort.RunOptions() for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(session.run, None, feeds, each) for each in options)
        threading.Event().wait(0.1)
        options[0].terminate = True
        stopped, went_on = first.exception(), not second.done()
        options[1].terminate = True
    assert went_on
    assert all("terminate flag" in str(each) for each in (stopped, second.exception()))


def kept_mib(session, run_options=None):
    assert_all_on_nxrt(session)
    assert_close(session.run(None, SMALL, run_options), on_ort(WIDE, SMALL))
    before = resident_mib()
    [y] = session.run(None, LARGE, run_options)
    kept = resident_mib() - before
    assert_close([y[:8]], on_ort(WIDE, {"x": LARGE["x"][:8]}))
    assert_close(session.run(None, SMALL, run_options), on_ort(WIDE, SMALL))
    return kept


def shrinking():
    options = ort.RunOptions()
    options.add_run_config_entry(SHRINKAGE, "cpu:0")
    return options


def test_by_default_a_session_keeps_its_workspace_until_a_run_asks_to_shrink():
    session = by_session(WIDE, configured())
    assert kept_mib(session) > 100
    before = resident_mib()
    session.run(None, SMALL, shrinking())
    assert before - resident_mib() > 100
    assert kept_mib(session, shrinking()) < 32


def test_shrinking_spares_the_runs_that_are_under_way():
    session, feeds = by_session(WIDE, configured()), {"x": random(300, 16)}
    [wanted] = session.run(None, feeds)

    def work(_):
        for _ in range(30):
            np.testing.assert_array_equal(session.run(None, feeds, shrinking())[0], wanted)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@every_route
def test_without_an_arena_no_workspace_is_kept(route):
    assert kept_mib(route(WIDE, configured(enable_cpu_mem_arena=False))) < 32


@isolated
def test_the_limit_of_a_shared_arena_holds():
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 64 << 20}))
    session = by_session(WIDE, configured({"session.use_env_allocators": "1"}))
    assert_all_on_nxrt(session)
    for _ in range(2):
        with pytest.raises(Fail, match=r"node .*: cannot allocate .* bytes of workspace"):
            session.run(None, LARGE)
        # These would exhaust the arena if a run did not give its workspace back.
        feeds = {"x": random(1024, 16)}
        for _ in range(8):
            results = session.run(None, feeds)
        assert_close(results, on_ort(WIDE, feeds))


def test_guard_pages_are_never_put_in_orts_heap():
    code = f"""
        from {__name__} import SMALL, WIDE, by_session, configured
        session, padding = by_session(WIDE, configured(enable_cpu_mem_arena=False)), []
        for count in range(1000):
            session.run(None, SMALL)
            padding.append(bytearray(20_000 + 64 * (count % 67)))  # Some workspace starts a page.
    """
    process.run(code, NXRT_GUARD_PAGES="after")
