"""nxrt under Wine, with Windows' own CPython, ORT and Numba. See docs/platforms.md."""

import pickle
import platform
import shutil

import pytest

from benchmarks import workloads
from tests.platforms import guests, windows
from tests.platforms.marks import only_on_linux
from tests.support import on_ort

pytestmark = [
    pytest.mark.slow,
    only_on_linux("Wine is set up on Linux"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine emulates no CPU"),
]


def test_minilm_and_resnet_compile_and_run_whole(tmp_path):
    (folder := tmp_path / "modèles 模型").mkdir()
    for name in (names := ["minilm-1x128", "resnet50"]):
        workload = workloads.get(name)
        path, feeds = shutil.copy(workload.model(), folder / f"{name}.onnx"), workload.feeds()
        path.with_suffix(".pickle").write_bytes(pickle.dumps((feeds, [*on_ort(path, feeds)])))
    command, environment = windows.python_command("-m", "tests.platforms.on_windows", f"Z:{folder}")
    output = guests.assert_succeeds(command, environment | {"NXRT_CACHE_DIR": f"Z:{folder}/缓存"})
    assert output.split()[-2:] == names


def test_the_tests_that_lean_most_on_the_system_pass():
    files = "runtime/test_memory", "runtime/test_small_stacks", "options/test_initializers"
    tests = [f"tests/{name}.py" for name in (*files, "options/test_run_options", "test_api")]
    guests.assert_succeeds(*windows.python_command("-m", "pytest", "-m", "not slow", *tests))
