"""The four verdicts, as nxrt and ORT report them, and as session creation enforces them."""

import dataclasses
import io
import random as randomness
import re
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state

import nxrt
from nxrt import target
from nxrt.epcontext import archive
from nxrt.epcontext.compatibility import Info
from nxrt.epcontext.reader import StoredModel
from nxrt.jit import loader
from nxrt.ops import registry
from tests import support
from tests.epcontext import models
from tests.epcontext.models import DENSE, KEY, assert_computes, load

INSIST = {"session.fail_on_suboptimal_compiled_model": "1"}
FOREIGN = [name for name, level in target.LEVELS.items() if level not in target.runnable()]
HERE = target.host().abi.system
ORT_NAMES = {
    "optimal": "EP_SUPPORTED_OPTIMAL",
    "prefer_recompilation": "EP_SUPPORTED_PREFER_RECOMPILATION",
    "unsupported": "EP_UNSUPPORTED",
    "not_applicable": "EP_NOT_APPLICABLE",
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return models.embedded(DENSE, tmp_path_factory.mktemp("compiled"))


def info_of(model):
    return next(entry.value for entry in model.metadata_props if entry.key == KEY)


def assert_verdict(info, verdict, reason):
    found = nxrt.compatibility(info)
    assert found.verdict == verdict and re.search(reason, found.reason), found
    nxrt.register()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    from_ort = _pybind_state.get_model_compatibility_for_ep_devices(devices, info)
    assert from_ort.name == ORT_NAMES[verdict]


def test_a_model_compiled_here_is_optimal(compiled, tmp_path):
    assert_verdict(info_of(compiled), "optimal", target.host().name)
    onnx.save(compiled, tmp_path / "m.onnx")
    assert nxrt.compatibility(tmp_path / "m.onnx").verdict == "optimal"
    with mock.patch.object(_pybind_state, "get_compatibility_info_from_model", None, create=True):
        assert nxrt.compatibility(str(tmp_path / "m.onnx")).verdict == "optimal"
    with support.recorded_plans() as plans:
        assert_computes(load(compiled, INSIST), DENSE)
    assert not plans


def test_what_others_compiled_is_not_applicable(tmp_path):
    assert_verdict("qnn;v=2", "not_applicable", "not compiled by nxrt")
    onnx.save(DENSE, tmp_path / "source.onnx")
    assert nxrt.compatibility(tmp_path / "source.onnx").verdict == "not_applicable"
    with pytest.raises(FileNotFoundError):
        nxrt.compatibility("mistyped.onnx")


def test_another_providers_node_is_not_claimed(compiled):
    model = models.with_payload(compiled, b"theirs")
    models.attribute(models.contexts(model)[0], "source").s = b"OtherExecutionProvider"
    with pytest.raises(Exception, match="EPContext") as failure:
        nxrt.session(model, support.session_options())
    assert "damaged" not in str(failure.value)


def test_code_for_a_lesser_cpu_runs_as_it_is(tmp_path, monkeypatch):
    # A machine with one level is made to believe in a better one.
    least = target.runnable()[-1]
    compiled = models.embedded(DENSE, tmp_path, cpu=least.name)
    if least == target.host():
        better = target.LEVELS[FOREIGN[0]]
        monkeypatch.setattr(target, "runnable", lambda: (better, least))
    assert_verdict(info_of(compiled), "prefer_recompilation", "would be faster")
    with support.recorded_plans() as plans:
        assert_computes(load(compiled), DENSE)
    assert not plans
    with pytest.raises(Exception, match=r"not optimal.*would be faster.*nxrt\.compile"):
        load(compiled, INSIST)


def test_work_can_be_divided_for_a_larger_machine(tmp_path):
    few, many = (models.embedded(DENSE, tmp_path, cores=cores) for cores in (2, 64))
    assert models.split(models.payload(few))[0] != models.split(models.payload(many))[0]
    assert_computes(load(many, INSIST), DENSE)
    with mock.patch.object(target, "core_count", return_value=64):
        assert_verdict(info_of(few), "prefer_recompilation", "divided for 2 cores")
        assert_verdict(info_of(many), "optimal", "as it is")


@pytest.mark.parametrize("cpu", [FOREIGN[0], FOREIGN[-1]])
def test_code_that_cannot_run_here_is_built_but_never_loaded(tmp_path, cpu):
    with mock.patch.object(loader, "load_all", wraps=loader.load_all) as load_all:
        compiled = models.embedded(DENSE, tmp_path, cpu=cpu)
        assert_computes(load(compiled), DENSE)
    stored = models.payload(compiled)
    codes = [code for call in load_all.call_args_list for code in call.args[0].values()]
    assert b"\x7fELF" in stored and not any(code in stored for code in codes)
    assert_verdict(info_of(compiled), "prefer_recompilation", f"code for {cpu}.* cannot run")
    assert_computes(load(models.resealed(compiled, models.destroy_code)), DENSE)
    with pytest.raises(Exception, match="not optimal"):
        load(compiled, INSIST)
    with pytest.raises(Exception, match="cannot run on this machine"):
        nxrt.session(DENSE, support.session_options(), cpu=cpu)

    again = models.embedded(compiled, tmp_path)
    assert_computes(load(again, INSIST), DENSE)


@pytest.mark.parametrize("stored_code", ["trusted", "use"])
@pytest.mark.parametrize("system", sorted({"linux", "windows", "darwin", ""} - {HERE}))
def test_code_for_another_system_is_never_loaded(compiled, system, stored_code):
    def change(index, body):
        models.destroy_code(index, body)
        digest = archive.Writer(io.BytesIO())
        digest.add(bytes(body))
        info = dataclasses.replace(Info.parse(index["info"]), system=system)
        index["info"] = str(info.signed(digest.digest(index)))

    foreign = models.resealed(compiled, change)
    assert StoredModel(np.frombuffer(models.payload(foreign), np.uint8)).is_trusted
    assert_computes(load(foreign, stored_code=stored_code), DENSE)
    reason = f"on {system}, which cannot run on {HERE}" if system else "cannot run"
    with pytest.raises(Exception, match=f"not optimal.*{reason}"):
        load(foreign, INSIST, stored_code=stored_code)


def test_code_from_another_release_is_compiled_again(compiled):
    older = re.sub(r"release=[^;]*(.*)code=\w+", r"release=0.0.1\1code=00", info_of(compiled))
    assert_verdict(older, "prefer_recompilation", r"from nxrt 0\.0\.1")

    def change(index, body):
        models.destroy_code(index, body)
        index["info"] = older

    assert_computes(load(models.resealed(compiled, change)), DENSE)
    with pytest.raises(Exception, match=r"not optimal.*0\.0\.1"):
        load(models.resealed(compiled, change), INSIST)


def test_stored_code_can_be_ignored(compiled):
    useless = models.resealed(compiled, models.destroy_code)
    assert_computes(load(useless, stored_code="ignore"), DENSE)
    with pytest.raises(Exception, match="damaged"):
        load(useless, stored_code="use")


def test_options_that_shaped_the_code_are_inherited_unless_given(tmp_path):
    compiled = models.embedded(DENSE, tmp_path, precision="bf16")
    for options, replans in ({}, 0), ({"precision": "bf16"}, 0), ({"precision": "f32"}, 1):
        with support.recorded_plans() as plans:
            session = load(compiled, **options)
        assert len(plans) == replans
    assert_computes(session, DENSE)


def test_a_newer_format_and_a_damaged_string_are_unsupported(compiled):
    assert_verdict("nxrt;format=2;anything", "unsupported", "format 2.*Upgrade nxrt")
    assert_verdict(info_of(compiled)[:30], "unsupported", "damaged")
    assert_verdict(info_of(compiled) + ";later=field", "optimal", "as it is")


def test_a_missing_user_op_is_named(tmp_path):
    model = support.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    x = support.random(5)
    with mock.patch.dict(registry.OPS, {("", "Neg"): []}):
        registry.op("Neg")(lambda x: x + x)
        compiled = models.embedded(model, tmp_path)
        assert_verdict(info_of(compiled), "prefer_recompilation", "user-defined code for Neg")
        support.assert_close(load(compiled).run(None, {"x": x}), [x + x])
    assert_verdict(info_of(compiled), "unsupported", "user-defined code for Neg.*Import")
    with pytest.raises(Exception, match=r"unsupported.*Neg.*Import the module"):
        load(compiled)


def test_any_string_gets_a_verdict(compiled):
    rng, info = randomness.Random(0), info_of(compiled)
    pieces = [*";=,:%9 \né", "%ff", "::", "format=", "needs=", "9" * 5000, "²", "cpu="]
    verdicts = set()
    for _ in range(2000):
        text = info
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(text))
            text = text[:start] + rng.choice(pieces) + text[start + rng.randint(0, 8) :]
        verdicts.add(verdict := nxrt.compatibility(text).verdict)
        if verdict == "optimal":
            assert re.search(r"code=\w+", info)[0] in text and f"cpu={target.host().name}" in text
    assert verdicts == set(ORT_NAMES)
