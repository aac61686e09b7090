"""The self-test of a system that nxrt has never run on, with this one standing in for it."""

import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nxrt
import nxrt.backend
from nxrt.ep import gate
from nxrt.errors import NxrtError
from nxrt.system import machine
from nxrt.tools import limits
from nxrt.tools.cli import doctor
from tests.abi import process
from tests.support import parse

MODEL = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
FEEDS = {"x": np.float32([1, -2])}
PASS, FAIL = f"print({gate.PASSED!r})", "raise SystemExit('sdot gave 7')"
ABORTED = "(killed by|exited with status 3)"  # The latter on Windows.


@pytest.fixture
def child(monkeypatch, tmp_path):
    """Sets the child's program. Gives a function that counts its starts."""
    monkeypatch.setattr(machine, "_UNTRIED", {machine.host()})
    monkeypatch.setattr(gate, "state_folder", lambda: tmp_path / "state")
    (log := tmp_path / "starts").touch()

    def set_program(source):
        monkeypatch.setattr(gate, "_MAIN", f"open({str(log)!r}, 'a').write('.')\n{source}")
        return lambda: len(log.read_text())

    gate._failure.cache_clear()
    yield set_program
    gate._failure.cache_clear()


def in_a_new_process():
    gate._failure.cache_clear()
    return nxrt.get_library_path()


def test_a_pass_is_remembered_whatever_the_cache(child, monkeypatch, tmp_path):
    starts = child(PASS)
    assert in_a_new_process() and starts() == 1
    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "cache"))
    assert in_a_new_process() and starts() == 1
    assert doctor._finding("", doctor._self_test).status == "ok"


def test_a_pass_that_cannot_be_remembered_still_opens_the_gate(child, tmp_path):
    starts = child(PASS)
    (tmp_path / "state").write_text("a file is in the way")
    assert in_a_new_process() and in_a_new_process() and starts() == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("platform.release", lambda: "another"),
        ("platform.version", lambda: "another"),
        ("sys.version", f"{sys.version} another"),
        ("onnxruntime.__version__", "1.99.0"),
        ("numpy.__version__", "9.0.0"),
        ("nxrt.jit.sources.package_digest", lambda salt: "another"),
    ],
)
def test_an_upgrade_is_tested_again(child, monkeypatch, name, value):
    starts = child(PASS)
    in_a_new_process()
    monkeypatch.setattr(name, value)
    assert in_a_new_process() and starts() == 2


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (FAIL, r"failed \(exited with status 1\):\nsdot gave 7"),
        ("print('the stub'); import os; os.abort()", rf"failed \({ABORTED}.*\):\nthe stub"),
        (f"{PASS}; import os; os.abort()", ABORTED),
        ("print('the stub')", r"failed \(exited with status 0\):\nthe stub"),
        (r"import os; os.write(2, b'\xff the stub'); os._exit(3)", "status 3.*\n. the stub"),
    ],
    ids=["fails", "crashes", "crashes at exit", "ends early", "writes no text"],
)
def test_a_failure_is_refused_with_its_output_and_tried_again_later(child, program, message):
    starts = child(program)
    for _ in range(2):
        with pytest.raises(NxrtError, match=f"never been tested on .*{message}"):
            nxrt.get_library_path()
    assert starts() == 1
    child(PASS)
    assert in_a_new_process() and starts() == 2


def test_a_hang_is_refused(child, monkeypatch):
    child("import time; time.sleep(600)")
    monkeypatch.setattr(gate, "LIMIT_SECONDS", 0.2)
    with pytest.raises(NxrtError, match=r"did not end within 0\.2 s"):
        nxrt.get_library_path()


@pytest.mark.parametrize(
    ("name", "message"), [("my_app", "needs a Python"), ("python_gone", "could not be started")]
)
def test_a_program_without_a_python_is_refused(child, monkeypatch, tmp_path, name, message):
    monkeypatch.setattr(sys, "executable", str(tmp_path / name))
    with pytest.raises(NxrtError, match=message):
        nxrt.get_library_path()


def test_threads_share_one_child(child):
    starts = child(PASS)
    threads = [threading.Thread(target=nxrt.get_library_path) for _ in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert starts() == 1


def test_the_child_gets_no_hook_and_no_setting_of_the_users(child, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("NXRT_DEBUG", str(tmp_path))
    child(f"import os; assert 'NXRT_DEBUG' not in os.environ; {PASS}")
    assert nxrt.get_library_path()


def test_a_tested_system_starts_no_child(child, monkeypatch):
    starts = child(FAIL)
    monkeypatch.setattr(machine, "_UNTRIED", set())
    assert nxrt.get_library_path() and starts() == 0


ROUTES = {
    "session": lambda _: nxrt.session(MODEL),
    "register": lambda _: (nxrt.unregister(), nxrt.register()),
    "compile": lambda folder: nxrt.compile(MODEL, folder / "compiled.onnx"),
    "backend": lambda _: nxrt.backend.prepare(MODEL),
    "explain": lambda _: nxrt.explain(MODEL),
    "profile": lambda _: nxrt.profile(MODEL, FEEDS),
    "check": lambda _: nxrt.check(MODEL, FEEDS),
    "peak rates": lambda _: limits.measure_fma_gflops(1),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_passes_a_closed_gate(child, tmp_path, route):
    child(FAIL)
    with pytest.raises(Exception, match="sdot gave 7"):
        ROUTES[route](tmp_path)


@pytest.mark.parametrize("route", ["enable", "enable in the background", "background"])
def test_a_closed_gate_leaves_the_model_to_ort(child, caplog, route):
    child(f"raise SystemExit('no luck with {route}')")  # A warning is given only once.
    if route == "background":
        session = nxrt.session(MODEL, start="background")
    else:
        with nxrt.enable(start="blocking" if route == "enable" else "background"):
            session = ort.InferenceSession(MODEL.SerializeToString())
    assert not nxrt.wait(session)
    assert session.run(None, FEEDS)[0].tolist() == [-1, 2]
    assert f"no luck with {route}" in caplog.text


def test_the_doctor_shows_a_failure_once(child):
    child(FAIL)
    [found] = [x for x in doctor.examine() if "sdot gave 7" in x.detail]
    assert (found.subject, found.status) == ("Self-test", "broken")


@pytest.mark.slow
@pytest.mark.parametrize("passes", [True, False])
def test_the_real_child_under_exec(tmp_path, passes):
    """The program has no guard for `__main__`, so a child that imported it would show."""
    onnx.save(MODEL, tmp_path / "model.onnx")
    # As if a kernel were wrong: Exp gives Abs.
    sabotage = "import onnx.parser as p; f = p.parse_model; "
    sabotage += "p.parse_model = lambda text: f(text.replace('Exp', 'Abs')); from nxrt"
    (tmp_path / "program.py").write_text(
        f"""
import json, pathlib, onnxruntime as ort
from nxrt.ep import gate
from nxrt.system import machine
machine._UNTRIED.add(machine.host())
open("starts", "a").write(".")
gate.state_folder = pathlib.Path.cwd
gate._MAIN = gate._MAIN if {passes} else gate._MAIN.replace("from nxrt", {sabotage!r})
print(json.dumps(ort.InferenceSession("model.onnx").get_providers()))
"""
    )
    command = [sys.executable, "-m", "nxrt", "exec", sys.executable, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (nxrt.get_ep_name() in json.loads(done.stdout)) == passes, done.stderr
    assert ("Testing the loops" in done.stderr and "Mismatched" in done.stderr) != passes
    assert (tmp_path / "starts").read_text() == "."


@pytest.mark.skipif(machine.is_untried(), reason="this system has the gate")
@pytest.mark.slow
def test_a_tested_system_does_not_import_the_gate():
    process.run("import sys, nxrt; nxrt.register(); assert 'nxrt.ep.gate' not in sys.modules")
