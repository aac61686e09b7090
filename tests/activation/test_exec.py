"""`nxrt exec`, on small made-up programs."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime as ort
import pytest

from nxrt.activation import supervisor
from nxrt.activation.command import _isolating_flag
from nxrt.activation.outcomes import Outcome
from nxrt.activation.settings import Settings
from nxrt.tools.cli import main
from tests.abi.process import ROOT
from tests.activation.support import MODEL, exec_command, report_rows, run
from tests.platforms.marks import not_on_windows, only_on_linux

PYTHON = sys.executable
both_ways = pytest.mark.parametrize("flags", [(), ("--report",)], ids=["plain", "report"])

APP = """
import multiprocessing, os, subprocess, sys
import numpy as np

def work(path):
    from onnxruntime import InferenceSession
    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.float32([1, -2])})[0].tolist() == [0, 2]

if __name__ == "__main__":
    work(sys.argv[1])
    if sys.argv[1] == "parent.onnx":
        os.chdir("elsewhere")
        subprocess.run([sys.executable, "../app.py", "../child.onnx"], check=True)
        for method in multiprocessing.get_all_start_methods():
            with multiprocessing.get_context(method).Pool(1) as pool:  # It ends in SIGTERM.
                pool.apply(work, ["../worker.onnx"])
"""


def test_a_whole_tree_with_options_and_a_report(tmp_path):
    for name in "parent", "child", "worker":
        (tmp_path / f"{name}.onnx").write_bytes(MODEL)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "elsewhere").mkdir()
    command = exec_command("-o", "include_ops=Neg", "--report", "--", PYTHON, "app.py")
    with tempfile.TemporaryDirectory() as scratch:  # The fork server's socket needs a short path.
        done = run([*command, "parent.onnx"], cwd=tmp_path, TMPDIR=scratch, PYTHONPATH=ROOT)
        assert (done.stdout, list(Path(scratch).glob("nxrt*"))) == ("", [])
    assert report_rows(done.stderr) == {
        str(tmp_path / "parent.onnx"): (50, 1, 1),
        str(tmp_path / "child.onnx"): (50, 1, 1),
        str(tmp_path / "worker.onnx"): (50, 1, len(multiprocessing.get_all_start_methods())),
    }


def test_the_program_can_switch_and_a_failure_is_reported():
    program = """
        import nxrt
        with nxrt.enable(claim="all"):
            from tests.activation.support import *
            assert new_session_runners() == {NXRT, CPU}
        assert new_session_runners() == {NXRT, CPU}
        with nxrt.enable(cpu="abacus"):
            assert new_session_runners() == {CPU}
        nxrt.disable()
        assert new_session_runners() == {CPU}
    """
    words = "-o", "include_ops=Neg", "--report", PYTHON, "-c", textwrap.dedent(program)
    errors = run(exec_command(*words)).stderr
    assert list(report_rows(errors).values()) == [(0, 0, 3)]
    assert "left to ORT" in errors
    assert errors.count("unknown CPU level 'abacus'") == 2  # The warning, and the report.


def test_a_process_without_ort_loads_only_the_hook_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); MARK = 7")
    program = "import sys, sitecustomize as s; print(s.MARK, sys.path); print(*sys.modules)"
    plain, under = (
        run([*prefix, PYTHON, "-c", program], PYTHONPATH=tmp_path).stdout.splitlines()
        for prefix in ([], exec_command("--"))
    )
    assert under[:-1] == ["mine", *plain[:-1]]  # The first is from nxrt's own interpreter.
    assert set(under[-1].split()) - set(plain[-1].split()) == {"_nxrt_import_hook"}


def test_the_launcher_itself_loads_no_numpy():
    imports = run([PYTHON, "-X", "importtime", *exec_command(PYTHON, "-V")[1:]]).stderr.split()
    assert ("nxrt.activation.command" in imports, "numpy" in imports) == (True, False)


def test_an_interpreter_that_lacks_nxrt_warns_and_runs(tmp_path):
    venv.create(other := tmp_path / "other", symlinks=os.name != "nt")
    python = shutil.which("python", path=sysconfig.get_path("scripts", "venv", {"base": other}))
    (tmp_path / "m.onnx").write_bytes(MODEL)
    packages = str(Path(ort.__file__).parents[1])
    lack = f"import sys; sys.path.append({packages!r}); sys.modules['nxrt'] = None"
    (tmp_path / "app.py").write_text(lack + APP)
    done = run(exec_command(python, "app.py", "m.onnx"), cwd=tmp_path, PYTHONPATH=ROOT)
    [warning] = done.stderr.splitlines()
    assert str(other) in warning
    assert "No module named 'nxrt" in warning


def test_an_isolated_python_gets_a_warning():
    errors = run(exec_command("--report", "--", PYTHON, "-I", "-c", "pass")).stderr.splitlines()
    assert ["`python -I`" in errors[0], "no Python process" in errors[1]] == [True, True]


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("python3.12 -uE app.py", "E"),
        ("/bin/python -X dev -Wignore -S", "S"),
        ("Pythonw.EXE -S", "S"),
        ("py -3.12 -I app.py", "I"),
        ("python app.py -I", None),
        ("python -m app -E", None),
        ("python -Xfrozen_modules=OFF -cIF", None),
        ("grep -E", None),
    ],
)
def test_the_flags_that_isolate_python(command, flag):
    assert _isolating_flag(command.split()) == flag


@both_ways
def test_the_exit_status_the_arguments_and_binary_input(flags):
    words = ["--report", "a b", "", 'a "b" \\"', "c d\\", "$HOME %OS% & *", "é模型\n"]
    program = (
        "import sys, json; print(json.dumps([*sys.argv[1:], *open(0, 'rb').read()])); exit(42)"
    )
    command = exec_command(*flags, "--", PYTHON, "-c", program, *words)
    done = subprocess.run(command, input=b"\r\n\x1a\xff", stdout=subprocess.PIPE, cwd=ROOT)
    assert (done.returncode, json.loads(done.stdout)) == (42, [*words, 13, 10, 26, 255])


@only_on_linux("it reads /proc")
@both_ways
def test_the_exit_status_arguments_descriptors_and_signal_state(flags):
    reader, writer = os.pipe()
    script = f"""
        printf '%s|' "$@"; cat; echo extra > /dev/fd/{writer}
        grep -E 'Sig(Blk|Ign)' /proc/self/status; exit 42
    """
    words = ["sh", "-c", script, "sh", "--report", "--", "a b", "$HOME", ""]
    plain, under = (
        subprocess.run(command, input=b"in", stdout=subprocess.PIPE, pass_fds=[writer], cwd=ROOT)
        for command in (words, exec_command(*flags, "--", *words))
    )
    assert under.stdout.startswith(b"--report|--|a b|$HOME||in")
    assert (under.returncode, under.stdout) == (42, plain.stdout)
    assert os.read(reader, 99) == b"extra\nextra\n"
    os.close(reader)
    os.close(writer)


LISTENER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, numbers := {signal.SIGINT, signal.SIGUSR1})
print("ready", os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while True:
    print(signal.Signals(signal.sigwait(numbers)).name, flush=True)
"""


AS_ON_MACOS = "from nxrt.system import commands as c; c.IS_LINUX = False; import sys; "
AS_ON_MACOS += "from nxrt.activation import supervisor; supervisor.main(*sys.argv[1:])"
IN_A_TERMINAL = "import os, sys; os.setsid(); "
IN_A_TERMINAL += "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); "
IN_A_TERMINAL += "os.execv(sys.argv[1], sys.argv[1:])"


@not_on_windows("Windows has no signals to send; test_exec_on_windows.py has its Ctrl-C")
@pytest.mark.parametrize("way", ["plain", "report", "without sigwaitinfo"])
@pytest.mark.parametrize("last", ["SIGTERM", "SIGKILL"])
def test_signals_and_the_terminal_reach_the_command(way, last, tmp_path):
    (ours, theirs), last = os.openpty(), signal.Signals[last]
    (tmp_path / "records").touch()
    prefix = {
        "plain": exec_command("--"),
        "report": exec_command("--report", "--"),
        "without sigwaitinfo": [PYTHON, "-c", AS_ON_MACOS, tmp_path / "records"],
    }[way]
    command = [PYTHON, "-S", "-c", IN_A_TERMINAL, *prefix, PYTHON, "-c", LISTENER]
    environment, pipe = os.environ | {"TMPDIR": str(tmp_path)}, subprocess.PIPE
    with subprocess.Popen(
        command, stdin=theirs, stdout=pipe, stderr=pipe, text=True, cwd=ROOT, env=environment
    ) as process:
        try:
            assert process.stdout.readline() == "ready True\n"
            os.write(ours, b"\x03")
            assert process.stdout.readline() == "SIGINT\n"
            # A second SIGINT, passed on by mistake, would come before this.
            process.send_signal(signal.SIGUSR1)
            assert process.stdout.readline() == "SIGUSR1\n"
            for send in os.killpg, os.kill:
                send(process.pid, signal.SIGINT)
                assert process.stdout.readline() == "SIGINT\n"
                process.send_signal(signal.SIGUSR1)
                assert process.stdout.readline() == "SIGUSR1\n"
            process.send_signal(last)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert (process.returncode, output) == (-last, "")
    assert ("no Python process" in errors) == (way != "plain" and last == signal.SIGTERM)


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ([], 2, "give the command"),
        (["--"], 2, "give the command"),
        (["-o", "speed=11", "true"], 2, "unknown provider option 'speed'"),
        (["-o", "claim", "true"], 2, "must read KEY=VALUE"),
        (["--fast\x1b[2J", "true"], 2, r"unrecognized arguments: --fast\x1b[2J"),
        (["--capture", __file__, PYTHON], 2, "needs a folder"),
        (["--report", "--", "no-such-command"], 127, "no such command"),
        ([__file__], 126, "not executable"),
    ],
)
def test_bad_arguments(words, status, complaint, capsys):
    assert main(["exec", *words]) == status
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_records_of_many_threads_never_mix(tmp_path):
    (records := tmp_path / "é模型").touch()
    outcome = Outcome("m", Settings(report=str(records)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: outcome._record(number=number), range(400)))
    assert {json.loads(x)["number"] for x in records.read_bytes().splitlines()} == {*range(400)}


def test_the_report_shows_control_characters_as_text():
    records = [
        {"model": "a\x1b[2J\n.onnx", "seconds": 1.5, "claimed": 1999, "nodes": 2000},
        {"model": "b.onnx", "seconds": 1, "claimed": 5, "nodes": 5},
        {"model": "b.onnx", "cause": "a run failed: \a"},
    ]
    lines = list(supervisor.report(records))
    assert report_rows("\n".join(lines)) == {
        r"a\x1b[2J\n.onnx": (99, 1999, 1),
        "b.onnx": (0, 0, 1),
    }
    assert lines[-1].endswith(r"a run failed: \x07")
