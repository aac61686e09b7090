"""Work that is still in flight. The mock runs it as late as it may, so a missing wait shows."""

import numpy as np
import onnxruntime as ort
import pytest

from nxrt.abi.gpu import devices
from nxrt.runtime import cuda
from tests.cuda.on_device.support import cuda_session, on_gpu
from tests.cuda.on_device.test_surfaces import SUM, ep_devices
from tests.support import assert_close, on_ort, random

OLD, NEW = random(5), random(5, seed=1)


def bound(device_id=0):
    """A session of `SUM`, a binding, and its input and output on the GPU. The input is `OLD`."""
    session = cuda_session(SUM, device_id=device_id)
    binding, x, y = session.io_binding(), on_gpu(OLD, device_id), on_gpu(OLD, device_id)
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    return session, binding, x, y


def assert_holds_sum(gpu, value, x):
    """Looks at device memory without the wait that a download would bring."""
    content = gpu.bytes_at(value.data_ptr(), x.nbytes).view(x.dtype)
    assert_close([content], on_ort(SUM, {"x": x}))


def without_waiting():
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


@pytest.mark.parametrize(("on_default_stream", "seen"), [(True, NEW), (False, OLD)])
def test_a_download_waits_only_for_another_librarys_default_stream(driver, on_default_stream, seen):
    gpu, value = driver.gpus[0], on_gpu(OLD)
    gpu.write_later(value.data_ptr(), NEW, on_default_stream=on_default_stream)
    np.testing.assert_array_equal(value.numpy(), seen)
    gpu.streams.finish()


def test_a_run_follows_the_default_stream_and_ends_with_its_outputs_written(driver):
    session, binding, x, y = bound()
    driver.gpus[0].write_later(x.data_ptr(), NEW, on_default_stream=True)
    session.run_with_iobinding(binding)
    assert_holds_sum(driver.gpus[0], y, NEW)


@pytest.mark.parametrize("device_id", [0, 1])
def test_synchronize_inputs_waits_for_another_librarys_stream(driver, device_id):
    session, binding, x, y = bound(device_id)
    driver.gpus[device_id].write_later(x.data_ptr(), NEW, on_default_stream=False)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_holds_sum(driver.gpus[device_id], y, NEW)


def test_synchronize_outputs_waits_for_a_run_that_did_not(driver):
    session, binding, _, y = bound()
    session.run_with_iobinding(binding, without_waiting())
    binding.synchronize_outputs()
    assert_holds_sum(driver.gpus[0], y, OLD)


def test_where_ort_has_no_sync_each_run_waits_for_the_device(driver, monkeypatch):
    monkeypatch.setattr(devices, "is_available", lambda name: False)
    session, binding, x, y = bound()
    driver.gpus[0].write_later(x.data_ptr(), NEW, on_default_stream=False)
    session.run_with_iobinding(binding, without_waiting())
    assert_holds_sum(driver.gpus[0], y, NEW)


def test_an_input_may_be_freed_and_its_memory_used_again_while_a_run_is_in_flight():
    session, binding, x, y = bound()
    session.run_with_iobinding(binding, without_waiting())
    address = x.data_ptr()
    del binding, x
    others = [on_gpu(NEW) for _ in range(4)]
    assert address in [value.data_ptr() for value in others]
    assert_close([y.numpy()], on_ort(SUM, {"x": OLD}))


def test_a_block_goes_back_to_the_driver_only_after_the_work_that_uses_it():
    result, gpu = on_gpu(OLD), cuda.devices()[0]
    block = gpu.memory.reserve(NEW.nbytes)
    gpu.copy("upload", block, NEW.ctypes.data, NEW.nbytes, gpu.stream)
    gpu.copy("within", result.data_ptr(), block, NEW.nbytes, gpu.stream)
    gpu.memory.free(block)
    np.testing.assert_array_equal(result.numpy(), NEW)


def test_all_of_orts_streams_on_a_gpu_are_one():
    streams = [device.create_sync_stream() for device in ep_devices() * 2]
    assert [x.get_handle() for x in streams] == [gpu.stream for gpu in cuda.devices()] * 2


def test_a_fault_that_shows_only_at_the_last_wait_fails_the_run(driver):
    session, binding, *_ = bound()
    driver.failing["cuStreamSynchronize"] = "LAUNCH_FAILED"
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED"):
        session.run_with_iobinding(binding)
    driver.gpus[0].streams.finish()
