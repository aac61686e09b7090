"""The public functions, on a fake provider so that nothing is compiled."""

import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import nxrt
from nxrt.options import Options
from tests.abi import fake, process
from tests.abi.process import isolated

MIXED = fake.parse("g (float[N] x) => (float[N] y) { a = Neg(x) [last] y = Relu(a) }")


@pytest.fixture
def seen():
    """The options and the session config of each provider that was created."""
    arguments = []

    class Recorder(fake.FakeProvider):
        def __init__(self, device, session_config, log):
            super().__init__(device, session_config, log)
            arguments.append((device.options, session_config))

    with fake.installed(Recorder):
        yield arguments


def test_the_public_names():
    assert all(hasattr(nxrt, name) for name in nxrt.__all__)
    assert nxrt.get_ep_name() == "NxrtExecutionProvider"
    assert nxrt.get_ep_names() == ["NxrtExecutionProvider", "NxrtCudaExecutionProvider"]
    nxrt.register()
    [device] = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    assert (device.ep_vendor, device.ep_metadata["version"]) == ("nxrt", nxrt.__version__)


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path, seen):
    path = tmp_path / "model.onnx"
    onnx.save(fake.NEGATE, path)
    for model in (path, str(path), path.read_bytes(), fake.NEGATE):
        session = nxrt.session(model, strict=True)
        assert type(session) is ort.InferenceSession
        assert fake.negates(session)
    with pytest.raises(TypeError, match="a path, bytes or a ModelProto, not int"):
        nxrt.session(3)


def test_the_callers_options_apply_and_stay_unchanged(tmp_path, seen):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("N", 3)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")

    first = nxrt.session(fake.NEGATE, options, strict=True, claim="all")
    assert first.get_session_options().intra_op_num_threads == 1
    assert first.get_inputs()[0].shape == [3]
    assert [first.end_profiling()] == list(map(str, tmp_path.iterdir()))

    second = nxrt.session(MIXED, options)
    assignment = second.get_provider_graph_assignment_info()
    assert {part.ep_name for part in assignment} == {nxrt.get_ep_name(), "CPUExecutionProvider"}
    assert [each.claim for each, _ in seen] == ["all", "auto"]
    assert seen[1][1]["session.record_ep_graph_assignment_info"] == "1"
    assert options.enable_profiling
    assert not options.has_providers()


def test_a_mixed_graph_loads_without_warnings(seen, capfd):
    assert nxrt.session(MIXED).run(None, {"x": fake.X})[0].tolist() == [0, 2, 0]
    assert capfd.readouterr() == ("", "")


def test_strict_gives_the_reasons(seen):
    with pytest.raises(Fail, match="nxrt declined:\n  Relu node 'last': the fake does not know it"):
        nxrt.session(MIXED, strict=True)


def test_forbidding_fallback_claims_all(seen):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    nxrt.session(fake.NEGATE, options, claim="auto")
    nxrt.session(fake.NEGATE, strict=True)
    assert [each for each, _ in seen] == [Options(claim="all")] * 2


def test_pythons_fallback_is_off(seen):
    assert not nxrt.session(fake.NEGATE)._enable_fallback


def test_an_unknown_device_lists_the_valid_ones():
    with pytest.raises(ValueError, match="unknown device 'tpu'; valid devices: cpu"):
        nxrt.session("never read.onnx", device="tpu")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"clam": "all"}, "unknown provider option 'clam'; valid options: claim"),
        ({"claim": "some"}, "unknown value 'some' .* 'claim'; valid values: auto, all"),
    ],
)
def test_an_unknown_option_is_an_error_on_every_route(given, message, seen):
    with pytest.raises(ValueError, match=message):
        nxrt.session("never read.onnx", **given)
    with pytest.raises(Fail, match=message):
        fake.plain_session(fake.NEGATE, **given)
    if not ort.__version__.startswith("1.24."):
        providers = [(nxrt.get_ep_name(), given)]
        with pytest.raises(Fail, match=message):
            ort.InferenceSession(fake.NEGATE.SerializeToString(), providers=providers)


@isolated
def test_register_and_unregister_are_idempotent():
    def count():
        return [device.ep_name for device in ort.get_ep_devices()].count(nxrt.get_ep_name())

    for step, expected in [(nxrt.unregister, 0), (nxrt.register, 1), (nxrt.unregister, 0)]:
        step()
        step()
        assert count() == expected

    fake.install()
    ort.register_execution_provider_library("any name", nxrt.get_library_path())
    assert fake.negates(nxrt.session(fake.NEGATE, strict=True, claim="all"))
    nxrt.unregister()
    assert count() == 1
    ort.unregister_execution_provider_library("any name")
    assert count() == 0


def test_start_up_imports_nothing_heavy(tmp_path):
    """This one runs on the real provider."""
    onnx.save(fake.NEGATE, tmp_path / "model.onnx")
    script = f"""
        import sys, nxrt
        nxrt.session({str(tmp_path / "model.onnx")!r}, strict=True)
        heavy = {{"onnx", "numba", "nxrt.jit.workers", "ml_dtypes", "rich"}}
        print(sorted(heavy & set(sys.modules)))
    """
    process.run(script)  # Fills the kernel cache.
    assert process.run(script) == "[]"
