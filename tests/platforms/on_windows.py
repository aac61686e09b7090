"""What `test_emulated` runs in a Python for Windows."""

import os
import shutil
from pathlib import Path
from unittest import mock

import onnx
import onnxruntime as ort

import nxrt
from nxrt.abi import context, stub
from nxrt.errors import NxrtError
from nxrt.tools import cli
from tests.abi import fake


def refusal(action, kind=NxrtError):
    try:
        action()
    except kind as error:
        return str(error)
    raise AssertionError(f"{action} was not refused")


def every_entry_is_refused(model):
    for action in (
        nxrt.register,
        lambda: nxrt.session(model),
        lambda: nxrt.compile(model, model.with_name("compiled.onnx")),
        lambda: nxrt.explain(model),
        lambda: nxrt.check(model),
        lambda: nxrt.profile(model),
        lambda: nxrt.bench(model),
    ):
        assert "nxrt runs on 64-bit Linux" in refusal(action)
    assert cli.main(["explain", str(model)]) != 0


def an_empty_slot_is_an_error(folder):
    copy = shutil.copy(stub.load_stub().path, folder / "copy.dll")
    message = refusal(lambda: ort.register_execution_provider_library("x", str(copy)), Exception)
    assert "call nxrt.get_library_path() in the process" in message


def ort_runs_a_provider_through_the_stub(model):
    paths = []

    class Provider(fake.FakeProvider):
        before_run = mock.Mock()

    def noting_the_path(graph, real=context.model_path):
        paths.append(real(graph))
        return paths[-1]

    fake.install(Provider)
    with (
        mock.patch("nxrt.ep.sessions.require_linux"),
        mock.patch.object(context, "model_path", noting_the_path),
    ):
        nxrt.register()
        assert fake.negates(ort.InferenceSession(model, providers=[nxrt.get_ep_name()]))
        assert model.parent.samefile(Path(nxrt.get_library_path()).parent)
    Provider.before_run.assert_called_once()
    assert set(paths) == {str(model)}, paths


if __name__ == "__main__":
    folder = Path(os.environ["NXRT_CACHE_DIR"]).resolve()
    folder.mkdir(exist_ok=True)
    model = folder / "模型.onnx"
    onnx.save(fake.NEGATE, model)
    an_empty_slot_is_an_error(folder)
    every_entry_is_refused(model)
    ort_runs_a_provider_through_the_stub(model)
    print("passed")
