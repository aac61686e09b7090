"""Ctrl-C at any point of creation, compilation or a run reaches the caller and spoils nothing."""

import gc
import inspect
import os
import signal
import sys
import threading

import onnxruntime as ort
import pytest

import nxrt
from nxrt.abi import guard, interrupts
from nxrt.ep import variants
from nxrt.system.threads import wait_for
from tests.abi import process
from tests.abi.fake import NEGATE
from tests.abi.process import isolated
from tests.reliability import models
from tests.reliability.models import LOOP, VARYING, check_three_parts, check_varying, three_parts
from tests.support import assert_close, nxrt_session, random

PACKAGE = os.path.dirname(nxrt.__file__)


def interrupted(work, position, within=PACKAGE):
    """Sends SIGINT at the given one of Python's checks for signals. Gives how many it passed.

    A profile function would also fire where the guard has removed the check, so that is left out.
    So are generators and finalizers: Python prints and drops what is raised while it frees objects.
    """
    count = 0

    def watch(frame, event, _):
        nonlocal count
        file = frame.f_code.co_filename
        is_guard = file in (guard.__file__, interrupts.__file__)
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event in ("call", "c_return") and file.startswith(within):
            count += not (is_guard or is_generator)
            if count == position:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    try:
        sys.setprofile(watch)
        _alive = work()
        assert not 0 < position <= count, f"the interrupt at {position} was lost"
    except KeyboardInterrupt:
        assert count == position
    finally:
        sys.setprofile(None)
        gc.enable()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return count


@isolated
def test_at_points_throughout_the_creation_of_a_session():
    for create, check in [(three_parts, check_three_parts), (models.in_body, models.check_in_body)]:
        check(create())
        total = interrupted(create, -1)
        for position in range(1, total - 200, total // 14):
            assert interrupted(create, position) == position
            check(create())


@isolated
def test_at_every_point_at_which_a_run_links_a_variant():
    variants.MAX_VARIANTS = 3
    session = nxrt_session(VARYING)

    def interrupted_at(position):
        for axis in (0, 1, 2, -1, -2):  # The variant for 1 is dropped again.
            check_varying(session, axis)
        return interrupted(lambda: check_varying(session, 1), position, variants.__file__)

    total = interrupted_at(-1)
    assert total > 10
    assert [interrupted_at(i + 1) for i in range(total + 1)] == [*range(1, total + 1), total]


@isolated
def test_a_native_run_ends_first():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session, options = nxrt_session(LOOP), ort.RunOptions()

    def interrupt_and_end():
        signal.raise_signal(signal.SIGINT)
        options.terminate = True

    timer = threading.Timer(0.2, interrupt_and_end)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        session.run(None, models.loop_feeds(10**10), options)
    assert_close(session.run(None, models.loop_feeds(3)), [-random(4)])


@isolated
def test_a_wait_for_another_thread_is_cut_short():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    never, done = threading.Event(), threading.Event()
    done.set()
    assert [wait_for(never, x) for x in (0, 0.01, 0.2)] == [False] * 3 and wait_for(done)
    # Windows runs the handler on a thread of its own.
    send = getattr(signal, "pthread_kill", lambda _, number: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, send, [threading.get_ident(), signal.SIGINT]).start()
        wait_for(never)


@pytest.mark.parametrize("module", ["llvmlite.binding.module", "nxrt.ops.linear", "numba.np.ufunc"])
def test_while_a_first_session_imports_the_compiler(module, tmp_path):
    """Python cannot import a large package again once it has been cut off halfway."""
    model = tmp_path / "model.onnx"
    model.write_bytes(NEGATE.SerializeToString())
    output = process.run(
        f"""
        import signal, sys, numpy, nxrt
        class Tripwire:
            def find_spec(name, *rest):
                if name == {module!r}:
                    sys.meta_path.remove(Tripwire)
                    signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Tripwire)
        try:
            nxrt.session({str(model)!r}, strict=True)
        except KeyboardInterrupt:
            print("interrupted")
        session = nxrt.session({str(model)!r}, strict=True)
        print(session.run(None, dict(x=numpy.ones(1, "f")))[0][0])
        """,
        NXRT_COMPILE_WORKERS=0,
        NXRT_CACHE_DIR=tmp_path / "cache",
    )
    assert output.split() == ["interrupted", "-1.0"]
