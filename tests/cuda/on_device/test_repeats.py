"""Shapes that come again, and memory that the user binds."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.cuda.on_device.support import cuda_session, kernel_names, on_gpu, planned
from tests.support import ORT_RELEASE, assert_close, on_ort, parse, random

# Each step needs all of the one before, so they do not fuse.
STEPS = parse("""g (float[n, n] x, int64[n] i) => (float[n, n] y) {
    a = Softmax<axis = 0>(x)  b = Softmax<axis = 1>(a)  c = Softmax<axis = 0>(b)
    d = Gather(c, i)  y = Add(d, x) }""")
TURNS = parse("""g (float[n, n] x) => (float[n, n] y, float[n, n] z) {
    y = Transpose(x)  z = Neg(x) }""")
binds_addresses = pytest.mark.skipif(
    ORT_RELEASE < 25, reason="ORT 1.24 binds no address on a plugin's device"
)


def feeds_of(size, seed=0):
    return {"x": 3 * random(size, size, seed=seed), "i": np.arange(size)[::-1].copy()}


def assert_runs(session, feeds):
    assert_close(session.run(None, feeds), on_ort(STEPS, feeds))


def test_shapes_come_again_with_others_in_between():
    session, partitions = planned(STEPS)
    assert len(kernel_names(partitions)) >= 3
    for seed, size in enumerate((3, 3, 2, 3, 2, 0, 2, 0, 3)):
        assert_runs(session, feeds_of(size, seed))
        gc.collect(0)


def test_a_repeat_follows_its_tensors_to_other_addresses():
    session, runs = cuda_session(STEPS), []
    for seed in range(4):
        feeds, binding, y = feeds_of(3, seed), session.io_binding(), on_gpu(random(3, 3))
        for name, array in feeds.items():
            binding.bind_ortvalue_input(name, on_gpu(array))
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        runs.append((feeds, binding, y))
    for feeds, _, y in runs:
        assert_close([y.numpy()], on_ort(STEPS, feeds))


def test_a_repeat_reports_a_bad_index_and_then_forgets_it():
    session, feeds = cuda_session(STEPS), feeds_of(2)
    for _ in range(2):
        assert_runs(session, feeds)
        with pytest.raises(InvalidArgument, match="an index is out of range"):
            session.run(None, feeds | {"i": np.array([0, 2])})
    assert_runs(session, feeds)


def test_threads_repeat_one_shape():
    session = cuda_session(STEPS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_runs(session, feeds_of(2, seed)), range(12)))


def test_an_output_may_be_bound_to_its_input():
    session, x = cuda_session(TURNS), random(5, 5)
    for shared, other in ("yz", "zy"):
        binding, value = session.io_binding(), on_gpu(x)
        binding.bind_ortvalue_input("x", value)
        binding.bind_ortvalue_output(shared, value)
        binding.bind_output(other)
        session.run_with_iobinding(binding)
        results = dict(zip((shared, other), binding.copy_outputs_to_cpu(), strict=True))
        assert_close([results["y"], results["z"]], [x.T, -x])


def test_two_outputs_may_not_share_memory():
    session, x, value = cuda_session(TURNS), random(3, 3), on_gpu(random(3, 3))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name in "yz":
        binding.bind_ortvalue_output(name, value)
    with pytest.raises(RuntimeError, match=r"outputs '.' and '.' are bound to overlapping memory"):
        session.run_with_iobinding(binding)
    assert_close(session.run(None, {"x": x}), [x.T, -x])


@binds_addresses
def test_unaligned_memory_does_not_fault_the_gpu():
    session, x = cuda_session(TURNS), random(3, 3)
    value = on_gpu(np.frombuffer(b"\0" + x.tobytes(), np.uint8).copy())
    unaligned = "cuda", 0, np.float32, x.shape, value.data_ptr() + 1
    binding = session.io_binding()
    binding.bind_input("x", *unaligned)
    binding.bind_output("y")
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [x.T, -x])
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", *unaligned)
    with pytest.raises(RuntimeError, match="output 'y' is bound to unaligned GPU memory"):
        session.run_with_iobinding(binding)
