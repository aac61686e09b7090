"""`nxrt.enable`, against each way in which packages create and use sessions."""

import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import ModuleType
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession
from onnxruntime.capi import _pybind_state

import nxrt
from nxrt.activation import outcomes
from nxrt.ep import sessions
from nxrt.ep.ort_options import config_entry
from nxrt.ep.provider import Provider
from nxrt.errors import NxrtError
from nxrt.options import OptionError
from tests.abi.process import isolated, run
from tests.activation.support import (
    ANSWER,
    AZURE,
    CPU,
    FEEDS,
    MODEL,
    NXRT,
    new_session_runners,
    recording,
    runners,
)
from tests.platforms.marks import needs_fork, only_on_windows
from tests.support import parse


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    nxrt.disable()
    nxrt.unregister()
    outcomes._warnings.clear()


class Picklable(InferenceSession):
    """Defined before nxrt is on, as in insightface."""

    def __init__(self, model):
        super().__init__(model, recording(), providers=[CPU])
        self.model = model

    def __getstate__(self):
        return self.model

    def __setstate__(self, model):
        self.__init__(model)


def held(*names):
    options = recording()
    for name in names:
        options.add_provider(name, {})
    return options


def by_device():
    options = recording()
    options.add_provider_for_devices([x for x in ort.get_ep_devices() if x.ep_name == CPU], {})
    return options


def by_policy():
    options = recording()
    options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    return options


@pytest.mark.parametrize(
    ("providers", "provider_options", "expected"),
    [
        (None, None, [NXRT, CPU]),
        ([], None, [NXRT, CPU]),
        ((CPU,), None, [NXRT, CPU]),
        ([(CPU, {"arena_extend_strategy": "kSameAsRequested"})], None, [NXRT, CPU]),
        ([AZURE, CPU], [{}, {}], [AZURE, NXRT, CPU]),
        ([AZURE], None, [AZURE, NXRT, CPU]),
        ([CPU, AZURE], None, [NXRT, CPU, AZURE]),
        ([NXRT, AZURE, CPU], None, [NXRT, AZURE, CPU]),
    ],
)
def test_nxrt_comes_just_ahead_of_the_cpu(providers, provider_options, expected, caplog):
    nxrt.enable()
    before = repr((providers, provider_options))
    session = InferenceSession(MODEL, recording(), providers, provider_options)
    assert (runners(session), session.get_providers()) == ({NXRT}, expected)
    assert (repr((providers, provider_options)), caplog.messages) == (before, [])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: held(CPU), [NXRT, CPU]),
        (lambda: held(AZURE), [AZURE, NXRT, CPU]),
        (lambda: held(AZURE, CPU), [AZURE, NXRT, CPU]),
        (lambda: held(CPU, AZURE), [NXRT, CPU, AZURE]),
        (by_device, [NXRT, CPU]),
        (by_policy, [NXRT, CPU]),
    ],
)
def test_providers_that_the_options_hold_keep_their_places(make, expected, caplog):
    options = make()
    before = InferenceSession(MODEL, options).get_providers()
    with nxrt.enable():
        for _ in range(2):
            session = InferenceSession(MODEL, options)
            assert (runners(session), session.get_providers()) == ({NXRT}, expected)
    assert (InferenceSession(MODEL, options).get_providers(), caplog.messages) == (before, [])


def test_all_available_providers_whether_or_not_nxrt_is_registered(caplog):
    nxrt.enable()
    for _ in range(2):
        # On macOS, Core ML would take the model first.
        names = [x for x in ort.get_available_providers() if x != "CoreMLExecutionProvider"]
        session = InferenceSession(MODEL, recording(), names)
        assert (runners(session), session.get_providers()) == ({NXRT}, [AZURE, NXRT, CPU])
        nxrt.register()
    assert caplog.messages == []


def test_a_provider_that_this_ort_lacks_is_skipped_as_ort_skips_it(caplog):
    nxrt.enable()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = InferenceSession(MODEL, recording(), ["CUDAExecutionProvider", CPU])
    assert runners(session) == {NXRT}
    with pytest.warns(UserWarning, match="NoSuchProvider"):
        assert runners(InferenceSession(MODEL, recording(), ["NoSuchProvider"])) == {NXRT}
    assert caplog.messages == []


def test_set_providers_also_with_the_list_that_the_session_gave():
    earlier = InferenceSession(MODEL, recording(), [CPU])
    nxrt.enable()
    assert runners(earlier) == {CPU}
    earlier.set_providers([CPU])
    assert runners(earlier) == {NXRT}
    earlier.set_providers(earlier.get_providers())
    assert (runners(earlier), earlier.get_providers()) == ({NXRT}, [NXRT, CPU])
    assert runners(InferenceSession(MODEL, earlier.get_session_options())) == {NXRT}
    nxrt.disable()
    earlier.set_providers([CPU])
    assert runners(earlier) == {CPU}


def test_an_earlier_subclass_that_pickles(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    plain = vars(Picklable(MODEL)).keys()
    nxrt.enable()
    session = pickle.loads(pickle.dumps(Picklable(tmp_path / "m.onnx")))
    assert (type(session), runners(session), vars(session).keys()) == (Picklable, {NXRT}, plain)


def test_the_packages_options_hold_and_do_not_change(tmp_path):
    options = recording()
    options.intra_op_num_threads, options.logid = 3, "mine"
    options.add_free_dimension_override_by_name("N", 2)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    with nxrt.enable(claim="all"):
        for _ in range(2):
            session = InferenceSession(MODEL, options, [CPU])
            assert (runners(session), session.get_inputs()[0].shape) == ({NXRT}, [2])
    for each in options, session.get_session_options():
        assert (each.intra_op_num_threads, each.logid) == (3, "mine")
        assert len(onnx.load(each.optimized_model_filepath).graph.node) == 2
    assert not options.has_providers()
    assert config_entry(options, f"ep.{NXRT.lower()}.claim") is None
    assert runners(InferenceSession(MODEL, options)) == {CPU}


def test_shared_initializers_and_a_ban_on_the_cpu_provider_hold():
    model = parse("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=np.float32([1, 1]))
    options, weights = recording(), ort.OrtValue.ortvalue_from_numpy(np.float32([0, -1]))
    options.add_initializer("w", weights)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    nxrt.enable()
    assert runners(InferenceSession(model.SerializeToString(), options)) == {NXRT}


def test_options_and_nesting_and_undoing():
    def state():
        return dict(vars(InferenceSession)), dict(vars(_pybind_state)), list(sys.meta_path)

    before = state()
    with pytest.raises(OptionError, match="unknown provider option 'speed'"):
        nxrt.enable(speed=11)
    assert new_session_runners() == {CPU}
    with nxrt.enable():
        kept = InferenceSession(MODEL, recording())
        with nxrt.enable(include_ops=["Neg"]):
            assert new_session_runners() == {NXRT, CPU}
        assert new_session_runners() == {NXRT}
    assert (new_session_runners(), runners(kept), state()) == ({CPU}, {NXRT}, before)
    nxrt.enable()
    nxrt.enable()
    assert InferenceSession(MODEL).get_providers() == [NXRT, CPU]
    nxrt.disable()
    nxrt.disable()
    assert (new_session_runners(), state()) == ({CPU}, before)
    assert NXRT not in ort.get_available_providers()


def test_threads_that_share_options_and_leave_their_blocks_in_any_order():
    options, barrier = recording(), threading.Barrier(4)

    def work(_):
        barrier.wait()
        found = set()
        for _ in range(5):
            with nxrt.enable():
                found |= runners(InferenceSession(MODEL, options, [CPU]))
        return found

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{NXRT}] * 4
    assert new_session_runners() == {CPU}


def test_the_tools_still_compare_with_ort():
    nxrt.enable(exclude_ops="Neg")
    assert runners(sessions.reference_session(MODEL, recording())) == {CPU}
    assert runners(nxrt.session(MODEL, recording())) == {NXRT}


def test_a_session_is_freed_when_it_is_dropped():
    nxrt.enable()
    gc.disable()
    try:
        session = InferenceSession(MODEL, recording())
        assert runners(session) == {NXRT}
        native = weakref.ref(session._sess)
        del session
        assert native() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["__init__", "claim", "compile"])
def test_a_model_that_nxrt_cannot_serve_runs_on_ort_with_one_warning(method, caplog, capfd):
    nxrt.enable()
    with mock.patch.object(Provider, method, side_effect=NxrtError("the disk is on fire")):
        assert [new_session_runners() for _ in range(2)] == [{CPU}] * 2
    [message] = caplog.messages
    assert "the disk is on fire" in message
    assert capfd.readouterr() == ("", "")
    assert new_session_runners() == {NXRT}


@isolated
def test_ctrl_c_is_no_cause_to_fall_back():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    nxrt.enable()
    interrupt = mock.patch.object(
        Provider, "compile", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with interrupt, pytest.raises(KeyboardInterrupt):
        InferenceSession(MODEL)
    assert (new_session_runners(), outcomes._warnings) == ({NXRT}, {})


def test_a_release_that_its_adapter_does_not_fit_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", ModuleType("onnxruntime_genai"))
    nxrt.enable()
    sys.modules.pop("nxrt.activation.genai")
    assert new_session_runners() == {NXRT}
    assert ["onnxruntime_genai" in message for message in caplog.messages] == [True]


def test_a_session_that_writes_a_compiled_model_is_left_to_ort(tmp_path, caplog):
    options = recording()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(tmp_path / "c.onnx"))
    nxrt.enable()
    assert runners(InferenceSession(MODEL, options)) == {CPU}
    assert ["compiled model" in message for message in caplog.messages] == [True]


def test_orts_own_errors_stay_as_they_are(caplog):
    def errors():
        for arguments in [(b"no model",), ("missing.onnx",), (MODEL, None, [3])]:
            with pytest.raises(Exception) as caught:
                InferenceSession(*arguments, enable_fallback=0)
            yield caught.type, str(caught.value), caught.value.__context__

    before = list(errors())
    nxrt.enable()
    assert (list(errors()), caplog.messages) == (before, [])


def through_binding(session, x):
    bound = session.io_binding()
    bound.bind_cpu_input("x", x)
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    return bound.copy_outputs_to_cpu()[0]


def through_values(session, x):
    return session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy()


@pytest.mark.parametrize(
    "call", [lambda session, x: session.run(None, {"x": x})[0], through_binding, through_values]
)
def test_a_run_that_fails_only_on_nxrt_moves_to_ort(call, caplog):
    # The plan depends on the value of `axes`, so it is made during the first run.
    text = "g (int64[1] x) => (float[] y) { y = ReduceSum<keepdims = 0>(w, x) }"
    model = parse(text, w=np.float32([[1, 2], [3, 4]])).SerializeToString()
    with nxrt.enable(claim="all"):
        session = InferenceSession(model)
    assert session.get_providers() == [NXRT, CPU]
    with mock.patch("nxrt.ep.variants.Partition._plan_for", side_effect=NxrtError("no plan")):
        assert [call(session, np.int64([axis])).tolist() for axis in (0, 1)] == [[4, 6], [3, 7]]
    assert ["no plan" in message for message in caplog.messages] == [True]
    assert session.get_providers() == [CPU]


def test_inputs_that_ort_refuses_too_leave_the_session_on_nxrt(caplog):
    text = "g (int64[1] x) => (float[1] y) { y = Gather(w, x) }"
    nxrt.enable()
    session = InferenceSession(parse(text, w=np.float32([5, 6])).SerializeToString())
    with pytest.raises(_pybind_state.InvalidArgument, match=NXRT):
        session.run(None, {"x": np.int64([9])})
    assert session.run(None, {"x": np.int64([1])})[0].tolist() == [6]
    assert (session.get_providers(), caplog.messages) == ([NXRT, CPU], [])


def test_run_async():
    nxrt.enable()
    options, answers, done = recording(), [], threading.Event()
    options.intra_op_num_threads = 2
    session = InferenceSession(MODEL, options)
    session.run_async(None, FEEDS, lambda y, *_: (answers.append(y[0].tolist()), done.set()), None)
    assert done.wait(60)
    assert (answers, runners(session)) == ([ANSWER], {NXRT})


def in_worker(method, function=new_session_runners, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


@only_on_windows("elsewhere, the next test spawns a worker too")
@isolated
def test_spawned_workers_follow_their_parent():
    with nxrt.enable(include_ops="Neg"):
        assert in_worker("spawn") == {NXRT, CPU}


@needs_fork
@isolated
def test_workers_follow_their_parent():
    # The fork server now runs already, and knows nothing of what follows.
    assert in_worker("forkserver") == {CPU}
    with nxrt.enable(include_ops="Neg"):
        assert in_worker("fork") == {NXRT, CPU}
        assert in_worker("forkserver", in_worker, "spawn") == {NXRT, CPU}
    assert in_worker("forkserver") == {CPU}


def test_importing_changes_nothing_and_enabling_imports_no_library():
    run("""
        import importlib.util, os, sys
        finders, environment = list(sys.meta_path), dict(os.environ)
        import nxrt
        assert (sys.meta_path, os.environ) == (finders, environment)
        nxrt.enable()
        assert not {"onnxruntime", "numba"} & sys.modules.keys() and os.environ == environment
        assert importlib.util.find_spec("onnxruntime").submodule_search_locations
        from onnxruntime.capi import onnxruntime_inference_collection
        from tests.activation.support import NXRT, new_session_runners
        assert new_session_runners() == {NXRT}
        assert type(sys.modules["onnxruntime"].__loader__).__name__ == "SourceFileLoader"
    """)


def test_a_patch_that_calls_nxrt_session_does_not_recurse():
    with mock.patch.object(ort, "InferenceSession", lambda m, o, *_, **__: nxrt.session(m, o)):
        assert new_session_runners() == {NXRT}


@isolated
def test_running_out_of_stack_is_no_keyboard_interrupt():
    def at_depth(depth):
        return at_depth(depth - 1) if depth else nxrt.session(MODEL, recording())

    assert runners(at_depth(0)) == {NXRT}
    failures = 0
    for room in range(80):
        try:
            at_depth(sys.getrecursionlimit() - room)
        except Exception:
            failures += 1
    assert failures
    assert runners(at_depth(0)) == {NXRT}
