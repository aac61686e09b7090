"""Devices, memory, copies and streams, as ORT's Python API reaches them."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.abi import api
from nxrt.abi.gpu.backend import NVIDIA
from nxrt.abi.gpu.context import result_of
from nxrt.abi.structs import Struct
from nxrt.runtime import cuda
from tests.cuda.on_device.support import IS_SIMULATED, check, cuda_session, on_gpu
from tests.support import (
    ORT_RELEASE,
    assert_close,
    assignment,
    on_ort,
    one_node,
    parse,
    random,
    session_options,
)

SUM = parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=random(1))
MIXED = parse("""g (float[3, 3] x) => (float[3, 3] y, float d) {
    minus = Neg(x)  d = Det(minus)  y = Add(minus, d) }""")


def ep_devices():
    nxrt.register()
    return [device for device in ort.get_ep_devices() if device.ep_name == cuda.EP_NAME]


def mixed_session():
    session = nxrt.session(MIXED, session_options(1), device="cuda", exclude_ops="Det")
    assert assignment(session) == {
        cuda.EP_NAME: [["Neg"], ["Add"]],
        "CPUExecutionProvider": [["Det"]],
    }
    return session


@pytest.mark.parametrize("by_name", [False, True][: 1 + (ORT_RELEASE > 24)])
def test_a_gpu_that_a_package_chose_keeps_its_place_under_enable(by_name):
    options, devices, left = session_options(1), ep_devices(), {"exclude_ops": "Add"}
    providers = [(cuda.EP_NAME, left), "CPUExecutionProvider"] if by_name else None
    if not by_name:
        options.add_provider_for_devices(devices[:1], left)
    model = parse("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Add(a, a) }")
    with nxrt.enable():
        session = ort.InferenceSession(model.SerializeToString(), options, providers)
    assert assignment(session) == {cuda.EP_NAME: [["Neg"]], nxrt.get_ep_name(): [["Add"]]}
    assert session.run(None, {"x": np.float32([1, -2])})[0].tolist() == [-2, 4]


def test_each_gpu_is_one_device():
    devices = ep_devices()
    assert cuda.missing() == []
    assert [x.ep_options["device_id"] for x in devices] == [str(x.ordinal) for x in cuda.devices()]
    assert {(x.device.type, x.device.vendor_id, x.ep_metadata["simulated"]) for x in devices} == {
        (ort.OrtHardwareDeviceType.GPU, NVIDIA, str(int(IS_SIMULATED)))
    }


@pytest.mark.skipif(ORT_RELEASE < 30, reason="ORT 1.24 itself drops it as it registers a plugin")
def test_registration_leaves_a_users_allocator_in_place():
    nxrt.register()
    nxrt.unregister()
    env = result_of(api.ort.CreateEnv, 3, b"test")
    info = result_of(api.ort.CreateMemoryInfo_V2, b"NxrtCuda", 1, NVIDIA, 0, 0, 0, 0)
    own = Struct("OrtAllocator")
    own.answer("Info", info)
    api.ort.RegisterAllocator(env, own.address)
    try:
        nxrt.register()
        assert result_of(api.ort.GetSharedAllocator, env, info) == own.address
    finally:
        api.ort.UnregisterAllocator(env, info)
        nxrt.unregister()
        api.ort.ReleaseEnv(env)


@pytest.mark.skipif(not IS_SIMULATED, reason="a GPU compiles models: see test_compiled.py")
def test_the_simulator_refuses_to_compile_a_model(tmp_path):
    options = session_options(1)
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(tmp_path / "compiled.onnx"))
    with pytest.raises(Fail, match="simulator has no machine code"):
        nxrt.session(SUM, options, device="cuda")


def test_selection_through_orts_device_api():
    options, feeds = session_options(1), {"x": random(5)}
    options.add_provider_for_devices(ep_devices()[:1], {})
    session = ort.InferenceSession(SUM.SerializeToString(), options, enable_fallback=0)
    assert list(assignment(session)) == [cuda.EP_NAME]
    assert_close(session.run(None, feeds), on_ort(SUM, feeds))


def test_a_device_id_must_name_the_device():
    with pytest.raises(ValueError, match="unknown device_id 99; valid values: 0"):
        cuda_session(SUM, device_id=99)
    with pytest.raises(ValueError, match="unknown device_id first; valid values: 0"):
        nxrt.session(SUM, device="cuda", device_id="first", start="background")
    with pytest.raises(ValueError, match='device_id picks a GPU, so it needs device="cuda"'):
        nxrt.session(SUM, device_id=0)
    options = session_options(1)
    options.add_provider_for_devices(ep_devices()[:1], {"device_id": "7"})
    with pytest.raises(Fail, match="device_id is 7, but the device given to ORT is GPU 0"):
        ort.InferenceSession(SUM.SerializeToString(), options, enable_fallback=0)


def test_a_graph_mixed_with_orts_cpu_provider():
    feeds = {"x": random(3, 3)}
    assert_close(mixed_session().run(None, feeds), on_ort(MIXED, feeds))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            one_node("ScatterND", random(5), np.array([[2]]), random(1))[0],
            "no CUDA form: its kernel is written for the CPU",
        ),
        (
            parse("g (float[2, 3] x, int64[1] a) => (float[?, ?] y) { y = ReduceSum(x, a) }"),
            "no CUDA form until a run supplies its control inputs",
        ),
        (
            parse("""g (bool c, float[2] x) => (float[2] y) { y = If(c) <
                then_branch = t () => (float[2] a) { a = Neg(x) },
                else_branch = e () => (float[2] b) { b = Abs(x) }> }"""),
            "no CUDA form",
        ),
    ],
    ids=["kernel", "control input", "control flow"],
)
def test_what_has_no_cuda_form_is_declined_with_the_reason(model, reason):
    with pytest.raises(Fail, match=reason):
        cuda_session(model)


@pytest.mark.skipif(ORT_RELEASE < 25, reason="nodes in a body need ORT 1.25")
def test_the_bodies_of_declined_control_flow_run_on_the_gpu():
    model = parse("""g (float[2] x, int64 trips) => (float[2] y) { y = Loop(trips, , x) <
        body = b (int64 i, bool go, float[2] old) => (bool more, float[2] new) {
            more = Identity(go)  new = Add(old, x) }> }""")
    session = nxrt.session(model, session_options(1), device="cuda")
    assert any("Add" in nodes for nodes in assignment(session)[cuda.EP_NAME])
    feeds = {"x": random(2), "trips": np.array(3)}
    assert_close(session.run(None, feeds), on_ort(model, feeds))


def test_device_values_are_bound_without_a_copy(monkeypatch):
    session, x = cuda_session(SUM), random(5)
    source, result = on_gpu(x), on_gpu(np.zeros_like(x))
    assert source.data_ptr() in cuda.devices()[0].memory.in_use
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", result)
    with monkeypatch.context() as patch:
        patch.setattr(cuda.devices()[0], "copy", None)
        session.run_with_iobinding(binding)
    assert_close([result.numpy()], on_ort(SUM, {"x": x}))


def test_batched_copies_in_every_direction():
    arrays = [random(4), random(2, 3, dtype=np.int8), random(0)]
    first, second = ([on_gpu(np.zeros_like(x)) for x in arrays] for _ in range(2))
    results = [np.zeros_like(x) for x in arrays]
    host, back = ([ort.OrtValue.ortvalue_from_numpy(x) for x in xs] for xs in (arrays, results))
    stream = ep_devices()[0].create_sync_stream()
    ort.copy_tensors(host, first, stream)
    ort.copy_tensors(first, second)
    ort.copy_tensors(second, back, stream)
    assert_close(results, arrays, tolerance=0)


def test_a_copy_between_unequal_sizes_is_refused():
    with pytest.raises(Exception, match="cannot copy a tensor of 16 bytes to one of 8"):
        ort.copy_tensors([on_gpu(random(4))], [on_gpu(random(2))])


def test_freed_memory_is_used_again():
    address = on_gpu(random(1000)).data_ptr()
    assert on_gpu(random(1001)).data_ptr() == address


def test_running_out_of_memory_is_an_error_and_the_session_lives():
    model = parse("g (float[1] x, int64[1] shape) => (float[?] y) { y = Expand(x, shape) }")
    session, x = cuda_session(model), random(1)
    with pytest.raises(Exception, match=r"allocate|too large"):
        session.run(None, {"x": x, "shape": np.array([2**38])})
    assert session.run(None, {"x": x, "shape": np.array([2])})[0].tolist() == [x[0]] * 2


def test_concurrent_runs():
    session = cuda_session(SUM)
    feed_sets = [{"x": random(size)} for size in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), feed_sets))
    for feeds, result in zip(feed_sets, results, strict=True):
        assert_close(result, on_ort(SUM, feeds))


def test_a_session_outlives_unregistration():
    session, feeds = cuda_session(SUM), {"x": random(5)}
    nxrt.unregister()
    assert_close(session.run(None, feeds), on_ort(SUM, feeds))


def test_no_memory_is_left_after_25_cycles():
    feeds = {"x": random(3, 3)}
    for _ in range(25):
        mixed_session().run(None, feeds)
        check(SUM, {"x": random(2)})
        nxrt.unregister()
    gc.collect()
    assert [device.memory.in_use for device in cuda.devices()] == [{}] * len(cuda.devices())
