"""Each test breaks an assumption about the internals of Python, Numba or ORT."""

import contextlib
import ctypes
import functools
import logging.handlers
import opcode
import signal
import sys
import threading
import types
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.abi import api, backend, fields, interrupts, private, session_options
from nxrt.ep import sessions
from nxrt.errors import NxrtError
from nxrt.system import hash_tables, libc, memory, threads
from tests.abi import fake, process
from tests.abi.process import isolated
from tests.options.support import by_session, configured
from tests.platforms.marks import needs_cuda_extra, only_on_linux
from tests.support import assert_all_on_nxrt, assert_close, assignment, parse, random

BINDING = "onnxruntime.capi.onnxruntime_pybind11_state"
X, OLD, NEW = (random(4, seed=seed) for seed in range(3))
SUM = parse("g (float[4] x) => (y) { y = Add(x, w) }", w=OLD)
REPLACEMENT = ort.OrtValue.ortvalue_from_numpy(NEW)


@pytest.fixture
def forgetful(monkeypatch):
    """Every self-check runs again, and what it finds is forgotten after the test."""
    nxrt.register()
    for name in ("_offset", "_table_offset", "_refuses_duplicates"):
        check = getattr(session_options, name).__wrapped__
        monkeypatch.setattr(session_options, name, functools.cache(check))
    monkeypatch.setattr(private, "_domains_offset", private._domains_offset.__wrapped__)


def with_wild_pointers(address, heap_block=memory.heap_block):
    """As if what looks like a pointer to the heap were something else."""
    words = np.frombuffer(heap_block(address), np.uint64)
    return np.where(words > 1 << 20, words + (1 << 60), words).tobytes()


# The interpreter


def after_an_await():
    async def sample():
        await sample

    return sample


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.dict(opcode.opmap, RESUME=255),
        mock.patch.object(interrupts, "_delegating", after_an_await()),
    ],
    ids=["no RESUME", "another operand"],
)
def test_unknown_bytecode_is_not_patched(change, monkeypatch):
    monkeypatch.setattr(sessions, "_library", None)
    with change, pytest.raises(NxrtError, match="does not know the bytecode of Python"):
        nxrt.session(fake.NEGATE)


class OwnConstructor(Exception):
    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize("members", [{}, {"Fail": OwnConstructor}, {"Fail": Exception}], ids=str)
def test_another_kind_of_fail_is_not_patched_and_errors_keep_their_cause(members, monkeypatch):
    class Failing(fake.FakeProvider):
        def compile(self, graphs):
            raise NxrtError("the cause")

    constructor = members.get("Fail", object).__init__
    monkeypatch.setitem(sys.modules, BINDING, types.SimpleNamespace(**members))
    with fake.installed(Failing), pytest.raises(Fail, match="the cause"):
        nxrt.session(fake.NEGATE)
    assert members.get("Fail", object).__init__ is constructor


@isolated
def test_without_the_patch_of_fail_ctrl_c_follows_orts_error():
    class Interrupted(fake.FakeProvider):
        def compile(self, graphs):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    fake.install(Interrupted)
    sys.modules[BINDING] = types.SimpleNamespace()
    with pytest.raises(KeyboardInterrupt) as caught:
        try:
            fake.plain_session(fake.NEGATE)
        except Fail:
            fake.unoptimised()  # Any call checks for signals.
    assert "nxrt was interrupted" in str(caught.value.__context__)


def libc_that_writes(word):
    def push(record, handler, argument):
        record[0], record[word] = 0, ctypes.cast(handler, ctypes.c_void_p).value

    return types.SimpleNamespace(_pthread_cleanup_push=push, _pthread_cleanup_pop=lambda *_: None)


@only_on_linux("the record is glibc's")
def test_cleanup_handlers_are_used_only_if_their_record_is_the_known_one():
    assert threads._has_cleanup_handlers(ctypes.PyDLL(None))
    assert threads._has_cleanup_handlers(libc_that_writes(0))
    for other in (types.SimpleNamespace(), libc_that_writes(1), libc_that_writes(5)):
        assert not threads._has_cleanup_handlers(other)


def test_without_cleanup_handlers_other_threads_still_get_results(monkeypatch):
    monkeypatch.setattr(threads, "_parks_threads", False)
    results = []

    def work():
        results.append(fake.negates(nxrt.session(fake.NEGATE, strict=True)))

    with fake.installed():
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert results == [True]


@pytest.mark.parametrize(
    ("module", "name", "then"),
    [
        ("numba", "Numba", "nxrt.jit.build"),
        ("llvmlite", "llvmlite", "nxrt.jit.build"),
        pytest.param("numba_cuda", "numba-cuda", "nxrt.kernels.cuda.build", marks=needs_cuda_extra),
    ],
)
def test_another_release_of_numba_compiles_nothing(module, name, then):
    output = process.run(f"""
        import numba, {module}, nxrt.errors
        {module}.__version__ = "9.1.0"
        try:
            import {then}
        except nxrt.errors.NxrtError as error:
            print(error)
    """)
    assert output.startswith(f"nxrt needs {name} 0.") and "this is 9.1.0" in output


# ORT


@pytest.mark.parametrize("places", [[], [1, 2]])
def test_a_field_is_found_only_if_exactly_one_number_changes(places):
    block = libc["calloc"]
    block.restype = ctypes.c_size_t
    address = block(8, 8)
    assert fields.offset_of(address, lambda x: api.write_word(x, 7, 3), ctypes.c_int64, 0, 7) == 24

    def change(options):
        for place in places:
            api.write_word(options, 7, place)

    assert fields.offset_of(address, change, ctypes.c_int64, 0, 7) is None


def test_an_option_that_cannot_be_found_is_named_and_taken_as_its_default(forgetful, caplog):
    def threads_seen():
        providers = []
        with fake.installed(), sessions.intercepted(lambda x: providers.append(x) or x):
            session = nxrt.session(fake.NEGATE, configured(intra_op_num_threads=3), strict=True)
        assert fake.negates(session)
        return providers[0].session_config[backend.THREADS_KEY]

    with mock.patch.object(api.ort, "SetIntraOpNumThreads"):
        assert threads_seen() == "0"
    assert "cannot read intra_op_num_threads" in caplog.text
    session_options._offset.cache_clear()
    assert threads_seen() == "3"


@isolated
def test_without_the_terminate_flag_runs_are_right_and_ort_still_stops_them():
    nxrt.register()
    api.ort.RunOptionsSetTerminate = lambda options: None
    logging.getLogger("nxrt").addHandler(log := logging.handlers.BufferingHandler(9))
    session, options = by_session(SUM, configured()), ort.RunOptions()
    assert_all_on_nxrt(session)
    assert_close(session.run(None, {"x": X}, options), [X + OLD])
    assert ["terminate cannot stop" in record.getMessage() for record in log.buffer] == [True]
    options.terminate = True
    with pytest.raises(Fail, match="terminate flag"):
        session.run(None, {"x": X}, options)


@pytest.mark.parametrize(
    ("change", "providers"),
    [
        (contextlib.nullcontext(), [nxrt.get_ep_name()]),
        (mock.patch.object(api.ort, "AddInitializer"), ["CPUExecutionProvider"]),
        (
            mock.patch.object(hash_tables, "peek", lambda at, size: memory.peek(at - 8, size)),
            ["CPUExecutionProvider"],
        ),
    ],
    ids=["as known", "duplicates are accepted", "no list in the table"],
)
def test_a_replaced_weight_that_cannot_be_seen_is_left_to_ort(change, providers, forgetful):
    options = configured()
    options.add_initializer("w", REPLACEMENT)
    with change:
        session = by_session(SUM, options)
    assert list(assignment(session)) == providers
    assert_close(session.run(None, {"x": X}), [X + NEW])


def test_custom_ops_are_not_copied_through_a_pointer_that_is_none(forgetful, monkeypatch):
    assert private._domains_offset() is not None
    for module in fields, private:
        monkeypatch.setattr(module, "heap_block", with_wild_pointers)
    editor = sessions._get_library().editor
    assert private._domains_offset() is None
    assert not editor.copy_custom_ops(ort.SessionOptions(), ort.SessionOptions())


def test_an_ort_that_skips_the_library_of_custom_ops_is_an_error(monkeypatch):
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    with pytest.raises(NxrtError, match="did not call nxrt's library"):
        nxrt.session(fake.NEGATE)


def test_the_callers_options_are_never_taken_for_a_copy(monkeypatch):
    def sharing(options, *rest):
        return types.SimpleNamespace(session_options=options)

    monkeypatch.setattr(_pybind_state, "InferenceSession", sharing)
    with pytest.raises(NxrtError, match="gives no copy of SessionOptions"):
        nxrt.session(fake.NEGATE, options := ort.SessionOptions())
    assert not options.has_providers()


def test_providers_that_cannot_be_found_in_the_options_leave_the_model_to_ort(monkeypatch, caplog):
    options = ort.SessionOptions()
    options.add_provider("AzureExecutionProvider", {})
    with sessions.options_editor() as editor:
        monkeypatch.delitem(vars(editor), "_providers_offset", raising=False)
    assert nxrt.session(SUM) and private._domains_offset()  # It is cached from here on.
    monkeypatch.setattr(private, "_vectors_begun", lambda *arguments: {})
    with nxrt.enable():
        session = ort.InferenceSession(SUM.SerializeToString(), options)
    assert session.get_providers() == ["AzureExecutionProvider", "CPUExecutionProvider"]
    assert_close(session.run(None, {"x": X}), [X + OLD])
    assert "cannot find the providers" in caplog.text
