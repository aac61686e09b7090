"""These tests run on the GPU that NXRT_TEST_GPU names: simulator, mock or hardware."""

import gc
import os

import pytest

KIND = os.environ["NXRT_TEST_GPU"]
os.environ["NUMBA_ENABLE_CUDASIM"] = str(int(KIND == "simulator"))
collect_ignore = {
    "simulator": [
        "test_driver.py",
        "test_order.py",
        "test_runtime.py",
        "test_compiled.py",
        "test_operations.py",
        "test_models.py",
    ],
    "mock": [],
    "hardware": ["test_driver.py", "test_order.py", "test_runtime.py", "test_compiled.py"],
}[KIND]

_driver = None
if KIND == "mock":
    from tests.cuda.mock.driver import Gpu, MockDriver

    _driver = MockDriver([Gpu((9, 0)), Gpu((8, 0))]).install()


@pytest.fixture(autouse=True)
def driver():
    """The mock, if it is in use. No test may misuse it, or leave a context on its thread."""
    yield _driver
    if _driver:
        _driver.failing.clear()
        for gpu in _driver.gpus:
            gpu.fault = ""
        gc.collect(1)
        mistakes, _driver.mistakes = _driver.mistakes, []
        assert mistakes == _driver.contexts == []
