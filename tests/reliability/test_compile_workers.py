"""Kernels are compiled in other processes, which never outlive their use."""

import subprocess
import sys
import textwrap
import types
import venv

import onnx
import pytest

from nxrt import target
from nxrt.errors import NxrtError
from nxrt.jit import cache, store, workers
from nxrt.program import Kernel
from nxrt.system import machine
from tests import support
from tests.abi import process
from tests.abi.process import children_of, have_ended, until
from tests.platforms.marks import needs_fork, only_on_linux, only_on_windows

KERNEL = Kernel("answer", (None,), 1, source="def answer(x):\n    return x + 1\n", framed=False)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Defines `work`, which runs a model from an empty cache and prints who compiled it."""
    monkeypatch.setenv("NXRT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(workers.COUNT_VARIABLE, "2")
    model = support.parse("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }")
    onnx.save(model, tmp_path / "m.onnx")
    return textwrap.dedent(f"""
        import sys, numpy as np, nxrt
        def work():
            from nxrt.jit import workers
            workers.IDLE_SECONDS = 60  # On a busy machine, planning may outlast the usual wait.
            session = nxrt.session({str(tmp_path / "m.onnx")!r}, strict=True)
            y, z = session.run(None, {{"x": np.float32([1, -2])}})
            assert (y.tolist(), z.tolist()) == ([-1, 2], [1, 2])
            print("here" if "numba" in sys.modules else "elsewhere", flush=True)
    """)


def test_a_script_without_a_main_guard_runs_once_and_its_workers_end_when_idle(program, tmp_path):
    hurry = "import nxrt.jit.workers as w; w.IDLE_SECONDS = 0.1\nwith w._lock: w._pool.wake()"
    (tmp_path / "app.py").write_text(f"{program}work()\n{hurry}\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "app.py"], **pipes, text=True) as child:
        found = children_of(child, 2)
        assert child.stdout.readline() == "elsewhere\n"
        until(lambda: have_ended(found))
        assert process.without_noise("".join(child.communicate("\n"))) == ""
    assert child.returncode == 0 and cache.summary().entries >= 4


@pytest.mark.slow
@needs_fork
def test_a_daemon_process_has_workers(program):
    start = "p = m.get_context('fork').Process(target=work, daemon=True); p.start(); p.join()"
    assert process.run(f"{program}import multiprocessing as m; {start}") == "elsewhere"


@pytest.mark.slow
@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.frozen = True",
        "sys.executable = '/usr/bin/uwsgi'",
        "sys.executable = 'pythonservice.exe'",
        "sys.executable = sys._base_executable = '/missing/python'",
        "from nxrt.system import machine; machine.spare_bytes = lambda: 100 << 20",
        "from nxrt.jit import sources; sources._toolchain = lambda: b'before an upgrade'",
    ],
)
def test_where_workers_cannot_serve_the_process_compiles(program, obstacle):
    assert process.run(f"{program}{obstacle}\nwork()", NXRT_COMPILE_WORKERS="") == "here"


@pytest.mark.slow
@only_on_windows("only there is a venv's Python a launcher, and has a twin with no console")
def test_under_a_venvs_pythonw(program, tmp_path):
    venv.create(tmp_path / "é 模", system_site_packages=True)
    ending = "work()\nsys.exit(8 if 'numba' in sys.modules else 7)"
    (tmp_path / "app.py").write_text(f"{program}sys.stdout = sys.stderr = None\n{ending}", "utf-8")
    assert subprocess.call([tmp_path / "é 模/Scripts/pythonw.exe", tmp_path / "app.py"]) == 7


@pytest.mark.slow
@only_on_windows("it sends a console's event")
def test_ctrl_c_in_the_console_spares_the_workers_and_ends_a_wait_for_them(program):
    program += textwrap.dedent("""
        import ctypes, signal, threading
        from nxrt.jit import workers
        console, result = ctypes.windll.kernel32, workers.result
        console.SetConsoleCtrlHandler(None, False)  # A test runner may have set it aside.
        def press_and_wait(symbol):
            workers.result = result
            threading.Timer(0.2, console.GenerateConsoleCtrlEvent, [0, 0]).start()
            return result(symbol)
        for handler in signal.default_int_handler, lambda *_: print("handled"):
            signal.signal(signal.SIGINT, handler)
            workers.result = press_and_wait
            try:
                work()
            except KeyboardInterrupt:
                print("interrupted")
    """)
    command, own_console = [sys.executable, "-c", program], subprocess.CREATE_NO_WINDOW
    output = subprocess.check_output(command, text=True, creationflags=own_console, timeout=300)
    assert output.split() == ["interrupted", "handled", "elsewhere"]


@pytest.mark.slow
@only_on_linux("elsewhere, every test takes that way")
def test_workers_that_neither_fork_nor_have_prctl_die_with_their_parent():
    child = process.start("""
        import os, time
        from nxrt.system import workers
        workers._SHARE_ONE_START = False
        main = "import time; from nxrt.system import processes as p, workers as w; "
        main += "p.IS_LINUX = False; w.become_worker(); w.own_pipe().send(1); time.sleep(900)"
        group = workers.Workers(["-c", main], 2, os.environ)
        print([pipe.recv() for pipe in group.pipes], len(group.processes), flush=True)
        time.sleep(900)
    """)
    with child:
        assert child.stdout.readline() == "[1, 1] 2\n"
        found = children_of(child, 2)
        found[0].suspend()
        child.kill()
    until(lambda: have_ended(found))


@pytest.mark.slow
def test_the_process_takes_over_from_a_killed_worker(program):
    child = process.start(f"{program}work()")
    children_of(child, 1)[0].kill()
    assert process.finish(child) == "here"


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2], ids=["starting", "compiling"])
def test_workers_die_with_their_parent(program, count):
    child = process.start(f"{program}work()")
    found = children_of(child, count)
    found[-1].suspend()  # It cannot notice a closed pipe.
    child.kill()
    child.communicate()
    until(lambda: have_ended(found))
    assert process.run(f"{program}work()") == "elsewhere"


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_and_the_next_session_has_new_ones(program, tmp_path):
    child = process.start(
        program
        + textwrap.dedent("""
        import os, signal, time
        from nxrt.jit import workers
        signal.signal(signal.SIGINT, signal.default_int_handler)
        workers.IDLE_SECONDS, result = 1e6, workers.result
        def interrupt(*arguments):
            raise KeyboardInterrupt
        def interrupted(symbol):
            workers.result = result
            workers._jobs[symbol].is_done.wait = interrupt
            return result(symbol)
        workers.result = interrupted
        try:
            work()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.01)
        work()
        """),
        GO=tmp_path / "go",
    )
    assert child.stdout.readline() == "interrupted\n"
    until(lambda: have_ended(children_of(child, 0)))
    (tmp_path / "go").touch()
    assert process.finish(child) == "elsewhere"


@pytest.mark.slow
@pytest.mark.parametrize("count", ["0", "2"])
def test_servers_that_start_together_compile_each_kernel_once(program, count):
    spy = "from nxrt.jit import store; write = store.write\n"
    spy += "store.write = lambda name, code: (print(name), write(name, code))\n"
    children = [process.start(f"{program}{spy}work()", NXRT_COMPILE_WORKERS=count) for _ in "1234"]
    lines = [line for child in children for line in process.finish(child).split()]
    symbols = [line for line in lines if line.startswith("nxrt_")]
    assert len(symbols) == len(set(symbols)) >= 4


def test_a_stopped_process_does_not_hold_a_kernel_for_ever(program, monkeypatch):
    symbol = cache.symbol_of(KERNEL, target.host())
    holder = process.start(f"""
        import time; from nxrt.jit import store
        print(store.claim({symbol!r}), flush=True); time.sleep(900)
    """)
    try:
        assert holder.stdout.readline() == "True\n"
        assert not store.claim(symbol)
        monkeypatch.setattr(store, "_PATIENCE_SECONDS", 0.05)
        monkeypatch.setattr(store, "_is_patient", True)
        assert cache.object_code(KERNEL, target.host()) == store.read(symbol)
    finally:
        holder.kill()
        holder.communicate()
    assert store.claim(symbol)
    store.release(symbol)


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": "5"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"memory.max": str(700 << 20), "memory.current": str(100 << 20)}, 2),
        ("0::/", {"memory.max": "10", "memory.current": "20"}, 0),
        ("2:cpu,x:/c", {"cpu,x/cpu.cfs_quota_us": "200", "cpu,x/cpu.cfs_period_us": "100"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("4:memory:/", {f"memory/memory.{x}_in_bytes": "9" for x in ("limit", "usage")}, 0),
    ],
)
def test_a_containers_limits_bound_the_workers(tmp_path, monkeypatch, own, files, expected):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=9 << 30))
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 64)  # macOS has no affinity.
    monkeypatch.delenv(workers.COUNT_VARIABLE, raising=False)
    assert workers._worker_count() == expected


def test_a_bad_count_is_named(monkeypatch):
    monkeypatch.setenv(workers.COUNT_VARIABLE, "many")
    with pytest.raises(NxrtError, match="NXRT_COMPILE_WORKERS is 'many'"):
        workers._worker_count()
