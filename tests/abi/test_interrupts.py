"""Ctrl-C reaches the caller, wherever in a callback Python raises it."""

import _thread
import ctypes
import itertools
import operator
import signal
import sys
import time

import onnxruntime as ort
import pytest

import nxrt
from nxrt.abi import guard
from nxrt.abi.interrupts import lazy_calls, without_entry_check
from tests.abi import fake
from tests.abi.process import isolated


def interrupt_before(armed):
    """Makes a SIGINT arrive in native code, just before a callback whose name is in `armed`."""
    guarded, seen = guard.guarded, []

    def tripping(signature, function, **keywords):
        inner, name = guarded(signature, function, **keywords), getattr(function, "__name__", "")

        @without_entry_check
        def trip_and_call(*arguments):
            trip = [None]
            if name in armed:
                armed.clear()
                trip = lazy_calls(_thread.interrupt_main)
            call = itertools.starmap(inner._native, [arguments])
            for _, result in zip(trip, call, strict=False):
                return result
            return None

        # Only the chosen callback goes through this wrapper: the others may meet the interrupt.
        # So may its twin in the GPU's factory, which comes second.
        seen.append(name)
        is_twin = name == "_get_supported_devices" and seen.count(name) > 1
        return guard.Callback(signature, trip_and_call) if name in armed and not is_twin else inner

    guard.guarded = tripping


def at_entry(name, create):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    armed = {name}
    interrupt_before(armed)
    nxrt.unregister()
    nxrt.ep.sessions._library = None
    with pytest.raises(KeyboardInterrupt):
        fake.negates(create())
    assert not armed
    assert fake.negates(nxrt.session(fake.NEGATE, strict=True))


@isolated
def test_an_interrupt_that_is_pending_at_the_entry_of_each_callback():
    def plain_and_strict():
        options = ort.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return fake.plain_session(fake.NEGATE, options)

    fake.install()
    common = ["_create_ep", "_get_capability", "_compile", "_create_state", "compute"]
    registered = ["_create_factories", "_get_supported_devices", "_create_nothing", *common]
    routes = {
        lambda: fake.plain_session(fake.NEGATE): registered,
        lambda: nxrt.session(fake.NEGATE): ["_register_custom_ops", *common],
        plain_and_strict: registered,
    }
    for number, (create, names) in enumerate(routes.items()):
        for name in names:
            print(name, number, flush=True)
            at_entry(name, create)


@isolated
def test_a_long_step_is_cut_short_by_a_real_signal():
    def wait(*arguments):
        signal.raise_signal(signal.SIGINT)
        time.sleep(10_000)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for method in ("__init__", "claim", "compile", "before_run"):
        fake.install(type("Slow", (fake.FakeProvider,), {method: wait}))
        with pytest.raises(KeyboardInterrupt):
            fake.negates(fake.plain_session(fake.NEGATE))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@isolated
def test_a_handler_that_exits_runs_once_and_keeps_its_code():
    calls = []

    class Terminated(fake.FakeProvider):
        def compile(self, graphs):
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: (calls.append(1), sys.exit(43)))
    fake.install(Terminated)
    with pytest.raises(SystemExit) as caught:
        fake.plain_session(fake.NEGATE)
    assert (caught.value.code, calls) == (43, [1])


@isolated
def test_a_callback_that_must_finish_does():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    finished = set()
    callback = guard.guarded("void()", lambda: finished.add(True), must_finish=True)
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, [_thread.interrupt_main, ctypes.CFUNCTYPE(None)(callback.address)]))
    assert finished


@isolated
def test_an_interrupt_during_the_report_of_another_failure():
    class Unprintable(nxrt.errors.NxrtError):
        def __str__(self):
            signal.raise_signal(signal.SIGINT)

    class Failing(fake.FakeProvider):
        def compile(self, graphs):
            raise Unprintable

    signal.signal(signal.SIGINT, signal.default_int_handler)
    fake.install(Failing)
    with pytest.raises(KeyboardInterrupt):
        fake.plain_session(fake.NEGATE)
