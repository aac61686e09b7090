"""The kernel cache: its keys, its folder, and what a person sees of a compile."""

import ast
import contextlib
import dataclasses
import errno
import io
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

import nxrt
from nxrt import target
from nxrt.errors import NxrtError
from nxrt.jit import cache, progress, sources, store
from nxrt.program import Kernel
from nxrt.system.native import ABIS
from tests import support
from tests.abi import process
from tests.platforms.files import is_private, let_everyone
from tests.platforms.marks import only_on_linux

PACKAGE = Path(nxrt.__file__).parent
KERNEL = Kernel("answer", (None,), 1, source="def answer(x):\n    return x + 1\n", framed=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "mémoire cache"))
    monkeypatch.setattr(store, "_has_warned", False)
    monkeypatch.setattr(store, "_bytes_until_trim", 0)
    return tmp_path / "mémoire cache" / "kernels"


@pytest.fixture
def script(tmp_path):
    """Runs a model on nxrt alone, and prints whether it had to compile."""
    onnx.save(support.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    return f"""
        import sys, numpy as np, nxrt
        session = nxrt.session({str(tmp_path / "m.onnx")!r}, strict=True)
        assert session.run(None, {{"x": np.float32([1, -2])}})[0].tolist() == [-1, 2]
        print("nxrt.jit.workers" in sys.modules)
    """


def test_imports_are_found_as_pythons_parser_finds_them():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        expected = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                expected |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import, which keys would miss"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    place = PACKAGE.parent.joinpath(*name.split("."))
                    # Not `exists`, for which `Tensor` may be `tensor`.
                    beside = os.listdir(place.parent) if place.parent.is_dir() else ()
                    is_module = place.name in beside or f"{place.name}.py" in beside
                    expected.add(name if is_module else node.module)
        assert sources.imported_by(module) >= {x for x in expected if x.startswith("nxrt.")}, path


def test_an_edit_changes_only_the_keys_that_it_can_affect(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "nxrt", ignore=shutil.ignore_patterns("__pycache__"))
    probe = """if True:
        import runpy
        s = runpy.run_path("nxrt/jit/sources.py")
        print(*(s["digest"](f"nxrt.kernels.{x}") for x in ("generated", "cpu.gemm.matmul")))
        print(s["package_digest"](""))
    """

    def keys():
        return subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path).split()

    before = keys()
    for path in (tmp_path / "nxrt").rglob("*.py"):
        path.write_text(path.read_text("utf-8"), "utf-8", newline="\r\n")
    assert keys() == before
    for name, changed in {
        "tools/limits.py": [False, False, False],
        "kernels/cpu/limits.py": [False, False, True],
        "kernels/cpu/gemm/matmul.py": [False, True, True],
        "kernels/dsl/values.py": [True, True, True],
    }.items():
        with (tmp_path / "nxrt" / name).open("a") as file:
            file.write("\n")
        after = keys()
        assert [old != new for old, new in zip(before, after, strict=True)] == changed, name
        before = after


def test_a_damaged_or_misplaced_entry_is_rebuilt(folder):
    host = target.host()
    other = next(level for level in target.LEVELS.values() if level.triple != host.triple)
    code, foreign = cache.object_code(KERNEL, host), cache.object_code(KERNEL, other)
    assert code != foreign
    path = folder / cache.symbol_of(KERNEL, host)
    entry = path.read_bytes()
    for wrong in (b"", entry[:-1], (folder / cache.symbol_of(KERNEL, other)).read_bytes()):
        path.write_bytes(wrong)
        assert store.read(path.name) is None
        assert cache.object_code(KERNEL, host) == store.read(path.name) != foreign
    assert is_private(folder) and is_private(path)


def test_no_other_system_takes_an_entry():
    targets = [dataclasses.replace(target.host(), triple=triple) for triple in ABIS]
    assert len({cache.symbol_of(KERNEL, each) for each in targets}) == len(ABIS) > 2


def test_nothing_is_read_from_a_folder_that_others_can_write(folder, monkeypatch):
    store.write("entry", b"code")
    assert store.read("entry") == b"code"
    let_everyone("write", folder.parent)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 1)
    assert store.read("entry") is None and not store.has("entry")


def test_no_change_to_an_entry_goes_unnoticed(folder):
    rng = random.Random(0)
    store.write("entry", rng.randbytes(200))
    entry = (folder / "entry").read_bytes()
    for _ in range(300):
        start = rng.randrange(len(entry))
        changed = entry[:start] + rng.randbytes(rng.randint(0, 3)) + entry[start + 1 :]
        (folder / "entry").write_bytes(changed)
        assert store.read("entry") == (entry[32:] if changed == entry else None)


def test_code_is_not_stored_under_a_key_that_an_upgrade_has_outdated(folder, monkeypatch):
    cache.symbol_of(KERNEL, target.host())
    monkeypatch.setattr(sources, "_read", lambda module: b"newer")
    assert cache.object_code(KERNEL, target.host())
    assert cache.summary().entries == 0


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(store, "LIMIT_BYTES", 4500)
    for number in range(10):
        store.write(f"entry{number}", bytes(1000))
        os.utime(folder / f"entry{number}", (number, number))
        assert store.read("entry0")
        assert cache.summary().bytes <= 4500
    assert sorted(os.listdir(folder)) == ["entry0", "entry7", "entry8", "entry9"]
    assert dataclasses.astuple(cache.clear()) == (folder, 4, 4 * 1032, 4500)
    assert not os.listdir(folder)


def test_writers_that_race_or_are_killed_leave_only_whole_entries(folder):
    code = """
        from nxrt.jit import store
        store.write("entry", bytes(1 << 20))
        print(flush=True)
        while True:
            store.write("entry", bytes(1 << 20))
    """
    writers = [process.start(code) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        assert all(store.read("entry") == bytes(1 << 20) for _ in range(200))
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert store.read("entry") == bytes(1 << 20)
    (folder / "left.tmp").write_bytes(b"half")
    for draft in folder.glob("*.tmp"):
        os.utime(draft, (0, 0))
    store.write("other", b"")
    store.write("other", b"x")
    assert sorted(os.listdir(folder)) == ["entry", "other"]


def test_a_full_disk_gets_one_warning_and_no_litter(folder, monkeypatch, caplog):
    def open_on_a_full_disk(path, mode, **options):
        if mode != "xb":
            return open(path, mode, **options)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("nxrt.system.files.open", open_on_a_full_disk, raising=False)
    assert cache.object_code(KERNEL, target.host()) and cache.object_code(KERNEL, target.host())
    [warning] = caplog.messages
    assert "No space left" in warning and "NXRT_CACHE_DIR" in warning
    assert not os.listdir(folder)


def test_without_a_usable_folder_nxrt_warns_once_and_works(script, tmp_path):
    (tmp_path / "home").write_text("a file is in the way")
    output, errors = process.start(script, NXRT_CACHE_DIR=tmp_path / "home" / "x").communicate()
    assert output.strip() == "True", errors
    [warning] = process.without_noise(errors).splitlines()
    assert "cannot write its kernel cache" in warning


def test_a_start_is_silent_and_the_second_is_warm(script, folder):
    for has_compiled in "True\n", "False\n":
        output, errors = process.start(script).communicate()
        assert (output, process.without_noise(errors)) == (has_compiled, "")


@pytest.mark.slow
@only_on_linux("it mounts a file system in a namespace")
def test_a_cache_on_a_noexec_file_system_works(script, tmp_path):
    mount = f"mount -t tmpfs -o noexec,mode=700 none '{tmp_path}/noexec'"
    (tmp_path / "noexec").mkdir()
    in_private_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.call([*in_private_namespace, mount]):
        pytest.skip("this machine does not let a test mount a file system of its own")
    run = f"'{sys.executable}' -c \"$0\""
    code = f"if True:{script}    print(nxrt.get_library_path()[:6])"
    output = subprocess.check_output(
        [*in_private_namespace, f"{mount} && {run} && {run}", code],
        cwd=process.ROOT,
        env=os.environ | {"NXRT_CACHE_DIR": str(tmp_path / "noexec")},
    )
    assert output.split() == [b"True", b"/proc/", b"False", b"/proc/"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Notebook, io.StringIO])
@pytest.mark.parametrize("delay", [0, 1e9])
def test_only_a_person_sees_progress_and_only_of_a_long_compile(folder, monkeypatch, stream, delay):
    monkeypatch.setattr(progress, "_SHOWN_AFTER_SECONDS", delay)
    monkeypatch.setattr(progress, "_ended", -1e9)
    with contextlib.redirect_stderr(stream()) as shown:
        cache.object_code(KERNEL, target.host())
    lines = [line.strip() for line in shown.getvalue().split("\r") if line]
    is_silent = delay or stream is io.StringIO
    assert lines == ([] if is_silent else ["nxrt: compiling kernel 1 of 1", ""])


def test_ctrl_c_ends_a_compile_and_spoils_nothing(script, folder):
    child = process.start(
        f"""
        import signal
        from nxrt.jit import build
        signal.signal(signal.SIGINT, signal.default_int_handler)
        emit = build.object_code
        def announce(*arguments):
            build.object_code = emit
            signal.raise_signal(signal.SIGINT)
            return emit(*arguments)
        build.object_code = announce
        try:
            exec("if True:" + {script!r})
        except KeyboardInterrupt:
            print("interrupted")
        exec("if True:" + {script!r})
        """,
        NXRT_COMPILE_WORKERS="0",
    )
    assert process.finish(child).split() == ["interrupted", "True"]


def test_a_module_that_cannot_be_found_has_no_digest():
    with pytest.raises(NxrtError, match=r"the source of nxrt\.kernels\.moved_away is missing"):
        sources.digest("nxrt.kernels.moved_away")
