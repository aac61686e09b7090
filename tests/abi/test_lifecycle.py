"""Failures in callbacks, and the ends of sessions, registrations and the process."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.abi import api, guard
from nxrt.errors import NxrtError
from nxrt.system.memory import resident_bytes
from tests.abi import fake, process
from tests.abi.process import isolated
from tests.platforms.marks import only_on_linux


def failing(method, error):
    def fail(*arguments):
        raise error

    return type("Failing", (fake.FakeProvider,), {method: fail})


@isolated
def test_a_failure_in_any_step_stops_even_a_plain_session():
    for method in ("__init__", "claim", "compile"):
        fake.install(failing(method, NxrtError("no luck with \udcff\0 today")))
        with pytest.raises(Fail, match=r"FAIL : no luck with \\udcff\\0 today$"):
            fake.plain_session(fake.NEGATE)
        fake.install(failing(method, ZeroDivisionError("a bug")))
        with pytest.raises(Fail, match=r"(?s)internal error.*ZeroDivisionError: a bug.*Traceback"):
            fake.plain_session(fake.NEGATE)


@isolated
def test_a_provider_that_breaks_the_protocol_is_reported():
    for method, result in [
        ("claim", [[0], [0]]),
        ("claim", [[]]),
        ("claim", [[-1]]),
        ("compile", []),
    ]:
        fake.install(type("Wrong", (fake.FakeProvider,), {method: lambda *_, r=result: r}))
        with pytest.raises(Fail, match="internal error"):
            fake.plain_session(fake.NEGATE)


@isolated
def test_a_failed_run_leaves_the_session_on_nxrt():
    errors = [NxrtError("bad input")]

    class FailsOnce(fake.FakeProvider):
        @staticmethod
        def before_run():
            if errors:
                raise errors.pop()

    fake.install(FailsOnce)
    session = fake.plain_session(fake.NEGATE)
    with pytest.raises(Fail, match="bad input"):
        fake.negates(session)
    assert fake.negates(session)
    assert session.get_providers()[0] == nxrt.get_ep_name()


@isolated
def test_a_dead_session_frees_its_objects_without_the_garbage_collector():
    references, logs = [], []

    class Watched(fake.FakeProvider):
        def compile(self, graphs):
            results = super().compile(graphs)
            references.extend(map(weakref.ref, [self, *results]))
            logs.append(self.log)
            return results

    fake.install(Watched)
    gc.disable()
    session = nxrt.session(fake.NEGATE)
    assert [bool(reference()) for reference in references] == [True, True]
    del session
    assert [reference() for reference in references] == [None, None]
    logs[0]("ORT's logger is gone")


@only_on_linux("only glibc can be told to give back the pages that ORT has freed")
@isolated
def test_weights_are_resident_once_after_loading():
    count, length = 400, 25_000
    nodes = " ".join(f"v{i + 1} = Add(v{i}, w{i})" for i in range(count))
    model = fake.parse(f"g (float[{length}] v0) => (float[{length}] v{count}) {{ {nodes} }}")
    for i in range(count):
        weights = np.full(length, i + 1, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{i}"))
    data = model.SerializeToString()
    fake.install()
    nxrt.session(fake.NEGATE)
    before = resident_bytes()
    session = nxrt.session(data, strict=True)
    assert resident_bytes() - before < 1.5 * len(data)
    assert session.get_providers()[0] == nxrt.get_ep_name()


@isolated
def test_sessions_outlive_unregistration():
    fake.install()
    sessions = []
    for _ in range(25):
        sessions.append(nxrt.session(fake.NEGATE, strict=True))
        nxrt.unregister()
        assert nxrt.get_ep_name() not in [device.ep_name for device in ort.get_ep_devices()]
        assert all(map(fake.negates, sessions))
        del sessions[:-3]


@isolated
def test_sessions_are_created_on_many_threads():
    fake.install()
    with ThreadPoolExecutor(4) as pool:
        sessions = pool.map(lambda _: nxrt.session(fake.NEGATE, strict=True), range(24))
        assert all(pool.map(fake.negates, sessions))


def test_exit_with_live_sessions():
    output = process.run("""
        import atexit, builtins, nxrt, threading, time
        from tests.abi import fake
        fake.install()
        def session():
            return nxrt.session(fake.NEGATE, strict=True)
        atexit.register(lambda: print(fake.negates(session())))
        in_main = session()
        builtins.in_builtins = session()
        in_cycle = session()
        in_cycle.cycle = in_cycle
        threading.Thread(target=lambda held=session(): time.sleep(999), daemon=True).start()
    """)
    assert output == "True"


@isolated
def test_an_old_ort_is_refused():
    ort.__version__, version = "1.23.2", ort.__version__
    with pytest.raises(NxrtError, match=r"needs ONNX Runtime 1\.24 or newer, and this is 1\.23\.2"):
        nxrt.register()
    api.API_VERSION = 999
    with pytest.raises(Fail, match=rf"needs ONNX Runtime 1\.999 or newer, and this is {version}"):
        ort.register_execution_provider_library("old", nxrt.get_library_path())


def test_a_node_of_an_earlier_provider_is_marked():
    # Bodies show this too, but there the earlier provider is nxrt itself.
    output = process.run("""
        import nxrt, onnxruntime as ort
        from tests.abi import fake
        class Printer(fake.FakeProvider):
            def claim(self, graph):
                print(graph.nodes[0].assigned_to)
                return super().claim(graph)
        fake.install(Printer)
        options = ort.SessionOptions()
        options.add_provider_for_devices(ort.get_ep_devices()[:1], {})
        assert fake.negates(fake.plain_session(fake.NEGATE, options))
    """)
    assert output == "CPUExecutionProvider"


def test_native_code_can_use_a_status_callback_and_ort_functions():
    def check(first, second):
        if first:
            raise NxrtError(f"{first} {second}")
        return "ignored"

    nxrt.register()
    callback = guard.status_callback(check, 2)
    call = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(callback.address)
    assert call(0, 0) is None
    status = call(2**63, 0)
    assert api.ort.GetErrorMessage(status) == f"{2**63} 0".encode()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(api.function_address("ReleaseStatus"))(status)


def test_the_log_is_orts(capfd):
    class Talker(fake.FakeProvider):
        def claim(self, graph):
            self.log("a line from the provider")
            return super().claim(graph)

    options = ort.SessionOptions()
    with fake.installed(Talker):
        for level, is_shown in [(2, False), (1, True)]:
            options.log_severity_level = level
            nxrt.session(fake.NEGATE, options)
            log = process.without_noise(capfd.readouterr().err)
            assert ("a line from the provider" in log) == is_shown
