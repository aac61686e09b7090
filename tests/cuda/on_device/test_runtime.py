"""The native executor on a GPU: what a run calls, when it waits, and what the host keeps."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.bytecode import Gpu
from nxrt.ep.cuda.memory import SessionMemory
from nxrt.runtime import cuda
from nxrt.runtime.cuda.driver import number_from
from tests.cuda.on_device.support import cuda_session, on_gpu, planned
from tests.cuda.on_device.test_order import OLD, assert_holds_sum, bound, without_waiting
from tests.cuda.on_device.test_surfaces import SUM
from tests.support import ORT_RELEASE, assert_close, on_ort, parse, random

# It has a control tensor, a check, several kernels and a weight.
BUSY = parse(
    """g (float[n] x, int64[m] i, int64[1] shape) => (float[?] y) {
    a = Gather(x, i)  b = Concat<axis = 0>(a, w)  d = Reshape(b, shape)
    y = Concat<axis = 0>(d, d) }""",
    w=random(3),
)
# An input that broadcasts needs a variant of its own. The weight is stored transposed.
BROADCAST = parse(
    """g (float[m, n] x) => (float[7, 5] y) {
    t = Transpose(w)  y = Einsum<equation = "ij,ij->ij">(x, t) }""",
    w=random(5, 7),
)
TWO_STEPS = parse("""g (float[n] x) => (float[?] y) {
    a = Concat<axis = 0>(x, x)  b = Neg(a)  y = Softmax(b) }""")
needs_sync = pytest.mark.skipif(
    ORT_RELEASE < 25, reason="on ORT 1.24, Python waits for the GPU as each run starts and ends"
)


def busy_feeds(size):
    return {"x": random(size), "i": np.arange(size)[::-1].copy(), "shape": np.array([size + 3])}


def binding_for(session, feeds, result):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, on_gpu(array))
    binding.bind_ortvalue_output("y", y := on_gpu(np.zeros_like(result)))
    return binding, y


def calls_into_python(function, *arguments):
    """The functions of nxrt that run meanwhile. The mock driver is Python too, but not nxrt's."""
    package, called = str(Path(nxrt.__file__).parent), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            called.append(frame.f_code.co_name)

    gc.disable()
    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
        gc.enable()
    return called


@needs_sync
def test_a_run_on_bound_tensors_calls_no_python_even_at_a_new_shape(driver):
    session = cuda_session(BUSY)
    # The first run makes ORT's stream. This shows that a callback would be seen.
    assert "_copy_tensors" in calls_into_python(session.run, None, busy_feeds(2))
    for size in 2, 5, 700:
        [expected] = on_ort(BUSY, feeds := busy_feeds(size))
        binding, y = binding_for(session, feeds, expected)
        before = driver.calls.copy()
        assert calls_into_python(session.run_with_iobinding, binding) == []
        assert driver.calls["cuLaunchKernel"] > before["cuLaunchKernel"]
        assert_close([y.numpy()], [expected])


@needs_sync
def test_a_partition_returns_with_its_kernels_in_flight(driver):
    session, binding, _, y = bound()
    waits, gpu = driver.calls["cuStreamSynchronize"], driver.gpus[0]
    session.run_with_iobinding(binding, without_waiting())
    assert (driver.calls["cuStreamSynchronize"], gpu.streams.are_idle) == (waits, False)
    gpu.streams.finish()
    assert_holds_sum(gpu, y, OLD)


@needs_sync
@pytest.mark.slow
def test_runs_in_flight_share_a_workspace_that_grows(driver):
    session, runs = cuda_session(TWO_STEPS), []
    for seed, size in enumerate((3, 3, 900, 5)):
        [expected] = on_ort(TWO_STEPS, feeds := {"x": random(size, seed=seed)})
        runs.append((*binding_for(session, feeds, expected), expected))
    frees = driver.calls["cuMemFree"]
    for binding, *_ in runs:
        session.run_with_iobinding(binding, without_waiting())
    assert driver.calls["cuMemFree"] > frees and not driver.gpus[0].streams.are_idle
    assert_close([y.numpy() for _, y, _ in runs], [expected for *_, expected in runs])


def test_on_another_stream_a_partition_waits_before_and_after(driver):
    """As if another provider had made the session's stream."""
    session, [partition] = planned(SUM)
    gpu, x = driver.gpus[0], on_gpu(OLD)
    binding, y = binding_for(session, {}, OLD)
    binding.bind_ortvalue_input("x", x)
    with cuda.devices()[0]._current() as api:
        own = number_from(api.cuStreamCreate, 1)
    partition._words[Gpu.STREAM] = own
    new = random(5, seed=2)
    cuda.devices()[0].copy("upload", x.data_ptr(), new.ctypes.data, new.nbytes, own)
    session.run_with_iobinding(binding, without_waiting())
    assert_holds_sum(gpu, y, new)


def test_a_bad_index_fails_even_a_run_that_ort_does_not_wait_for():
    session, feeds = cuda_session(BUSY), busy_feeds(2)
    binding, _ = binding_for(session, feeds | {"i": np.array([0, 2])}, random(10))
    with pytest.raises(RuntimeError, match=r"Gather node.*an index is out of range"):
        session.run_with_iobinding(binding, without_waiting())


@needs_sync
def test_terminate_stops_a_partition_between_its_kernels(driver, monkeypatch):
    session, options, launch = cuda_session(BUSY), ort.RunOptions(), driver.cuLaunchKernel
    before = driver.calls["cuLaunchKernel"]
    session.run(None, busy_feeds(2), options)
    whole = driver.calls["cuLaunchKernel"] - before

    def launch_and_terminate(*arguments):
        launch(*arguments)
        options.terminate = True

    monkeypatch.setattr(driver, "cuLaunchKernel", launch_and_terminate)
    with pytest.raises(Fail, match="terminate flag"):
        session.run(None, busy_feeds(2), options)
    assert 0 < driver.calls["cuLaunchKernel"] - before - whole < whole


@pytest.mark.parametrize(
    "function",
    [
        *("cuMemcpyDtoHAsync", "cuMemsetD8Async", "cuMemAlloc", "cuLaunchKernel"),
        pytest.param("cuCtxPushCurrent", marks=needs_sync),
    ],
)
def test_a_failed_call_of_the_executor_is_named_and_leaves_no_context(driver, function):
    session, feeds = cuda_session(BUSY), busy_feeds(2)
    binding, y = binding_for(session, feeds, random(10))
    driver.failing[function] = "UNKNOWN"
    with pytest.raises(RuntimeError, match=f"ends with Concat.*{function}.* CUDA_ERROR_UNKNOWN"):
        session.run_with_iobinding(binding)
    driver.failing.clear()
    session.run_with_iobinding(binding)
    assert_close([y.numpy()], on_ort(BUSY, feeds))


@pytest.mark.slow
def test_a_full_gpu_gets_back_the_workspaces_of_idle_sessions(driver, monkeypatch):
    gpu, memory, feeds = driver.gpus[0], cuda.devices()[0].memory, {"x": random(2000)}
    first, second = cuda_session(TWO_STEPS), cuda_session(TWO_STEPS)
    bindings = [binding_for(each, feeds, random(4000)) for each in (first, second)]
    gc.collect()
    memory.make_room()
    empty = sum(block.size for block in gpu.blocks.values())
    monkeypatch.setattr(gpu, "capacity", empty)
    with pytest.raises(RuntimeError, match=r"allocate [\d,]+ bytes of GPU memory for workspace"):
        first.run_with_iobinding(bindings[0][0])
    gpu.capacity = 2 * empty + (1 << 20)
    first.run_with_iobinding(bindings[0][0], without_waiting())
    gpu.capacity = sum(block.size for block in gpu.blocks.values())
    second.run_with_iobinding(bindings[1][0])
    assert_close([y.numpy() for _, y in bindings], on_ort(TWO_STEPS, feeds) * 2)
    address = memory.reserve(16_000)
    assert address
    memory.free(address)


@pytest.mark.slow
def test_threads_that_need_further_variants_at_once():
    session, shapes = cuda_session(BROADCAST), [(7, 5), (1, 5), (7, 1)] * 4
    feed_sets = [{"x": random(*shape, seed=seed)} for seed, shape in enumerate(shapes)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), feed_sets))
    for feeds, result in zip(feed_sets, results, strict=True):
        assert_close(result, on_ort(BROADCAST, feeds))


def test_a_dropped_session_frees_its_gpu_memory_without_a_collection(driver):
    gc.collect()
    cuda.devices()[0].memory.trim()
    before = set(driver.gpus[0].blocks)
    gc.disable()
    try:
        session = cuda_session(BROADCAST)
        session.run(None, {"x": random(1, 5)})
        assert set(driver.gpus[0].blocks) - before
        del session
        assert set(driver.gpus[0].blocks) <= before
    finally:
        gc.enable()


def test_the_host_keeps_no_weight_and_a_further_variant_reads_them_back(driver, monkeypatch):
    arrays, upload = [], SessionMemory.upload

    def noting(self, weight):
        arrays.append(weakref.ref(weight if weight.base is None else weight.base))
        return upload(self, weight)

    monkeypatch.setattr(SessionMemory, "upload", noting)
    driver.copies.clear()
    session, [partition] = planned(BROADCAST)
    for shape in (7, 5), (1, 5), (7, 1):
        feeds = {"x": random(*shape)}
        assert_close(session.run(None, feeds), on_ort(BROADCAST, feeds))
        gc.collect()
        assert arrays and not any(array() is not None for array in arrays)
        assert partition._unit.weights.holders == {}
    assert len(partition.variants) == 3
    # Of this size are the weight, and the first input.
    assert [kind for kind, size, _ in driver.copies if size == 140].count("upload") == 2
