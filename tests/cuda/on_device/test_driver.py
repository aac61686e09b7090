"""What reaches the driver, seen from a mock of it."""

import gc

import numpy as np
import onnxruntime as ort
import pytest
from cuda import pathfinder
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.abi import api
from nxrt.abi.getters import result_of
from nxrt.abi.gpu import devices
from nxrt.abi.gpu.backend import NVIDIA
from nxrt.errors import NxrtError
from nxrt.runtime import cuda
from nxrt.runtime.cuda import driver as binding
from nxrt.runtime.cuda.hardware import find_hardware
from nxrt.tools.cli import doctor, main
from tests.cuda.mock.driver import Gpu, MockDriver
from tests.cuda.on_device.support import check, cuda_session, on_gpu
from tests.cuda.on_device.test_surfaces import SUM, ep_devices
from tests.support import ORT_RELEASE, parse, random


@pytest.mark.parametrize(
    ("mock", "message"),
    [
        (MockDriver([]), "sees no GPU"),
        (
            MockDriver([Gpu()], version=11080),
            "supports CUDA 11.8, which is too old for cuda-bindings 1[23]",
        ),
        (MockDriver([Gpu((6, 1))]), "Mock GPU 0 is too old"),
    ],
)
def test_what_is_missing_is_named(mock, message, monkeypatch):
    monkeypatch.setattr(binding, "open_library", lambda: mock)
    with pytest.raises(NxrtError, match=message):
        find_hardware()


def test_listing_devices_creates_no_context_and_passes_over_old_gpus(monkeypatch):
    mock = MockDriver([Gpu((6, 1)), Gpu()])
    monkeypatch.setattr(binding, "open_library", lambda: mock)
    assert [(x.ordinal, x.name) for x in find_hardware()] == [(1, "Mock GPU 1")]
    assert not any(gpu.is_retained for gpu in mock.gpus)


def test_a_gpu_that_ort_discovered_is_not_listed_again():
    nxrt.register()
    first, second = cuda.devices()
    with devices._pairs({"pci_bus_id": "00000000:f1:00.0"}) as metadata:
        found = result_of(api.ort.CreateHardwareDevice, 1, NVIDIA, 0x2330, b"NVIDIA", metadata)
    assert [devices._is_hardware_of(found, gpu) for gpu in (first, second)] == [False, True]
    api.ort.ReleaseHardwareDevice(found)


def test_the_second_gpu_gets_its_own_memory_and_code(driver):
    before = driver.calls["cuLaunchKernel"]
    check(SUM, {"x": random(5)}, device_id=1)
    assert ".target sm_80" in driver.modules[-1]
    assert driver.calls["cuLaunchKernel"] == before + 1


def on_orts_device_api(path):
    options = ort.SessionOptions()
    options.add_provider_for_devices(ep_devices()[1:], {})
    ort.InferenceSession(path, options, enable_fallback=0).run(None, {"x": random(5)})


SECOND = {"device": "cuda", "device_id": 1}
ROUTES = {
    "session": lambda path: nxrt.session(path, **SECOND).run(None, {"x": random(5)}),
    "device API": on_orts_device_api,
    "check": lambda path: nxrt.check(path, **SECOND),
    "command": lambda path: main(["run", path, "--option=device=cuda", "--option=device_id=1"]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_choosing_a_gpu_gives_no_warning(route, driver, tmp_path, capfd, monkeypatch):
    (path := tmp_path / "sum.onnx").write_bytes(SUM.SerializeToString())
    launched_on, launch = [], driver.cuLaunchKernel
    monkeypatch.setattr(
        driver, "cuLaunchKernel", lambda *x: (launched_on.append(driver.contexts[-1]), launch(*x))
    )
    ROUTES[route](str(path))
    assert set(launched_on) == {driver.gpus[1]}
    assert capfd.readouterr().err == ""


def test_no_copy_between_two_gpus_is_promised():
    with pytest.raises(Exception, match=r"(?i)data transfer"):
        ort.copy_tensors([on_gpu(random(4), 0)], [on_gpu(random(4), 1)])


def test_copies_use_the_stream_that_ort_passes(driver):
    source, result = ort.OrtValue.ortvalue_from_numpy(random(4)), on_gpu(random(4, seed=1))
    stream = ep_devices()[0].create_sync_stream()
    driver.copies.clear()
    ort.copy_tensors([source, source], [result, result], stream)
    ort.copy_tensors([source], [result])
    assert driver.copies == [("upload", 16, stream.get_handle())] * 2 + [("upload", 16, 0)]


def test_weights_upload_once_and_intermediates_stay(driver):
    model = parse(
        """g (float[n] x) => (float[?] y) {
        a = Add(x, w)  b = Concat<axis = 0>(a, x)  y = Add(b, w) }""",
        w=random(1),
    )
    driver.copies.clear()
    session = cuda_session(model)
    assert [copy[:2] for copy in driver.copies] == [("upload", 4)]
    for size in (5, 7, 5):
        driver.copies.clear()
        allocations = driver.calls["cuMemAlloc"]
        session.run(None, {"x": random(size)})
        assert [copy[:2] for copy in driver.copies] == [
            ("upload", 4 * size),
            ("download", 8 * size),
        ]
    assert driver.calls["cuMemAlloc"] == allocations


@pytest.mark.parametrize(
    ("function", "error"),
    [("cuLaunchKernel", "LAUNCH_OUT_OF_RESOURCES"), ("cuMemcpyHtoDAsync", "ECC_UNCORRECTABLE")],
)
def test_a_driver_error_becomes_an_ort_error(driver, function, error):
    session = cuda_session(SUM)
    driver.failing[function] = error
    with pytest.raises(Exception, match=f"{function}.* failed with CUDA_ERROR_{error}"):
        session.run(None, {"x": random(5)})
    driver.failing.clear()
    assert session.run(None, {"x": random(5)})[0].shape == (5,)


@pytest.mark.skipif(ORT_RELEASE < 25, reason="ORT 1.24 binds no address on a plugin's device")
def test_a_fault_in_a_kernel_becomes_an_ort_error():
    session, count = cuda_session(SUM), 1 << 16
    blocks = [on_gpu(random(count)) for _ in range(2)]
    # The input runs off the higher block. If it overlapped the output, it would be copied first,
    # and that copy would fail in place of the kernel.
    lower, higher = sorted(block.data_ptr() for block in blocks)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [count], higher + 4 * (count - 4))
    binding.bind_output("y", "cuda", 0, np.float32, [count], lower)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        session.run_with_iobinding(binding)


def test_debug_writes_each_kernels_source_and_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path))
    cuda_session(SUM)
    [source], [ptx] = tmp_path.glob("*/kernels/*.py"), tmp_path.glob("*/kernels/*.ptx")
    assert source.read_text().startswith("def ") and ".entry nxrt_" in ptx.read_text()
    assert list(tmp_path.glob("*/*-choose_kernels.txt"))


@pytest.mark.parametrize("library", ["nvvm", "nvrtc", "nvJitLink", "device"])
def test_a_missing_part_of_the_compiler_is_named(library, monkeypatch):
    def load(name, real=pathfinder.load_nvidia_dynamic_lib):
        if name == library:
            raise pathfinder.DynamicLibNotFoundError(name)
        return real(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    monkeypatch.setattr("numba.cuda.cudadrv.libs.get_libdevice", lambda: None)
    with pytest.raises(Fail, match=f"compiler lacks lib{library}: run `pip install 'numba-cuda"):
        cuda_session(parse("g (int16[n] x) => (int16[n] y) { y = Sign(x) }"))


@pytest.mark.slow
def test_the_doctor_runs_a_kernel_on_the_gpu(driver):
    def finding():
        return doctor.examine()[-1]

    assert (finding().status, finding().detail[:13]) == ("ok", "on Mock GPU 0")
    driver.failing["cuLaunchKernel"] = "LAUNCH_FAILED"
    assert finding().status == "broken"


def test_weights_that_do_not_fit_fail_session_creation(driver, monkeypatch):
    monkeypatch.setattr(driver.gpus[0], "capacity", 0)
    with pytest.raises(Fail, match="cannot allocate 4 bytes of GPU memory for weights"):
        cuda_session(SUM)


def test_a_full_gpu_gets_back_the_idle_blocks(driver, monkeypatch):
    memory, gpu = cuda.devices()[0].memory, driver.gpus[0]
    memory.free(memory.allocate(1 << 20))
    monkeypatch.setattr(gpu, "capacity", sum(block.size for block in gpu.blocks.values()))
    address = memory.allocate(1 << 19)
    assert address
    memory.free(address)


def test_the_driver_gets_everything_back(driver):
    gc.collect()
    nxrt.unregister()
    before = {handle for handle, item in driver.objects.items()}, set(driver.gpus[0].blocks)
    check(SUM, {"x": random(5)})
    nxrt.unregister()
    gc.collect()
    kinds = {item.kind for handle, item in driver.objects.items() if handle not in before[0]}
    assert kinds <= {"context", "stream", "module", "function"}
    assert set(driver.gpus[0].blocks) <= before[1]
