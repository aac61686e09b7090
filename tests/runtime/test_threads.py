"""Runs on ORT's threads, and from many threads of the caller's."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from nxrt.ep import variants
from nxrt.runtime import hooks
from tests.runtime.test_inputs import block, block_feeds
from tests.support import assert_close, mixed_session, nxrt_session, parse, random


def ticks_by_thread():
    """In hundredths of a second."""
    return {x.id: round(100 * (x.user_time + x.system_time)) for x in psutil.Process().threads()}


@pytest.mark.parametrize("threads", [1, 3])
def test_work_is_shared_among_no_more_threads_than_ort_was_given(threads):
    model = parse("g (float[N, N] x) => (float[N, N] y) { y = MatMul(x, x) }")
    session, feeds = nxrt_session(model, threads), {"x": random(700, 700)}
    before, spent = ticks_by_thread(), [0]
    # With more threads than free cores, whether the last one ever gets work is up to the system.
    least = min(threads, 2)
    while sum(spent) < (60 if sum(ticks > 2 for ticks in spent) >= least else 3000):
        session.run(None, feeds)
        spent = [ticks - before.get(thread, 0) for thread, ticks in ticks_by_thread().items()]
    assert least <= sum(ticks > 2 for ticks in spent) <= threads


def test_eight_threads_with_changing_shapes_get_what_one_gets():
    session = nxrt_session(block())
    cases = [block_feeds(1 + i % 4, 1 + 37 * i % 150) for i in range(40)]
    wanted = [session.run(None, feeds) for feeds in cases]

    def work(first):
        for i in range(first, first + 100):
            assert_close(session.run(None, cases[i % 40]), wanted[i % 40], tolerance=0)
            if i % 25 == 0:
                with pytest.raises(Fail, match="do not broadcast"):
                    session.run(None, block_feeds(2, 5) | {"mask": random(2, 4)})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(0, 40, 5)))


def test_eight_threads_may_build_and_drop_variants_at_once(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 3)
    model = parse("g (float[N, M] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
    model.graph.output[0].type.tensor_type.elem_type = 1
    session, x = nxrt_session(model), random(50, 60)

    def work(first):
        for axis in (i % 6 - 3 for i in range(first, first + 60)):
            results = session.run(None, {"x": x, "axes": np.array([axis])})
            assert_close(results, [np.expand_dims(x, axis)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_terminate_ends_a_long_loop():
    model = parse("""g (int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool on, float[4] v) => (still, next) {
            still = Identity(on) next = Neg(v)
        }>
    }""")
    session, options = nxrt_session(model), ort.RunOptions()
    timer = threading.Timer(0.2, setattr, (options, "terminate", True))
    timer.start()
    # About a minute's work, so that a fault fails the test rather than hanging it.
    with pytest.raises(Fail, match=r"Loop node 'loop0': Exiting due to terminate flag"):
        session.run(None, {"n": np.array(10**9), "x": random(4)}, options)
    timer.join()
    assert_close(session.run(None, {"n": np.array(3), "x": random(4)}), [-random(4)])


def test_a_variant_is_published_by_atomic_exchanges_once_it_is_whole(monkeypatch):
    """A plain store from Python would let another core on Arm see the link before the variant."""
    model = parse("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    session, provider = mixed_session(model, claim="all")
    [partition], stores, exchange = provider.partitions, [], hooks.exchange

    def noting(address, value):
        stores.append((address, exchange(address, value), value))

    monkeypatch.setattr(hooks, "exchange", noting)
    for axis in 0, 1:
        stores.clear()
        feeds = {"x": random(2, 3), "axes": np.array([axis])}
        assert_close(session.run(None, feeds), [feeds["x"].sum(axis, keepdims=True)])
    first, second = (each.address for each in partition.variants)
    assert stores == [(second, 0, 0), (first, 0, second), (partition.state, first, first)]
