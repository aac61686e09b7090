"""`nxrt exec --capture` saves what the other commands take, privately, and overwrites nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nxrt
from nxrt.activation import outcomes, switch
from nxrt.activation.settings import Settings
from nxrt.tools.cli import main
from nxrt.tools.cli.files import read_inputs
from nxrt.tools.feeds import complete
from tests.activation.support import FEEDS, MODEL, exec_command, new_session_runners, run
from tests.platforms.files import is_private, let_everyone, symlink
from tests.support import parse

APP = """
import os, sys, numpy as np, onnxruntime as ort
os.chdir(sys.argv[1])
os.umask(0)
session = ort.InferenceSession("my model.onnx")
os.remove("my model.onnx")
try:
    session.run(None, {"file": np.int8([1])})
except Exception:
    session.run(None, {"file": np.float32([[1, 2, 3]])})
session.run(None, {"file": np.float32([[7, 7, 7]])})
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """This process captures, as if under `nxrt exec`."""
    monkeypatch.setattr(switch, "_base", Settings(capture=str(tmp_path)))
    with nxrt.enable():
        yield tmp_path
    outcomes._warnings.clear()


def test_the_model_and_its_first_good_inputs_serve_the_other_commands(tmp_path, capsys):
    model = parse("g (float[N, 3] file) => (float[N, 3] y) { y = Mul(file, w) }", w=np.ones(3, "f"))
    (tmp_path / "weights").mkdir()
    place = {"save_as_external_data": True, "location": "weights/w.bin", "size_threshold": 0}
    onnx.save(model, tmp_path / "my model.onnx", **place)
    run(exec_command("--capture", tmp_path / "saved", sys.executable, "-c", APP, tmp_path))
    (tmp_path / "weights/w.bin").unlink()

    [saved] = (tmp_path / "saved").iterdir()
    names = {x.relative_to(saved).as_posix() for x in saved.rglob("*")}
    assert names == {"model.onnx", "inputs.npz", "weights", "weights/w.bin"}
    assert saved.name.startswith("my-model-")
    assert all(map(is_private, (saved.parent, saved, *saved.rglob("*"))))
    assert np.load(saved / "inputs.npz")["file"].tolist() == [[1, 2, 3]]
    assert main(["check", str(saved / "model.onnx"), "-i", str(saved / "inputs.npz")]) == 0
    assert "generated" not in capsys.readouterr().out
    assert main(["compile", str(saved / "model.onnx"), str(tmp_path / "compiled.onnx")]) == 0


def test_many_sessions_save_a_model_once(folder, caplog):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: new_session_runners(), range(4)))
    [saved] = folder.iterdir()
    assert sorted(x.name for x in saved.iterdir()) == ["inputs.npz", "model.onnx"]
    assert (saved / "model.onnx").read_bytes() == MODEL
    assert caplog.messages == []


def test_a_link_is_not_written_through(folder, caplog):
    session = ort.InferenceSession(MODEL)
    [saved] = folder.iterdir()
    (precious := folder / "precious").write_text("mine")
    symlink(saved / "inputs.npz", precious)
    session.run(None, FEEDS)
    assert (precious.read_text(), (saved / "inputs.npz").is_symlink()) == ("mine", True)
    assert caplog.messages == []


def test_a_folder_that_others_can_read_gets_no_inputs(folder, caplog):
    ort.InferenceSession(MODEL)
    [saved] = folder.iterdir()
    let_everyone("read", saved)
    assert new_session_runners() == {nxrt.get_ep_name()}
    assert [x.name for x in saved.iterdir()] == ["model.onnx"]
    assert ["not a private folder" in message for message in caplog.messages] == [True]


def bound(bind):
    def call(session, x):
        binding = session.io_binding()
        bind(binding, x)
        binding.bind_output("y", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        session.run_with_iobinding(binding)

    return call


@pytest.mark.parametrize(
    "call",
    [
        lambda session, x: session.run(None, {"x": x.tolist()}),
        lambda session, x: session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)}),
        lambda s, x: s.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)}),
        bound(lambda to, x: to.bind_cpu_input("x", x)),
        bound(lambda to, x: to.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))),
        bound(lambda to, x: to.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)),
        bound(lambda to, x: to.bind_input("x", "cpu", 0, 1, x.shape, x.ctypes.data)),
    ],
)
def test_each_way_to_pass_a_tensor(call, folder):
    call(ort.InferenceSession(MODEL), FEEDS["x"].copy())
    [path] = folder.glob("*/inputs.npz")
    np.testing.assert_array_equal(np.load(path)["x"], FEEDS["x"], strict=True)


@pytest.mark.parametrize(
    ("text", "value", "name"),
    [
        ("(string[N] x) => (string[N] y) { y = Identity(x) }", np.array(["é"], "O"), "inputs.npz"),
        (
            "(seq(float[2]) x) => (float[N] y) { y = ConcatFromSequence<axis = 0>(x) }",
            [FEEDS["x"], -FEEDS["x"]],
            "inputs",
        ),
        (
            "(map(string, float) x) => (float[1, 2] y) "
            '{ y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }',
            {"b": 2.5},
            "inputs",
        ),
    ],
)
def test_strings_sequences_and_maps(text, value, name, folder):
    session = ort.InferenceSession(parse(f"g {text}").SerializeToString())
    [expected] = session.run(None, {"x": value})
    [path] = folder.glob(f"*/{name}")
    inputs = complete(session, read_inputs([str(path)]))
    assert (inputs.generated, inputs.run(session)[0].tolist()) == ([], expected.tolist())
