"""An exception anywhere in nxrt is an error that gives its cause, and spoils nothing."""

import itertools
import logging
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import nxrt
from nxrt.abi import api, guard
from nxrt.compiler import pipeline
from nxrt.ep.provider import Provider
from nxrt.ep.variants import Partition
from tests.abi.fake import NEGATE, negates, plain_session
from tests.abi.process import isolated, without_noise
from tests.reliability import models
from tests.reliability.models import THREE_PARTS, VARYING, check_three_parts, three_parts
from tests.support import (
    ORT_RELEASE,
    assert_close,
    assignment,
    nxrt_session,
    parse,
    random,
    session_options,
)

# ORT does not pass the failure of these callbacks on to the caller.
CAUSE_IS_DROPPED = "Ep._create_state Trace._create Trace._start Trace._end"


def plain(model, options=None):
    """With ORT's Python fallback on, which would hide a failure by moving to its CPU provider."""
    return plain_session(model, options or session_options(), claim="all")


def use_every_callback(folder):
    nxrt.unregister()
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = plain(THREE_PARTS, options)
    check_three_parts(session)
    session.end_profiling()
    models.check_varying(plain(VARYING), 1)
    nxrt.compile(THREE_PARTS, folder / "compiled.onnx", claim="all")
    devices = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    _pybind_state.get_model_compatibility_for_ep_devices(devices, "nxrt;format=1")


@isolated
def test_an_exception_in_each_callback_in_turn():
    guarded, called, armed = guard.guarded, {}, set()

    def failing_on_demand(signature, function, **keywords):
        name = getattr(function, "func", function).__qualname__

        def call(*arguments):
            called[name] = True
            if name in armed:
                armed.clear()
                raise ZeroDivisionError(f"injected into {name}")
            return function(*arguments)

        return guarded(signature, call, **keywords)

    guard.guarded = failing_on_demand
    with tempfile.TemporaryDirectory() as folder:
        use_every_callback(Path(folder))
        assert len(called) >= 12
        if ORT_RELEASE < 32:
            # If registration fails this late, ORT 1.24 goes on listing devices that it has freed.
            del called["_create_nothing"], called["Devices._create_transfer"]
        for name in list(called):
            armed.add(name)
            outcome = outcome_of(lambda: use_every_callback(Path(folder)))
            assert not armed, (name, outcome)
            assert f"injected into {name}" in outcome or name in CAUSE_IS_DROPPED.split(), (
                name,
                outcome,
            )
        use_every_callback(Path(folder))


def outcome_of(work):
    """What it raised and warned of, or what was printed for a callback that has no status."""
    with (
        mock.patch("traceback.print_exception") as printed,
        mock.patch.object(logging.getLogger("nxrt"), "warning") as warned,
    ):
        try:
            work()
        except Exception as error:
            return f"{error} {warned.call_args}"
    return f"{printed.call_args} {warned.call_args}"


def failing_in_ort(name):
    return mock.patch.object(api.ort, name, side_effect=api.OrtError(f"{name}: injected"))


@pytest.mark.parametrize("function", ["Graph_GetNumNodes", "EpGraphSupportInfo_AddNodesToFuse"])
def test_a_failure_to_claim_is_a_warning_or_with_strict_an_error(function, caplog):
    nxrt.register()
    with failing_in_ort(function):
        session = nxrt.session(NEGATE, session_options())
        assert list(assignment(session)) == ["CPUExecutionProvider"]
        assert negates(session)
        assert re.match(f"(?s).*may run the model without it.*{function}: injected", caplog.text)
        with pytest.raises(Fail, match="fallback to CPU EP has been explicitly disabled"):
            nxrt_session(NEGATE)
    caplog.clear()
    assert negates(nxrt_session(NEGATE))
    assert not caplog.text


def test_a_failure_to_create_the_provider_is_an_error_or_at_least_a_warning(caplog):
    nxrt.register()
    with failing_in_ort("GetSessionOptionsConfigEntries"):
        with pytest.raises(Exception, match="injected"):
            nxrt.session(NEGATE)
        caplog.clear()
        # ORT 1.24 raises a RuntimeError here, which its Python fallback catches.
        with suppress(Fail):
            assert plain(NEGATE).get_providers() == ["CPUExecutionProvider"]
    assert re.match("(?s).*may run the model without it.*ConfigEntries: injected", caplog.text)


@pytest.mark.skipif(ORT_RELEASE < 25, reason="nodes in a body need ORT 1.25")
def test_a_failure_to_build_a_bodys_partition_is_logged(capfd):
    options = session_options()
    options.log_severity_level = 3
    with failing_call(pipeline, "plan_for_cpu", 0), pytest.raises(Fail):
        plain(models.IN_BODY, options)
    assert "ZeroDivisionError: injected" in without_noise(capfd.readouterr().err)
    models.check_in_body(models.in_body())


@isolated
def test_a_failure_in_the_middle_of_a_compile_of_three_partitions():
    for (owner, step), position in itertools.product(
        [(pipeline, "plan_for_cpu"), (Partition, "__init__"), (Provider, "with_types")], range(3)
    ):
        with failing_call(owner, step, position), pytest.raises(Fail, match="injected"):
            plain(THREE_PARTS)
        check_three_parts(plain(THREE_PARTS))


def failing_call(owner, name, position, message="injected"):
    original, calls = getattr(owner, name), itertools.count()

    def call(*arguments):
        if next(calls) == position:
            raise ZeroDivisionError(message)
        return original(*arguments)

    return mock.patch.object(owner, name, call)


def test_a_failed_run_leaves_a_plain_session_on_nxrt():
    model = parse("""g (float[N] x, int64[M] i, int64[1] shape) => (float[?] y) {
        picked = Gather(x, i) y = Expand(picked, shape) }""")
    session = plain(model)
    good = {"x": random(5), "i": np.array([4, 0]), "shape": np.array([2])}
    for bad in ({"i": [5, 0]}, {"shape": [3]}, {"i": [0], "shape": [2**56]}):
        with pytest.raises(Exception, match=r"gather0|expand1"):
            session.run(None, good | {name: np.array(value) for name, value in bad.items()})
        assert session.get_providers()[0] == nxrt.get_ep_name()
        assert_close(session.run(None, good), [random(5)[[4, 0]]])


def test_a_fault_while_a_run_builds_a_variant_leaves_a_plain_session_on_nxrt():
    session = plain(VARYING)
    with failing_call(pipeline, "plan_for_cpu", 0), pytest.raises(Fail, match="injected"):
        models.check_varying(session, 1)
    assert session.get_providers()[0] == nxrt.get_ep_name()
    models.check_varying(session, 1)


@pytest.mark.parametrize("letter", ["n", "é", "€"])
def test_the_cause_survives_a_long_node_name(letter):
    model = parse("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    model.graph.node[0].name = "first" + letter * 9000
    with pytest.raises(InvalidArgument, match=r"(?s)Gather node 'first.*out of range"):
        nxrt_session(model).run(None, {"x": random(3), "i": np.array([3])})


def test_the_cause_and_place_of_a_bug_survive_a_long_message():
    message = "it began" + " and went on" * 2000 + " until it ended"
    pattern = r"(?s)ZeroDivisionError: it began.*until it ended.*test_faults.py"
    with failing_call(pipeline, "plan_for_cpu", 0, message), pytest.raises(Fail, match=pattern):
        three_parts()
