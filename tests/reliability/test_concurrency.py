"""Sessions and variants built at once, runs without the GIL, and asynchronous runs."""

import contextlib
import ctypes
import gc
import itertools
import os
import queue
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nxrt
from nxrt.bytecode import RUN_SLOTS
from nxrt.compiler import arena, pipeline
from nxrt.ep import variants
from nxrt.jit import cache
from nxrt.system import native
from tests.abi.process import isolated
from tests.reliability.models import LOOP, VARYING, loop_feeds, varying_feeds
from tests.runtime.test_inputs import block, block_by_numpy, block_feeds
from tests.support import (
    ORT_RELEASE,
    assert_close,
    nxrt_session,
    on_ort,
    one_node,
    random,
)


@contextlib.contextmanager
def switching_every(seconds):
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


@isolated
def test_sessions_compiled_at_once_give_what_one_thread_gives():
    """The threads also race to register nxrt, and to fill an empty cache."""
    cases = [one_node(op, random(7, 33), symbolic=True) for op in ("Tanh", "Softmax", "Abs")]
    cases.append((block(), block_feeds(2, 9)))
    barrier = threading.Barrier(8)
    os.environ["NXRT_COMPILE_WORKERS"] = "0"
    cache._compile = mock.Mock(wraps=cache._compile)

    def run(case):
        return nxrt_session(case[0]).run(None, case[1])

    # Windows deletes no library that is loaded, as the stub is.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["NXRT_CACHE_DIR"]:
        with switching_every(1e-4), ThreadPoolExecutor(8, initializer=barrier.wait) as pool:
            results = list(pool.map(run, cases * 4))
        for case, result in zip(cases * 4, results, strict=True):
            assert_close(result, run(case), tolerance=0)
            assert_close(result, on_ort(*case))
    symbols = [call.args[1] for call in cache._compile.call_args_list]
    assert len(set(symbols)) == len(symbols) > len(cases)


def test_partitions_that_pack_weights_at_once_get_memory_of_their_own():
    shared, aligned = arena.Arena(), arena._aligned

    def yielding(*arguments):
        time.sleep(0.01)
        return aligned(*arguments)

    shared.zeros((1 << 20,), np.dtype("u1"))
    with mock.patch.object(arena, "_aligned", yielding), ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda _: shared.zeros((1 << 20,), np.dtype("u1")), range(4)))
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


def test_a_run_calls_no_python():
    def calls_nxrt(session, feeds):
        files = set()
        gc.collect()  # Freeing another session would call it too.
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            session.run(None, feeds)
        finally:
            sys.setprofile(None)
        return any(file.startswith(os.path.dirname(nxrt.__file__) + os.sep) for file in files)

    assert not calls_nxrt(nxrt_session(block()), block_feeds(3, 50))
    varying = nxrt_session(VARYING)
    assert [calls_nxrt(varying, varying_feeds(1)) for _ in range(2)] == [True, False]


def test_a_run_goes_on_while_another_thread_holds_the_gil():
    session, feeds = nxrt_session(block()), block_feeds(4, 600)
    wanted, y = block_by_numpy(None, feeds), np.empty((4, 4800), np.float32)
    binding, last = session.io_binding(), memoryview(y.reshape(-1)[-1:])
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("weights")

    def has_seen_it_write():
        last[0] = np.inf
        runner = threading.Thread(target=session.run_with_iobinding, args=[binding])
        runner.start()
        # From here to `join`, this thread never gives up the GIL.
        was_pending, deadline = last[0] == np.inf, time.monotonic() + 60
        while last[0] == np.inf:
            assert time.monotonic() < deadline, "the run waits for the GIL"
        runner.join()
        return was_pending

    with switching_every(1000):
        assert any(has_seen_it_write() for _ in range(200))
    assert_close([y], wanted.map(lambda ys: ys[:1]))


@isolated
def test_runs_beyond_the_limit_wait_for_a_slot():
    """Every run is held inside the executor, where it asks for the variant that all need."""
    extra, inside, waiting = 3, set(), set()
    is_full, is_queued, may_go_on = threading.Event(), threading.Event(), threading.Event()
    report, address = variants.Partition._report, native.function_address
    lock = threading.Lock()

    def hold(this, *words):
        inside.add(threading.get_ident())
        if len(inside) >= RUN_SLOTS:
            is_full.set()
        may_go_on.wait()
        with lock:
            if not this.variants:
                report(this, *words)

    @ctypes.CFUNCTYPE(None)
    def sched_yield():
        waiting.add(threading.get_ident())
        if len(waiting) == extra:
            is_queued.set()
        may_go_on.wait()

    stand_in = {"sched_yield": ctypes.cast(sched_yield, ctypes.c_void_p).value}
    native.function_address = lambda name: stand_in.get(name) or address(name)
    variants.Partition._report = hold
    session, count = nxrt_session(VARYING), RUN_SLOTS + extra
    inputs = [random(2, 3, seed=seed) for seed in range(count)]
    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(session.run, None, {"x": x, "axes": np.array([1])}) for x in inputs]
        try:
            assert is_full.wait(600) and is_queued.wait(600)
            assert (len(inside), len(waiting - inside)) == (1024, extra)
        finally:
            may_go_on.set()
    for run, x in zip(runs, inputs, strict=True):
        assert_close(run.result(), [x[:, None]])


def run_async(session, feeds, answers):
    session.run_async(None, feeds, lambda results, _, error: answers.put((results, error)), None)


@isolated
def test_run_async_gives_results_and_errors_and_builds_variants():
    answers = queue.SimpleQueue()
    session, feeds = nxrt_session(block(), threads=3), block_feeds(4, 200)
    for _ in range(8):
        run_async(session, feeds, answers)
    for _ in range(8):
        assert_close(answers.get()[0], block_by_numpy(None, feeds))
    varying, good, bad = nxrt_session(VARYING), varying_feeds(1), varying_feeds(7)
    run_async(varying, bad, answers)
    assert "unsqueeze0" in answers.get()[1]
    run_async(varying, good, answers)
    assert_close(answers.get()[0], [random(5, 6)[:, None]])
    os._exit(0)  # ORT aborts a normal exit if its thread has not left the callback yet.


@pytest.mark.skipif(ORT_RELEASE < 32, reason="an older ORT may free a session that is running")
@isolated
def test_a_session_may_be_dropped_during_run_async():
    answers, is_dropped = queue.SimpleQueue(), threading.Event()
    plan = pipeline.compile_for_cpu
    pipeline.compile_for_cpu = lambda *arguments: is_dropped.wait() and plan(*arguments)
    is_dropped.set()
    for model, feeds, wanted in [
        (LOOP, loop_feeds(10**6 + 1), -random(4)),
        (VARYING, varying_feeds(0), random(5, 6)[None]),
    ]:
        session = nxrt_session(model)
        is_dropped.clear()
        run_async(session, feeds, answers)
        del session
        is_dropped.set()
        assert_close(answers.get()[0], [wanted])
    time.sleep(0.2)  # For the session to be freed.
    os._exit(0)
