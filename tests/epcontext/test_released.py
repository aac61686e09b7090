"""What an earlier release compiled opens for ever."""

from unittest import mock

import pytest

import nxrt
from nxrt import custom_ops
from tests import support
from tests.epcontext import released
from tests.epcontext.format_1 import ramp
from tests.epcontext.models import load


@pytest.mark.parametrize("name", released.FEEDS)
def test_it_gives_its_sources_results(name):
    (source, feeds), path = released.FEEDS[name], released.FOLDER / f"{name}.onnx"
    assert nxrt.compatibility(path).verdict == "prefer_recompilation"
    support.assert_close(load(path).run(None, feeds), support.on_ort(source, feeds))


def test_it_runs_the_users_op_of_this_process():
    path, x = released.FOLDER / "user_op.onnx", ramp(9)
    assert nxrt.compatibility(path).verdict == "unsupported"
    with mock.patch.dict(custom_ops._defined):
        nxrt.elementwise("my", "SoftClip")(released.soft_clip)
        support.assert_close(load(path).run(None, {"x": x}), [-released.soft_clip(x, limit=2)])


def test_compiling_it_again_gives_it_a_fast_start(tmp_path):
    source, feeds = released.FEEDS["products"]
    path, *_ = nxrt.compile(released.FOLDER / "products.onnx", tmp_path / "new.onnx")
    assert nxrt.compatibility(path).verdict == "optimal"
    support.assert_close(load(path).run(None, feeds), support.on_ort(source, feeds))
