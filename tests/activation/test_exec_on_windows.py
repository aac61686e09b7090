"""`nxrt exec` where no process can replace another, and cmd.exe reads a batch file's line."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from nxrt.system import commands
from tests.abi.process import ROOT, have_ended, until
from tests.activation.support import exec_command, run
from tests.platforms.marks import only_on_windows

pytestmark = only_on_windows("Linux and macOS replace the process, and have signals")
PYTHON = sys.executable
WORDS = ["a b", "", "é", "x&echo y", "|", "<a>b", "^", "(", "!OS!", "a=b;c,d"]
WORDS += ['say "hi" & echo', '"', "a b\\", 'a\\"b', "C:\\", "模型"]


@pytest.mark.parametrize("suffix", [".bat", ".CMD"])
def test_a_batch_files_arguments_stay_text(suffix, tmp_path):
    (folder := tmp_path / "a & b é").mkdir()
    (folder / "show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:])); exit(7)")
    (folder / f"show{suffix}").write_text(f'@"{PYTHON}" "%~dp0show.py" %*\n@exit /b %errorlevel%\n')
    done = run(exec_command("show", *WORDS), 7, PATH=f'{os.environ["PATH"]};"{folder}"')
    assert json.loads(done.stdout) == WORDS


@pytest.mark.parametrize("word", ["a\nb", "%OS%"])
def test_what_a_batch_file_cannot_take_is_refused(word, tmp_path):
    (tmp_path / "show.bat").write_text("@echo ran\n")
    done = run(exec_command(tmp_path / "show", word), 126)
    assert "a batch file takes no" in done.stderr and not done.stdout


def test_a_command_is_found_by_pathext_and_last_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in "a.exe", "b.bat", "bin/a.cmd", "bin/a.bat", "bin/a.py", "bin/c.py", "bin/d":
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PATHEXT", ".PY;.EXE;.CMD;.BAT")
    found = {"a": "bin/a.cmd", "a.bat": "bin/a.bat", "./a": "a.exe", "bin/a": "bin/a.cmd"}
    for name, file in (found | {"b": "b.bat"}).items():
        assert commands.find(name) == str(tmp_path / file)
    assert [commands.find(name) for name in ("c", "c.py", "d", "b.bat.")] == [None] * 4


def test_a_crash_keeps_its_code():
    run(exec_command("--report", PYTHON, "-c", "import os; os._exit(-0x3FFFFFFB)"), 0xC0000005)


LISTENER = """
import ctypes, signal, time
seen = []
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # A test runner may have set it aside.
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
for _ in range(600):
    if not seen:
        time.sleep(0.1)
time.sleep(1)
print(len(seen))
exit(3)
"""


def test_ctrl_c_reaches_the_command_once_and_nxrt_waits_for_it():
    command = exec_command("--report", PYTHON, "-c", LISTENER)
    own_console = subprocess.CREATE_NO_WINDOW
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, creationflags=own_console
    )
    assert (done.returncode, done.stdout) == (3, "1\n")
    assert "no Python process" in done.stderr and "Traceback" not in done.stderr


STARTER = """
import os, subprocess, sys
sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
print(os.getpid(), subprocess.Popen(sleep, stdin=subprocess.DEVNULL).pid, flush=True)
input()
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_tree_dies_with_nxrt_but_may_outlive_the_command(is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(exec_command(PYTHON, "-c", STARTER), cwd=ROOT, **pipes) as process:
        family = [psutil.Process(int(each)) for each in process.stdout.readline().split()]
        if is_killed:
            process.kill()
        else:
            os.write(process.stdin.fileno(), b"\n")
            assert process.wait() == 0
            with pytest.raises(psutil.TimeoutExpired):
                family[-1].wait(1)
            family[-1].kill()
        until(lambda: have_ended(family))
