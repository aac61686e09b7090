import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nxrt
from nxrt.system import IS_LINUX, IS_WINDOWS
from nxrt.tools.cli import doctor, main
from tests.abi.process import without_noise
from tests.epcontext import released
from tests.platforms.marks import not_on_windows, only_on_linux
from tests.support import assert_close, parse, random
from tests.tools import models

X, A, B = random(3, 8), random(2, 3), random(2, 3, seed=1)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
special_file = not_on_windows("Windows has no named pipes in folders, and links need a privilege")
odd_name = only_on_linux("only there may a file's name be other than Unicode")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.layer(), "layer.onnx")
    onnx.save(models.mixed(), "mixed.onnx")
    subtract = "g (float[N, 3] a, float[N, 3] b) => (float[N, 3] file) { file = Sub(a, b) }"
    onnx.save(parse(subtract), "sub.onnx")
    np.save("x.npy", X)


@pytest.fixture
def cli(capfd):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as end:
            status = end.code
        out, error = (x.replace("\r\n", "\n") for x in capfd.readouterr())
        return status, out, without_noise(error)

    return run


@pytest.fixture
def as_json(cli):
    def run(line, expected_status=0):
        status, out, error = cli(f"{line} --json")
        assert (status, error) == (expected_status, "")
        return json.loads(out)

    return run


def save_tensor(path, value, name=""):
    Path(path).write_bytes(numpy_helper.from_array(value, name).SerializeToString())


@pytest.mark.parametrize(
    "inputs",
    [
        "-i both.npz",
        "-i b.npy -i a.npy",
        "-i b=second.npy -i a=a.npy",
        "-i named.pb -i a.npy",
        "-i set",
        "-i a=swapped.npy -i b=columns.npy",
    ],
)
def test_run_reads_each_kind_of_input(as_json, inputs):
    np.savez_compressed("both.npz", b=B, a=A)
    arrays = {"a": A, "b": B, "second": B, "swapped": A.astype(">f4")}
    for name, value in {**arrays, "columns": np.asfortranarray(B)}.items():
        np.save(name, value)
    save_tensor("named.pb", B, "b")
    Path("set").mkdir()
    save_tensor("set/input_0.pb", A)
    save_tensor("set/input_1.pb", B)
    data = as_json(f"run sub.onnx --strict {inputs} --output out.npz")
    assert (data["claimed"], data["nodes"]) == (1, 1)
    assert_close([np.load("out.npz")["file"]], [A - B])


def test_run_says_which_inputs_it_generated(as_json):
    assert as_json("run sub.onnx --dim N=5")["inputs"] == "a [5, 3], b [5, 3], generated"
    np.save("a.npy", A)
    assert as_json("run sub.onnx -i a.npy")["inputs"] == "a [2, 3], b [2, 3] (generated)"


@pytest.fixture
def bad_files():
    Path("notes.onnx").write_text("not a model\n")
    Path("empty.onnx").touch()
    Path("pointer.onnx").write_text(LFS)
    Path("cut.onnx").write_bytes(Path("layer.onnx").read_bytes()[:300])
    Path("garbled.onnx").write_bytes(Path("layer.onnx").read_bytes().replace(b"Relu", b"Re\xffu"))
    for name in ("lost", "unpulled", "short"):
        place = {"location": f"{name}.data", "size_threshold": 0}
        onnx.save(models.layer(), f"{name}.onnx", save_as_external_data=True, **place)
    Path("lost.data").unlink()
    Path("unpulled.data").write_text(LFS)
    Path("short.data").write_bytes(bytes(10))
    np.save("double.npy", X.astype(np.float64))
    np.save("wide.npy", random(3, 9))
    np.save("objects.npy", np.array([{}]))
    np.savez("misnamed.npz", z=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("cut.npz").write_bytes(Path("misnamed.npz").read_bytes()[:-30])
    Path("junk.pb").write_text("junk")
    if not IS_WINDOWS:
        os.mkfifo("pipe")
        os.symlink("circle", "circle")
    if IS_LINUX:
        shutil.copy("layer.onnx", "caf\udce9.onnx")
    shutil.copy(released.FOLDER / "attention.onnx", "alone.onnx")
    for name, place in ("late", {"offset": "64"}), ("odd", {"offset": "x"}):
        model = models.layer()
        weights = model.graph.initializer[0]
        Path("w.data").write_bytes(weights.raw_data)
        weights.ClearField("raw_data")
        weights.data_location = weights.EXTERNAL
        for key, value in {"location": "w.data", **place}.items():
            weights.external_data.add(key=key, value=value)
        Path(f"{name}.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"{x} gone.onnx", "the model 'gone.onnx': No such")
            for x in ("explain", "run", "bench")
        ),
        *(
            (f"{x} notes.onnx", "is not an ONNX model")
            for x in ("explain", "run", "check", "bench")
        ),
        *((f"{x} lost.onnx", "file 'lost.data': No such") for x in ("explain", "run", "check")),
        ("profile pointer.onnx --threads 1", "is a Git LFS pointer"),
        ("compile notes.onnx out.onnx", "is not an ONNX model"),
        ("compile lost.onnx out.onnx", "file 'lost.data': No such"),
        ("run .", "Is a directory"),
        ("run garbled.onnx", "invalid model"),
        ("run empty.onnx", "is empty"),
        ("run cut.onnx", "cut short"),
        ("run unpulled.onnx", "'unpulled.data' is a Git LFS pointer"),
        ("run short.onnx", "'short.data' is cut short"),
        ("run layer.onnx -i gone.npy", "the input file 'gone.npy': No such"),
        ("run layer.onnx -i misnamed.npz", "no input 'z'; its inputs are 'x'"),
        ("run layer.onnx -i double.npy", "'x' must be float32, not float64"),
        ("check layer.onnx -i wide.npy", "'x' must have shape [N, 8], not [3, 9]"),
        ("run layer.onnx -i objects.npy", "cannot read the input file"),
        ("run layer.onnx -i cut.npy", "cannot read the input file"),
        ("run layer.onnx -i cut.npz", "cannot read the input file"),
        ("run layer.onnx -i junk.pb", "whole ONNX tensor"),
        ("run layer.onnx -i notes.onnx", "not in .npy, .npz or ONNX's .pb format"),
        ("run layer.onnx -i x.npy -i x=x.npy", "given twice"),
        ("run layer.onnx -i x.npy --dim N=2", "has N = 3, not 2"),
        ("run sub.onnx -i x.npy", "write NAME=x.npy"),
        ("run layer.onnx --dim M=2", "no dimension 'M'; its free ones are 'N'"),
        ("run layer.onnx --dim N=-2", "whole number"),
        ("run layer.onnx --dim N=1,2", "only `nxrt bench` sweeps"),
        ("run layer.onnx --dim N=99999999999999999", "does not fit in memory"),
        ("run layer.onnx -o threads=2", "unknown provider option 'threads'"),
        ("explain layer.onnx --save report.pdf", "must end in .html"),
        ("explain layer.onnx --save gone/report.html", "a folder that exists"),
        ("bench lost.onnx", "file 'lost.data': No such"),
        ("run late.onnx", "out of bounds"),
        ("run odd.onnx", "describes its external data wrongly"),
        pytest.param("run pipe", "not a regular file", marks=special_file),
        pytest.param("run circle", "levels of symbolic links", marks=special_file),
        pytest.param("run caf\udce9.onnx", "only paths in UTF-8", marks=odd_name),
        pytest.param("compile layer.onnx caf\udce9.onnx", "only paths in UTF-8", marks=odd_name),
        pytest.param("compile layer.onnx pipe", "not a regular file", marks=special_file),
        ("compile layer.onnx out.onnx --cpu pentium", "unknown CPU level"),
        (f"compile layer.onnx {'a' * 300}", "no file can be named" if IS_WINDOWS else "too long"),
        *((f"{x} alone.onnx", "attention_nxrt.bin (No such") for x in ("run", "explain")),
        ("check alone.onnx", "check its source"),
        ("run layer.onnx --threads 99999999999", "at most 4096"),
        ("bench Add --shape 2,2 --attribute a={}", "cannot make a model of Add"),
        ("bench Add --shape 99999999999x99999999999", "cannot make a model of Add"),
        ("bench Add --shape 2 --dtype (,", "not one of NumPy's"),
        ("ops Nope", "knows no op"),
    ],
)
def test_unusable_input_gets_one_line(cli, bad_files, line, message):
    status, out, error = cli(line)
    assert (status, out) == (2, "")
    if IS_WINDOWS:
        error = error.replace(ctypes.FormatError(2).strip(" ."), "No such file")
    assert error.startswith("nxrt") and error.count("\n") == 1 and message in error


@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx m.onnx",
        "compile m.onnx weights.txt",
        "compile m.onnx out.onnx --save weights.txt",
        "compile m.onnx out.json --save ./out.json",
        "run m.onnx --output m.onnx",
        "run m.onnx --output ./set/../weights.txt",
        "run m.onnx --output hard.json",
        "run m.onnx -i x.npy --output x.npy",
        "run m.onnx -i x=x.npy --output x.npy",
        "run m.onnx -i set --output set/input_0.pb",
        "run attention.onnx --output attention_nxrt.bin",
        "profile m.onnx --trace soft.json",
        "profile m.onnx --trace out.json --save out.json",
        *(f"{x} m.onnx --save soft.json" for x in ("explain", "check", "bench")),
    ],
)
def test_no_command_writes_over_an_input_or_another_output(cli, line):
    place = {"location": "weights.txt", "size_threshold": 0}
    onnx.save(models.layer(), "m.onnx", save_as_external_data=True, **place)
    (os.link if IS_WINDOWS else os.symlink)("m.onnx", "soft.json")
    os.link("x.npy" if "x.npy" in line else "m.onnx", "hard.json")
    Path("set").mkdir()
    save_tensor("set/input_0.pb", X)
    for path in released.FOLDER.glob("attention*"):
        shutil.copy(path, ".")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, out, error = cli(line)
    assert (status, out, error.count("\n")) == (2, "", 1) and "choose another name" in error
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_no_report_is_saved_over_its_model(monkeypatch, tmp_path):
    place = {"location": "weights.txt", "size_threshold": 0}
    onnx.save(models.layer(), "m.onnx", save_as_external_data=True, **place)
    explained, profiled = nxrt.explain("m.onnx"), nxrt.profile("m.onnx", threads=1, runs=1)
    reports = explained, explained.partitions[0], profiled, nxrt.check("m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    before = (weights := tmp_path / "weights.txt").read_bytes()
    for save in (*(report.save for report in reports), profiled.save_trace):
        with pytest.raises(ValueError, match="would destroy the input"):
            save(weights)
    assert weights.read_bytes() == before


def test_outputs_can_be_thrown_away(as_json):
    assert as_json(f"run sub.onnx --output {os.devnull}")["outputs"]


@pytest.mark.parametrize("first", [0, 1])
def test_a_keras_models_test_data_may_count_from_0_or_1(as_json, first):
    text = "g (float[2, 3] input_1, float[2, 3] input_2) => (y) { y = Sub(input_1, input_2) }"
    onnx.save(parse(text), "keras.onnx")
    Path("set").mkdir()
    for number, value in enumerate((A, B), first):
        save_tensor(f"set/input_{number}.pb", value)
    as_json("run keras.onnx -i set --output out.npz")
    assert_close([np.load("out.npz")["y"]], [A - B])


def test_key(cli, as_json):
    assert cli("key") == (0, nxrt.public_key() + "\n", "")
    assert as_json("key") == {"public_key": nxrt.public_key()}


def test_explain(cli, as_json):
    assert len(as_json("explain mixed.onnx -o claim=all --save page.html")["partitions"]) == 2
    assert "<svg" in Path("page.html").read_text("utf-8")
    assert as_json("explain mixed.onnx --strict", expected_status=1)["failure"]
    assert "matmul N×8×16" in cli("explain layer.onnx --steps")[1]


def test_check(as_json):
    assert as_json("check layer.onnx -i x.npy")["ok"]
    assert not as_json("check layer.onnx -o include_ops=Conv", expected_status=1)["ok"]


def test_profile(as_json):
    data = as_json("profile layer.onnx -i x.npy --threads 1 --runs 2 --trace trace.json")
    assert [step["name"] for step in data["steps"]] == ["matmul 3×8×16"]
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_bench(as_json):
    line = "bench Sub --shape 2x3,2x3 --threads 1 --seconds 0.01"
    _, ours = as_json(line)["rows"]
    assert (ours["shapes"], ours["claimed"], ours["error"]) == ("[2, 3] [2, 3]", 1, 0)


def test_a_compiled_model_serves_every_tool(as_json):
    written = as_json("compile layer.onnx fast.onnx")["files"]
    assert all(Path(file["path"]).stat().st_size == file["bytes"] for file in written)
    as_json("run fast.onnx --strict -i x.npy --output out.npz")
    assert_close([np.load("out.npz")["y"]], [models.layer_output(X)])
    assert as_json("explain fast.onnx")["partitions"][0]["steps"]
    assert as_json("profile fast.onnx --threads 1 --runs 1")["steps"]


def test_ops(as_json):
    assert "MatMul" in [row["op_type"] for row in as_json("ops")["ops"]]
    assert as_json("ops StringConcat", expected_status=1)["ops"][0]["declined"]
    assert [row["op_type"] for row in as_json("ops relu")["ops"]] == ["Relu"]


def test_cache(as_json, tmp_path, monkeypatch):
    from nxrt.jit import store

    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "cache"))
    store.write("entry", b"code")
    counts = [as_json(line)["entries"] for line in ("cache", "cache clear", "cache info")]
    assert counts == [1, 1, 0]


def test_doctor(as_json, monkeypatch):
    states = {x["subject"]: x["status"] for x in as_json("doctor")["findings"]}
    assert states["Test run"] == "ok" and states["CUDA"] in ("ok", "missing")
    wheels = {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    monkeypatch.setattr(doctor.importlib.metadata, "packages_distributions", lambda: wheels)
    assert "overwrite each other" in str(as_json("doctor", expected_status=1))


def test_runs_as_a_program():
    root, path = Path(nxrt.__file__).parent.parent, Path("gone.onnx").absolute()
    command = [sys.executable, "-m", "nxrt", "run", path]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 2 and without_noise(done.stderr).count("\n") == 1
