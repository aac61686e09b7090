"""The ends of registrations and of the process."""

import onnxruntime as ort
import pytest

import nxrt
from tests.abi import process
from tests.abi.process import isolated
from tests.reliability.models import VARYING, check_three_parts, check_varying, three_parts
from tests.support import nxrt_session


@isolated
def test_sessions_run_and_build_variants_after_unregistration():
    sessions = []
    for cycle in range(30):
        sessions.append(three_parts())
        varying = nxrt_session(VARYING)
        nxrt.unregister()
        assert nxrt.get_ep_name() not in [device.ep_name for device in ort.get_ep_devices()]
        check_varying(varying, cycle % 3)
        for session in sessions:
            check_three_parts(session)
        del sessions[:-2]


def test_exit_with_live_sessions(tmp_path):
    output = process.run(f"""
        import atexit, builtins, threading, time
        from tests.reliability.models import *
        from tests.support import nxrt_session
        atexit.register(lambda: print(check_three_parts(three_parts())))
        in_main, builtins.in_builtins, in_cycle = three_parts(), three_parts(), three_parts()
        in_cycle.cycle = in_cycle
        options = session_options()
        options.enable_profiling, options.profile_file_prefix = True, {str(tmp_path / "p")!r}
        profiled = three_parts(options)
        for session in (in_main, in_builtins, in_cycle, profiled):
            check_three_parts(session)
        threading.Thread(target=lambda held=three_parts(): time.sleep(999), daemon=True).start()
        endless = None, loop_feeds(10**15)
        threading.Thread(target=nxrt_session(LOOP).run, args=endless, daemon=True).start()
        time.sleep(0.2)
    """)
    assert output == "None"


@pytest.mark.parametrize("work", ["three_parts()", "check_varying(varying, 1)"])
def test_exit_while_a_daemon_thread_compiles(work):
    process.run(f"""
        import threading, time
        from nxrt.compiler import pipeline
        from tests.reliability.models import *
        from tests.support import nxrt_session
        varying, is_inside = nxrt_session(VARYING), threading.Event()
        def plan_for_ever(*arguments):
            is_inside.set()
            while True:
                time.sleep(0.001)
        pipeline.plan_for_cpu = plan_for_ever
        threading.Thread(target=lambda: {work}, daemon=True).start()
        is_inside.wait()
    """)
