"""`start="background"`: a session answers on ORT, and moves to nxrt between two runs."""

import gc
import json
import logging
import os
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nxrt
from nxrt.ep import background, provider
from nxrt.errors import NxrtError
from nxrt.options import OptionError
from tests.abi import process
from tests.activation.support import (
    ANSWER,
    CPU,
    FEEDS,
    MODEL,
    NXRT,
    exec_command,
    recording,
    run,
    runners,
)
from tests.platforms.marks import needs_fork, not_on_windows
from tests.support import parse, recorded_plans

FED_AXES = parse("g (float[A, B] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }")


class Subclass(ort.InferenceSession):
    def __init__(self, *arguments):
        self.label = "mine"
        super().__init__(*arguments)


def by_session(model=MODEL, options=None):
    return nxrt.session(model, options or recording(), start="background")


def by_enable(model=MODEL, options=None):
    with nxrt.enable(start="background"):
        return Subclass(model, options or recording(), [CPU])


@pytest.fixture(params=[by_session, by_enable])
def create(request, monkeypatch):
    """Its sessions stay on ORT until they are waited for."""
    monkeypatch.setattr(background, "_is_held_back", lambda: True)
    return request.param


def warnings_in(caplog):
    return [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]


def test_a_session_answers_on_ort_and_then_on_nxrt(create, caplog):
    session = create()
    kind, [declared] = type(session), session.get_inputs()
    assert (runners(session), session.get_providers()) == ({CPU}, [CPU])
    assert nxrt.wait(session) is True
    assert (runners(session), session.get_providers()) == ({NXRT}, [NXRT, CPU])
    assert NXRT in session.get_provider_options()
    assert [(x.name, x.shape) for x in (declared, *session.get_inputs())] == [("x", ["N"])] * 2
    assert (type(session), session.get_modelmeta().graph_name) == (kind, "g")
    assert nxrt.wait(session) and warnings_in(caplog) == []


@pytest.mark.parametrize("runs_first", [True, False])
def test_it_moves_with_nobody_waiting(runs_first, monkeypatch):
    monkeypatch.setattr(background, "_AFTER_LOAD_SECONDS", 1e6 if runs_first else 0.05)
    session = by_session()
    if runs_first:
        assert background._is_held_back() and runners(session) == {CPU}
    assert session._sess._is_over.wait(600)
    assert runners(session) == {NXRT}


def test_concurrent_runs_go_on_through_the_switch(create):
    session, answers, stop = create(), [], threading.Event()

    def keep_running():
        bound = session.io_binding()
        bound.bind_cpu_input("x", FEEDS["x"])
        bound.bind_output("y")
        while not stop.wait(0.001):
            session.run_with_iobinding(bound)
            answers.extend([*session.run(None, FEEDS), *bound.copy_outputs_to_cpu()])
        finished.append(True)

    finished, threads = [], [threading.Thread(target=keep_running) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        assert nxrt.wait(session)
        time.sleep(0.02)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert len(finished) == 3 and {tuple(x) for x in answers} == {tuple(ANSWER)}


def test_a_binding_from_before_the_switch_runs_on_nxrt(create):
    session, y = create(FED_AXES.SerializeToString()), np.zeros((2, 1), np.float32)
    bound = session.io_binding()
    bound.bind_cpu_input("axes", np.array([1]))
    bound.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    assert nxrt.wait(session)
    gc.collect()
    bound.bind_cpu_input("x", np.float32([[1, 2], [3, 4]]))
    with recorded_plans() as plans:
        session.run_with_iobinding(bound)
    assert (y.tolist(), len(plans)) == ([[3], [7]], 1)


def test_the_first_runs_variant_is_built_before_the_switch(create):
    session = create(FED_AXES.SerializeToString())
    feeds = {"x": np.float32([[1, 2], [3, 4]]), "axes": np.array([1])}
    session.run(None, feeds)
    feeds["axes"][0] = 7  # The caller may reuse its buffers.
    assert nxrt.wait(session)
    with recorded_plans() as plans:
        assert session.run(None, feeds | {"axes": np.array([1])})[0].tolist() == [[3], [7]]
    assert plans == []


def test_run_async_works_on_both_sides(create):
    options, results, done = recording(), [], threading.Semaphore(0)
    options.intra_op_num_threads = 2

    def finish(outputs, data, error):
        results.append(error or outputs[0].tolist())
        done.release()

    session = create(MODEL, options)
    session.run_async(None, FEEDS, finish, None)
    assert nxrt.wait(session)
    session.run_async(None, FEEDS, finish, None)
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert results == [ANSWER, ANSWER]


def test_a_failed_compile_leaves_ort_running_with_one_warning(create, caplog, monkeypatch):
    def fail(*arguments):
        raise NxrtError(f"no luck in {create.__name__}")

    monkeypatch.setattr(provider.Provider, "compile", fail)
    session = create()
    assert not nxrt.wait(session) and not nxrt.wait(session)
    assert (runners(session), session.get_providers()) == ({CPU}, [CPU])
    [warning] = warnings_in(caplog)
    assert "to ORT" in warning and "no luck" in warning


def test_strict_gives_its_reason_in_the_warning(caplog):
    model = parse("g (float[N] x) => (int64[1, ?] y) { y = NonZero(x) }")
    session = nxrt.session(model, strict=True, exclude_ops="NonZero", start="background")
    assert not nxrt.wait(session)
    assert session.run(None, FEEDS)[0].tolist() == [[0, 1]]
    assert "exclude_ops" in warnings_in(caplog)[0]


def test_wait_can_time_out(create):
    session = create()
    with background._building.lock:
        assert nxrt.wait(session, timeout=0.01) is False
    assert nxrt.wait(session)


def test_a_later_change_of_folder_or_options_has_no_effect(create, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(MODEL)
    session = create("m.onnx", options := recording())
    monkeypatch.chdir(tmp_path.parent)
    options.intra_op_num_threads = 5
    assert nxrt.wait(session) and runners(session) == {NXRT}
    assert session.get_session_options().intra_op_num_threads == 0


MAPPED = pytest.param("m.data", marks=not_on_windows("a file that ORT maps cannot be replaced"))


@pytest.mark.parametrize("replaced", ["m.onnx", MAPPED, "unrelated"])
def test_it_never_moves_to_another_model(create, replaced, tmp_path, caplog):
    def save(folder, value):
        folder.mkdir()
        model = parse("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([value] * 2))
        external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
        onnx.save(model, folder / "m.onnx", **external)
        (folder / "unrelated").touch()

    save(tmp_path / "old", 2)
    session = create(str(tmp_path / "old/m.onnx"))
    time.sleep(0.02)  # Files are stamped by a coarse clock.
    save(tmp_path / "new", 3)
    os.replace(tmp_path / "new" / replaced, tmp_path / "old" / replaced)
    assert nxrt.wait(session) == (replaced == "unrelated")
    assert session.run(None, FEEDS)[0].tolist() == [2, -4]
    assert ["was changed" in x for x in warnings_in(caplog)] == [True] * (replaced != "unrelated")


def test_each_native_session_is_freed_without_a_collection(create):
    gc.disable()
    try:
        dropped, session = create(), create()
        natives = [weakref.ref(each._sess.native) for each in (dropped, session)]
        is_over = dropped._sess._is_over
        del dropped
        assert is_over.wait(60) and natives[0]() is None
        assert runners(session) == {CPU} and nxrt.wait(session)
        assert natives[1]() is None
        last = weakref.ref(session._sess.native)
        del session
        for thread in threading.enumerate():
            if thread.name == "nxrt":
                thread.join(1)
        assert last() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:Specified")
def test_set_providers_is_not_undone(create):
    session = create()
    switch = session._sess
    session.set_providers([CPU])
    switch.wait(None)
    assert (runners(session), session.get_providers()) == ({CPU}, [CPU])


def test_a_session_that_profiles_starts_on_nxrt(create, tmp_path):
    options = recording()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = create(MODEL, options)
    assert runners(session) == {NXRT}
    assert NXRT in json.dumps(json.loads(Path(session.end_profiling()).read_text()))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_compiled_model_starts_on_nxrt(create, tmp_path, capfd):
    path, *_ = nxrt.compile(MODEL, tmp_path / "compiled.onnx")
    assert runners(create(str(path))) == {NXRT}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("domain", "op_type"), [("my.ops", "Twice"), ("", "Neg")])
def test_a_model_with_a_users_op_starts_on_nxrt(create, domain, op_type):
    @nxrt.elementwise(domain, op_type)
    def twice(x):
        return x + x

    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.graph.node[0].domain, model.graph.node[0].op_type = domain, op_type
    model.opset_import.add(domain="my.ops", version=1)
    try:
        assert create(model.SerializeToString()).run(None, FEEDS)[0].tolist() == [2, -4]
    finally:
        twice.unregister()


def test_bad_arguments_are_errors_at_once(create):
    with pytest.raises(Exception, match="NO_SUCHFILE"):
        create("missing.onnx")
    for call in nxrt.enable, lambda start: nxrt.session(MODEL, start=start):
        with pytest.raises(OptionError, match="valid values: blocking, background"):
            call(start="later")
    with pytest.raises(TypeError, match="InferenceSession"):
        nxrt.wait("model.onnx")
    assert nxrt.wait(nxrt.session(MODEL)) and not nxrt.wait(ort.InferenceSession(MODEL))


def test_exec_passes_it_on_and_reports_both_outcomes(tmp_path):
    for name in "awaited", "early":
        (tmp_path / name).write_bytes(MODEL)
    code = f"""if True:
        from tests.activation.support import *
        nxrt.ep.background._is_held_back = lambda: True
        paths = {str(tmp_path / "awaited")!r}, {str(tmp_path / "early")!r}
        awaited, early = (ort.InferenceSession(path, recording(), [CPU]) for path in paths)
        print(runners(awaited) == runners(early) == {{CPU}}, nxrt.wait(awaited))
    """
    python = exec_command()[0]
    done = run(exec_command("-o", "start=background", "--report", "--", python, "-c", code))
    assert done.stdout.split() == ["True", "True"]
    assert "100%" in done.stderr and "it ended before nxrt was ready" in done.stderr
    assert "valid values" in run(exec_command("-o", "start=soon", "--", "true"), status=2).stderr


def test_the_first_result_needs_no_part_of_the_compiler():
    output = process.run("""
        import sys
        from tests.activation.support import *
        import nxrt.ep.background
        nxrt.ep.background._AFTER_LOAD_SECONDS = nxrt.ep.background._AFTER_FIRST_RUN_SECONDS = 1e6
        runners(nxrt.session(MODEL, recording(), start="background"))
        nxrt.enable(start="background")
        print(*new_session_runners(), "nxrt.ep.cpu" in sys.modules)
    """)
    assert output == f"{CPU} False"


def test_exit_does_not_wait_for_the_compiler():
    output = process.run("""
        import atexit, threading, time
        atexit.register(lambda: print(nxrt.wait(session), *runners(session)))
        from nxrt.compiler import pipeline
        from tests.activation.support import *
        is_inside = threading.Event()
        def plan_for_ever(*arguments):
            is_inside.set()
            while True:
                time.sleep(0.001)
        pipeline.compile_for_cpu = plan_for_ever
        from nxrt.epcontext import plan_cache
        plan_cache.cached = lambda unit, plan: plan()
        session = nxrt.session(MODEL, recording(), start="background")
        nxrt.wait(session, 0)
        is_inside.wait()
    """)
    assert output == f"False {CPU}"


@pytest.mark.slow
def test_exit_at_any_moment_is_clean_and_keeps_finished_kernels(tmp_path):
    code = """
        import os, time
        from tests.activation.support import *
        session = nxrt.session(MODEL, recording(), start="background")
        nxrt.wait(session, {})
    """
    for seconds in 0, 0.01, 0.03, 0.1, 0.3, 0.8:
        process.run(code.format(seconds), NXRT_CACHE_DIR=tmp_path)
    code += """
        from nxrt.system.files import cache_folder
        while not any(cache_folder().glob("kernels/nxrt_*")):
            time.sleep(0.01)
    """
    process.run(code.format(0), NXRT_CACHE_DIR=tmp_path)
    assert list(tmp_path.glob("kernels/nxrt_*"))


@pytest.mark.slow
@needs_fork
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_forked_child_moves_to_nxrt_too(has_begun):
    process.run(f"""
        import os
        from tests.activation.support import *
        session = nxrt.session(MODEL, recording(), start="background")
        if {has_begun}:
            nxrt.wait(session, 0.02)
        if not (child := os.fork()):
            runners(session)
            os._exit(0 if nxrt.wait(session) and runners(session) == {{NXRT}} else 1)
        assert nxrt.wait(session) and runners(session) == {{NXRT}}
        assert os.waitpid(child, 0)[1] == 0
    """)
