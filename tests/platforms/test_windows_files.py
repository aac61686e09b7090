"""Files that are in use, long paths and odd names on Windows."""

import contextlib
import ntpath
import os
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import nxrt
from nxrt.abi import stub
from nxrt.activation.capture import Capture
from nxrt.epcontext.files import OutputError, files_of
from nxrt.jit import store
from nxrt.system.files import write_atomically
from nxrt.system.paths import long_path
from nxrt.tools.cli import main
from tests.abi import process
from tests.epcontext import models
from tests.epcontext.models import DENSE, MIXED, assert_computes, load
from tests.epcontext.test_compile import with_model_compiler
from tests.epcontext.test_files import compile_into, two_layers
from tests.epcontext.test_format import assert_is_outside
from tests.platforms.files import is_private, let_everyone, security_of
from tests.platforms.marks import only_on_windows

pytestmark = only_on_windows("these are Windows' own rules for files")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("nxrt.system.windows_files.PATIENCE_SECONDS", 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_has_warned", False)
    return tmp_path / "cache"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def held(path, seconds):
    """Open for a while as most programs have it, so that it cannot be renamed or deleted."""
    with open(path, "rb") as file:
        (timer := threading.Timer(seconds, file.close)).start()
        yield
        timer.cancel()


def test_a_model_that_another_process_runs_can_be_compiled_again(tmp_path):
    path, *_ = compile_into(tmp_path / "out", two_layers())
    child = process.start(f"""
        import os, time, numpy as np, nxrt
        session, feeds = nxrt.session({str(path)!r}), {{"x": np.ones((2, 96), "f")}}
        before = session.run(None, feeds)
        print(flush=True)
        while not os.path.exists({str(tmp_path / "done")!r}):
            time.sleep(0.05)
        np.testing.assert_array_equal(session.run(None, feeds), before)
    """)
    try:
        assert child.stdout.readline()
        compile_into(path.parent, two_layers(seed=1))
    finally:
        (tmp_path / "done").touch()
        process.finish(child)
    assert_computes(load(path), two_layers(seed=1))
    compile_into(path.parent, two_layers())
    assert sorted(contents(path.parent)) == ["m.onnx", "m_nxrt.bin", "m_ort.bin"]


@pytest.mark.parametrize("compile_again", [nxrt.compile, with_model_compiler])
@pytest.mark.parametrize("name", ["m.onnx", "m_nxrt.bin"])
def test_a_file_that_stays_locked_fails_the_compile_and_loses_nothing(
    tmp_path, impatient, compile_again, name
):
    import _winapi

    nxrt.compile(DENSE, tmp_path / "m.onnx")
    before, only_readers = contents(tmp_path), 1
    handle = _winapi.CreateFile(
        str(tmp_path / name), _winapi.GENERIC_READ, only_readers, 0, 3, 0, 0
    )
    try:
        with pytest.raises(Exception, match=name):
            compile_again(MIXED, tmp_path / "m.onnx", claim="all")
    finally:
        _winapi.CloseHandle(handle)
    assert contents(tmp_path) == before


def test_a_scanner_is_waited_for(cache, caplog):
    store.write("entry", b"old")
    with held(cache / "kernels/entry", 0.2):
        store.write("entry", b"new")
    assert store.read("entry") == b"new" and not caplog.messages
    with held(cache / "kernels/entry", 0.2):
        assert store.clear().entries == 1
    assert not contents(cache / "kernels")


def test_eviction_passes_over_an_entry_in_use(cache, monkeypatch, caplog):
    for name in "busy", "idle":
        store.write(name, bytes(1000))
        os.utime(cache / "kernels" / name, (1, 1))
    monkeypatch.setattr(store, "LIMIT_BYTES", 1500)
    monkeypatch.setattr(store, "_bytes_until_trim", 0)
    with held(cache / "kernels/busy", 60):
        store.write("new", bytes(1000))
    assert sorted(contents(cache / "kernels")) == ["busy", "new"] and not caplog.messages


def test_a_loaded_stub_stops_neither_clearing_nor_repair(cache):
    path = Path(stub.load_stub().path)
    store.write("entry", b"")
    assert main(["cache", "clear"]) == 0 and store.read("entry") is None
    image = path.read_bytes()
    write_atomically(path, image + b"damage")
    assert path.read_bytes() != image
    assert Path(stub.load_stub().path).read_bytes() == image


def test_a_compiled_model_is_as_public_as_its_folder(tmp_path):
    let_everyone("read", tmp_path)
    assert all(";WD)" in security_of(x) for x in nxrt.compile(DENSE, tmp_path / "m.onnx"))


def test_the_stub_loads_where_no_folder_of_the_user_has_a_name_for_ort(tmp_path):
    (home := tmp_path / "用户 пользователь").mkdir()
    code = f"""
        from nxrt.system import libraries
        libraries._short_path = lambda path: path  # A drive without short names.
        libraries.platformdirs.site_data_dir = lambda: {str(tmp_path)!r}
        import nxrt
        nxrt.register()
        print(nxrt.get_library_path())
    """
    path = Path(process.run(code, NXRT_CACHE_DIR=home / "cache", TMPDIR=home))
    assert path.is_relative_to(tmp_path) and is_private(path.parent)


def test_devices_streams_and_other_drives_are_no_files_of_a_model(tmp_path):
    for name in "NUL", "con.onnx", "m.onnx:stream", "m.onnx.":
        with pytest.raises(OutputError, match="no file can be named"):
            nxrt.compile(DENSE, f"{tmp_path}\\{name}")
    path, side_file = nxrt.compile(DENSE, tmp_path / "out.onnx")
    for name in "NUL", f"{side_file.name}::$DATA", f"{tmp_path.drive}{side_file.name}":
        assert_is_outside(path, name, tmp_path)
    assert files_of(str(tmp_path / "m.onnx")) == [str(tmp_path / "m.onnx")]


def test_a_name_in_another_case_is_the_same_file(tmp_path):
    onnx.save(two_layers(), tmp_path / "m.onnx", save_as_external_data=True, location="OUT_ORT.bin")
    before = contents(tmp_path)
    for name in "M.ONNX", "out.onnx":
        with pytest.raises(OutputError, match="choose another name"):
            nxrt.compile(tmp_path / "m.onnx", tmp_path / name, exclude_ops="Gemm")
    assert contents(tmp_path) == before
    nxrt.compile(DENSE, tmp_path / "new.onnx")
    assert_computes(load(str(tmp_path / "new.onnx").upper()), DENSE)


@pytest.mark.parametrize(
    ("start", "spelled"),
    [
        ("C:/a/../", "\\\\?\\C:\\"),
        ("//host/share/", "\\\\?\\UNC\\host\\share\\"),
        ("\\\\?\\C:\\",) * 2,
    ],
)
def test_a_long_path_gets_windows_prefix(start, spelled):
    assert long_path(start + "x" * 250) == spelled + "x" * 250
    assert long_path(start + "x" * 200) == start + "x" * 200
    assert long_path(start + "x" * 200, room=50) == spelled + "x" * 200


@pytest.fixture
def short_paths_only(monkeypatch):
    """Python's calls fail past 260 characters, as by default on Windows and never under Wine."""
    is_on, final_name, status = [True], ntpath._getfinalpathname, os.stat

    def check(*paths):
        for path in (os.fsdecode(x) for x in paths if isinstance(x, str | os.PathLike)):
            if len(path) >= 260 and not path.startswith("\\\\?\\"):
                raise FileNotFoundError(2, "the path is too long", path, 3)

    def audit(event, arguments):
        if is_on and event.startswith(("open", "os.", "ctypes.dlopen")) and event != "os.putenv":
            check(*arguments)

    def final_name_of_any_length(path):  # Wine 8 has no room for a long one.
        os.stat(path)
        return final_name(path) if len(path) < 240 else long_path(path, 260)

    sys.addaudithook(audit)
    monkeypatch.setattr(os, "stat", lambda path, **more: check(path) or status(path, **more))
    monkeypatch.setattr(ntpath, "_getfinalpathname", final_name_of_any_length)
    yield
    is_on.clear()


# Wine 8 fails ORT's check of external data in the longer one, so there ORT gets no node.
@pytest.mark.parametrize(("length", "left"), [(235, ["Gemm"]), (300, [])])
def test_long_paths(length, left, short_paths_only, monkeypatch, caplog):
    with tempfile.TemporaryDirectory(dir=long_path(tempfile.gettempdir(), 260)) as top:
        folder = Path(top.removeprefix("\\\\?\\"), "模型 100%" + "x" * 100)
        folder /= "y" * (length - len(str(folder)) - 1)
        os.makedirs(long_path(folder))
        source, output, inputs = (
            str(folder / x) for x in ("m.onnx", "compiled model.onnx", "x.npy")
        )
        Path(long_path(source)).write_bytes(two_layers().SerializeToString())
        np.save(long_path(inputs), models.feeds_for(DENSE, 2)["x"])
        monkeypatch.setenv("NXRT_CONFIG_DIR", str(folder / "configuration"))
        for _ in range(2):
            assert len(nxrt.compile(source, output, exclude_ops=left)) == 2 + len(left)
            assert_computes(session := load(output), two_layers())
        assert nxrt.compatibility(output).verdict == "optimal"
        results = "--output", str(folder / "the outputs of the run.npz")
        assert main(["run", output, "-i", inputs, *results, "--save", f"{output}.report.txt"]) == 0
        Capture(str(folder), output, "the model").save_inputs({"x": np.zeros(3)})
        assert len(list(Path(long_path(folder, 260)).glob("compiled-model-*/*"))) == 3 + len(left)

        monkeypatch.setenv("NXRT_CACHE_DIR", str(folder / "cache"))
        store.write("k" * 110, b"code")
        assert store.read("k" * 110) == b"code" and store.clear().entries == 1
        monkeypatch.setenv("NXRT_DEBUG", str(folder / "dump"))
        nxrt.session(models.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), strict=True)
        assert list(Path(long_path(folder, 260)).glob("dump/*/kernels/*.s"))
        assert not caplog.messages
        del session
